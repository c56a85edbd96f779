"""What a node keeps of its policies across restarts. Traces are never stored."""

from pathlib import Path
from typing import Self

from msgspec import Struct

from gnusnode.base.home import VersionedJsonFile, set_aside
from gnusnode.inference.policy.learning.eggroll import PairScores
from gnusnode.inference.policy.learning.generations import CandidatePolicy
from gnusnode.inference.policy.learning.learner import GenerationRecord
from gnusnode.inference.policy.learning.rollout import PolicyRollout
from gnusnode.inference.policy.weights import Policy

FILE = "policy.json"

History = tuple[GenerationRecord, ...]


class StoredPolicies(Struct):
    """The contents of `policy.json`."""

    start: bytes
    active: bytes
    good: bytes
    earlier: list[bytes]
    pinned: bool
    parent: bytes
    ballots: list[tuple[str, tuple[int, ...], bytes]]  # signer, votes and proof
    history: History
    scope: tuple[str, ...] | None = None

    @classmethod
    def of(cls, rollout: PolicyRollout, candidate: CandidatePolicy, history: History) -> Self:
        return cls(
            start=rollout.start.data,
            active=rollout.active.data,
            good=rollout.good.data,
            earlier=[policy.data for policy in rollout.earlier],
            pinned=rollout.pinned,
            parent=candidate.parent.data,
            ballots=[(one.signer, one.votes, one.proof) for one in candidate.scores],
            history=history,
            scope=rollout.scope,
        )

    def save(self, folder: Path) -> bool:
        return VersionedJsonFile(folder / FILE, StoredPolicies).write(self)


def load(folder: Path, start: Policy) -> tuple[PolicyRollout, CandidatePolicy, History]:
    """What was saved; or a fresh state, if nothing was or the operator chose another start."""
    stored = VersionedJsonFile(folder / FILE, StoredPolicies).read()
    if stored and stored.start == start.data:
        try:
            active, good, parent = map(Policy, (stored.active, stored.good, stored.parent))
            earlier = [Policy(data) for data in stored.earlier]
            scores = tuple(PairScores(parent.hash, *ballot) for ballot in stored.ballots)
            rollout = PolicyRollout(start, active, good, stored.pinned, earlier, stored.scope)
            return rollout, CandidatePolicy(parent, scores), stored.history
        except ValueError as error:
            set_aside(folder / FILE, repr(error))
    return PolicyRollout(start, start, start), CandidatePolicy(start), ()
