"""The operator's commands: `policy/show`, `policy/history`, `policy/pin` and `policy/rollback`."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict

from gnusnode.constants import Json
from gnusnode.errors import BadRequest
from gnusnode.policy.decisions import RequestFeatures
from gnusnode.policy.roles import ROLE_ROWS
from gnusnode.policy.service import PolicyService
from gnusnode.policy.weights import Policy

MAX_FAMILIES = 16


def policy_controls(governor: PolicyService) -> dict[str, Callable[[Json], Awaitable[Json]]]:
    tenure = governor.tenure

    async def show(_: Json) -> Json:
        settings = governor.device.settings
        return governor.status() | {
            "active_generation": tenure.active.generation,
            "start": settings.start,
            "learn": settings.learn,
            "promote": settings.promote,
            "kept": {policy.hash: policy.generation for policy in _kept(governor)},
            "decisions": [_described(governor, one) for one in _situations(governor)],
        }

    async def history(_: Json) -> Json:
        return {"history": governor.status()["history"]}

    async def pin(arguments: Json) -> Json:
        if (name := arguments.get("policy")) is not None:
            tenure.use(_find(governor, str(name)))
        tenure.pinned = not arguments.get("off")
        await governor.save()
        return await show({})

    async def rollback(_: Json) -> Json:
        if tenure.active == tenure.start and not tenure.earlier:
            raise BadRequest("The starting policy is in use, and there is none before it.")
        tenure.step_back()
        # Unpinned, the node would soon promote a near twin of what the operator turned down.
        return await pin({})

    commands = (show, history, pin, rollback)
    return {f"policy/{command.__name__}": command for command in commands}


def _kept(governor: PolicyService) -> list[Policy]:
    tenure = governor.tenure
    candidate = governor.lineage.candidate.policy
    return [tenure.start, *tenure.earlier, tenure.good, tenure.active, candidate]


def _find(governor: PolicyService, name: str) -> Policy:
    named = {"start": governor.tenure.start, "candidate": governor.lineage.candidate.policy}
    if name in named:
        return named[name]
    kept = {policy.hash: policy for policy in _kept(governor)}
    matches = [policy for known, policy in kept.items() if known.startswith(name)]
    if len(matches) != 1:
        choices = ", ".join([*named, *(known[:12] for known in kept)])
        raise BadRequest(f"{name!r} names no single policy that this node keeps. Use: {choices}.")
    return matches[0]


def _situations(governor: PolicyService) -> list[RequestFeatures]:
    """The families that the node has served, or else each role as a new family would find it."""
    seen = dict.fromkeys(one.situation for one in (*governor.log.training, *governor.log.held_back))
    return list(seen)[-MAX_FAMILIES:] or [
        RequestFeatures(role, "", row.verifiers[0] if row.verifiers else None)
        for role, row in ROLE_ROWS.items()
    ]


def _described(governor: PolicyService, situation: RequestFeatures) -> Json:
    decisions = governor.decide(situation)
    return asdict(situation) | asdict(decisions) | {"drafters": sorted(decisions.drafters)}
