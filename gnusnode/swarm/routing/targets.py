"""This node and its peers as places to run a job, ranked by their profiles and loads (§24.12)."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

import trio

from gnusnode.base.constants import DRAFTERS, Role
from gnusnode.base.errors import Unavailable
from gnusnode.base.limits import LruDict
from gnusnode.inference.chat.job import Answer, Answerer, Delta, Job
from gnusnode.inference.chat.roles import verifiers_of
from gnusnode.inference.policy.decisions import ROLE_ROWS
from gnusnode.inference.policy.outcome import SpeculationStats
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.network import Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.routing import client
from gnusnode.swarm.routing.messages import ROUTE, RouteRequest
from gnusnode.swarm.routing.spot_checks import SpotChecks, SpotCheckSample

GOSSIP_LAG_S = 4.0
MAX_NODES = 256
TOKEN_MS = (1.0, 1000.0)  # a peer reports its own speed, and is believed this far
USUAL_TOKEN_MS = 20.0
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


def rank(
    job: Job,
    role: Role,
    candidates: Iterable[RouteCandidate],
    fingerprint: str | None,
    own_context: int,
) -> list[RouteCandidate]:
    """Those that can do the job, soonest done first. A fingerprint admits only that model."""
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
    dense, sparse = (job.characters // each for each in CHARACTERS_A_TOKEN)
    return max(sparse, min(own_context, dense + (job.max_tokens or own_context)))


@dataclass
class Load:
    """What this node knows first hand of how busy and how fast a node is."""

    running: int = 0  # jobs that this node gave it
    token_ms: float | None = None
    answered: bool = False
    backoff_until: float = 0.0
    ended: deque[float] = field(default_factory=lambda: deque(maxlen=64))

    def estimate(self, advertised: int, now: float) -> int:
        """A profile is seconds old: it lacks the jobs just sent, and still has those just done."""
        stale = sum(now - when < GOSSIP_LAG_S for when in self.ended)
        return max(self.running, advertised - stale)

    def learn_speed(self, account: SpeculationStats) -> None:
        if account.tokens > 1 and account.plain_ms > 0:
            low, high = TOKEN_MS
            seen = min(max(account.plain_ms / (account.tokens - 1), low), high)
            self.token_ms = seen if self.token_ms is None else 0.8 * self.token_ms + 0.2 * seen


class RouteTargets:
    """The nodes that can run a job, with the load and speed seen of each."""

    def __init__(
        self,
        local: Answerer | None,
        network: PeerNetwork,
        profile: Callable[[], Profile],
        pin: Callable[[Job], Job],
    ) -> None:
        """`pin` writes into a job what this node would choose for it, such as its specialist."""
        self.pin = pin
        self.has_model = local is not None
        self.profile = profile
        self._local = local
        self._network = network
        self._own_load = Load()
        self._loads: LruDict[str, Load] = LruDict(MAX_NODES)
        self.spot_checks = SpotChecks(local, network, self._idle) if local else None

    @property
    def near_cap(self) -> bool:
        return self._network.near_cap

    def this_node(self) -> RouteCandidate:
        load = self._own_load
        return RouteCandidate(None, self.profile(), load.running, load.token_ms or USUAL_TOKEN_MS)

    def peers(self, tenant: str) -> list[RouteCandidate]:
        """Those that offer to serve, and have proved that they hold the tenant's key."""
        now, usual_ms = trio.current_time(), self._own_load.token_ms or USUAL_TOKEN_MS
        offers = [
            (member, self._load_of(member.peer_id))
            for member in self._network.members()
            if member.profile.serves_others
            and tenant in member.tenants
            and ROUTE.name in member.protocols
        ]
        return [
            RouteCandidate(
                member.peer_id,
                member.profile,
                load.estimate(member.profile.load, now),
                load.token_ms or usual_ms,
                member.latency_ms or 0.0,
            )
            for member, load in offers
            if load.backoff_until <= now
        ]

    @asynccontextmanager
    async def run_locally(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        if self._local is None:
            raise Unavailable(
                "This node has no model. Set `gnus.route` or `swarm.route` to `swarm`, "
                "so that a peer may answer."
            )
        self._own_load.running += 1
        try:
            async with self._local.answer(job) as events:
                yield events
        finally:
            self._own_load.running -= 1

    async def run_on_peer(
        self, peer_id: str, request: RouteRequest, accepted: Callable[[], None], sink: client.Sink
    ) -> Answer:
        """As `client.ask`. A peer that fails or refuses is left alone for a while."""
        load = self._load_of(peer_id)
        load.running += 1
        try:
            return await client.ask(self._network, peer_id, request, accepted, sink)
        except (client.PeerRefused, Unreachable, BadPeer) as error:
            cause = error.cause if isinstance(error, client.PeerRefused) else "unable"
            load.backoff_until = trio.current_time() + client.BACKOFF_S[cause]
            raise
        finally:
            load.running -= 1
            load.ended.append(trio.current_time())

    def record(self, target: RouteCandidate, job: Job, answer: Answer) -> None:
        """Learn the target's speed from an answer, and perhaps check that answer later."""
        load, own, theirs = self._load_of(target.peer_id), self.profile(), target.profile
        if self.spot_checks and target.peer_id and theirs.fingerprint == own.fingerprint:
            cut = answer.finish_reason == "length" and theirs.context < own.context
            asked = replace(job, max_tokens=len(answer.tokens) or 1) if cut else job
            self.spot_checks.offer(SpotCheckSample(asked, answer), first=not load.answered)
        load.answered = True
        load.learn_speed(answer.account)

    def _load_of(self, peer_id: str | None) -> Load:
        if peer_id is None:
            return self._own_load
        load = self._loads[peer_id] = self._loads.get(peer_id, Load())
        return load

    def _idle(self) -> bool:
        return self._own_load.running == 0
