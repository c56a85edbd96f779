"""The operator's commands: `policy/show`, `policy/history`, `policy/pin` and `policy/rollback`."""

from dataclasses import asdict, dataclass

from gnusnode.base.constants import Json
from gnusnode.base.errors import BadRequest
from gnusnode.inference.api.backend import Control
from gnusnode.inference.policy.decisions import ROLE_ROWS, RequestFeatures
from gnusnode.inference.policy.service import PolicyService
from gnusnode.inference.policy.weights import Policy
from gnusnode.node.admin.arguments import typed

MAX_FAMILIES = 16


@dataclass(frozen=True)
class Pinning:
    policy: str | None = None
    off: bool = False


def policy_controls(policy_service: PolicyService) -> Control:
    rollout = policy_service.rollout

    async def show() -> Json:
        settings = policy_service.device.settings
        return policy_service.status() | {
            "active_generation": rollout.active.generation,
            "start": settings.start,
            "learn": settings.learn,
            "promote": settings.promote,
            "kept": {policy.hash: policy.generation for policy in _kept(policy_service)},
            "decisions": [_described(policy_service, one) for one in _situations(policy_service)],
        }

    async def history() -> Json:
        return {"history": policy_service.status()["history"]}

    async def pin(arguments: Pinning) -> Json:
        if arguments.policy is not None:
            rollout.use(_find(policy_service, arguments.policy))
        rollout.pinned = not arguments.off
        await policy_service.save()
        return await show()

    async def rollback() -> Json:
        if rollout.active == rollout.start and not rollout.earlier:
            raise BadRequest("The starting policy is in use, and there is none before it.")
        rollout.step_back()
        # Unpinned, the node would soon promote nearly the policy that the operator rejected.
        return await pin(Pinning())

    commands = (show, history, pin, rollback)
    return typed({f"policy/{command.__name__}": command for command in commands})


def _kept(policy_service: PolicyService) -> list[Policy]:
    rollout = policy_service.rollout
    candidate = policy_service.generations.candidate.policy
    return [rollout.start, *rollout.earlier, rollout.good, rollout.active, candidate]


def _find(policy_service: PolicyService, name: str) -> Policy:
    named = {
        "start": policy_service.rollout.start,
        "candidate": policy_service.generations.candidate.policy,
    }
    if name in named:
        return named[name]
    kept = {policy.hash: policy for policy in _kept(policy_service)}
    matches = [policy for known, policy in kept.items() if known.startswith(name)]
    if len(matches) != 1:
        choices = ", ".join([*named, *(known[:12] for known in kept)])
        raise BadRequest(f"{name!r} names no single policy that this node keeps. Use: {choices}.")
    return matches[0]


def _situations(policy_service: PolicyService) -> list[RequestFeatures]:
    """The families that the node has served, or else each role as a new family would find it."""
    seen = dict.fromkeys(
        one.situation for one in (*policy_service.buffer.training, *policy_service.buffer.held_back)
    )
    return list(seen)[-MAX_FAMILIES:] or [
        RequestFeatures(role, "", row.verifiers[0] if row.verifiers else None)
        for role, row in ROLE_ROWS.items()
    ]


def _described(policy_service: PolicyService, situation: RequestFeatures) -> Json:
    decisions = policy_service.decide(situation)
    return asdict(situation) | asdict(decisions) | {"drafters": sorted(decisions.drafters)}
