"""Where a job should run, judged from profiles (§24.12). No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from gnusnode.chat.job import Job
from gnusnode.chat.roles import role_of, verifiers_of
from gnusnode.constants import DRAFTERS
from gnusnode.policy.decisions import ROLE_ROWS
from gnusnode.swarm.protocol.network import StreamProtocol
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.routing.messages import ROUTE_2

TYPICAL_TOKENS = 64
MISSING_DRAFTER = 0.1  # the share of time that each is taken to cost
CHARACTERS_A_TOKEN = (2, 8)  # in dense text and in sparse


@dataclass(frozen=True)
class RouteCandidate:
    peer_id: str | None  # None is this node
    profile: Profile
    load: int
    token_ms: float  # its time for one token of plain decoding
    latency_ms: float = 0.0
    protocol: StreamProtocol = ROUTE_2  # the latest that it serves


def rank(
    job: Job, candidates: Iterable[RouteCandidate], fingerprint: str | None, own_context: int
) -> list[RouteCandidate]:
    """Those that can do the job, soonest done first. A fingerprint admits only that model."""
    role = role_of(job)
    verifiers = set(verifiers_of(job, role))
    named = job.options.drafters
    drafters = ROLE_ROWS[role].drafters.intersection(DRAFTERS if named is None else named)
    least_context = _least_context(job, own_context)

    def able(candidate: RouteCandidate) -> bool:
        profile = candidate.profile
        return candidate.peer_id is None or (
            bool(profile.fingerprint)
            and fingerprint in (None, profile.fingerprint)
            and role in profile.roles
            and verifiers.issubset(profile.verification_modes)
            and profile.context >= least_context
        )

    def cost(candidate: RouteCandidate) -> tuple[float, bool, int, int]:
        profile = candidate.profile
        slowdown = 1 + MISSING_DRAFTER * len(drafters.difference(profile.drafter_backends))
        work_ms = (candidate.load + 1) * TYPICAL_TOKENS * candidate.token_ms * slowdown
        return (
            work_ms + 2 * candidate.latency_ms,  # one round trip opens the stream, one asks
            candidate.peer_id is not None,
            -profile.active_model_budget_mb,
            -profile.hot_vtg_budget_mb,
        )

    return sorted(filter(able, candidates), key=cost)


def _least_context(job: Job, own_context: int) -> int:
    """A peer must be able to hold the prompt, and must not cut an answer that we would finish."""
    dense, sparse = (characters(job) // each for each in CHARACTERS_A_TOKEN)
    return max(sparse, min(own_context, dense + (job.max_tokens or own_context)))


def characters(job: Job) -> int:
    return len(job.prompt or "") + sum(len(message.content) for message in job.messages)
