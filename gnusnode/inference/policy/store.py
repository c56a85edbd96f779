"""What a node keeps of its policies across restarts. Traces are never stored."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from gnusnode.base.home import VersionedJsonFile, set_aside
from gnusnode.inference.policy.learning.eggroll import PairScores
from gnusnode.inference.policy.learning.generations import CandidatePolicy
from gnusnode.inference.policy.learning.learner import GenerationRecord
from gnusnode.inference.policy.weights import Policy

FILE = "policy.json"


@dataclass(frozen=True)
class PolicyState:
    """The policies that a node keeps."""

    start: Policy
    active: Policy
    good: Policy
    earlier: tuple[Policy, ...]
    pinned: bool
    candidate: CandidatePolicy
    history: tuple[GenerationRecord, ...]


class _StoredPolicies(Struct):
    """The contents of `policy.json`."""

    start: bytes
    active: bytes
    good: bytes
    earlier: list[bytes]
    pinned: bool
    parent: bytes
    ballots: list[tuple[str, tuple[int, ...], bytes]]  # signer, votes and proof
    history: tuple[GenerationRecord, ...]


def load(folder: Path, start: Policy) -> PolicyState:
    """What was saved; or a fresh state, if nothing was or the operator chose another start."""
    stored = VersionedJsonFile(folder / FILE, _StoredPolicies).read()
    if stored and stored.start == start.data:
        try:
            parent = Policy(stored.parent)
            scores = tuple(PairScores(parent.hash, *ballot) for ballot in stored.ballots)
            return PolicyState(
                start=start,
                active=Policy(stored.active),
                good=Policy(stored.good),
                earlier=tuple(map(Policy, stored.earlier)),
                pinned=stored.pinned,
                candidate=CandidatePolicy(parent, scores),
                history=stored.history,
            )
        except ValueError as error:
            set_aside(folder / FILE, repr(error))
    return PolicyState(start, start, start, (), False, CandidatePolicy(start), ())


def save(folder: Path, saved: PolicyState) -> bool:
    stored = _StoredPolicies(
        start=saved.start.data,
        active=saved.active.data,
        good=saved.good.data,
        earlier=[policy.data for policy in saved.earlier],
        pinned=saved.pinned,
        parent=saved.candidate.parent.data,
        ballots=[(one.signer, one.votes, one.proof) for one in saved.candidate.scores],
        history=saved.history,
    )
    return VersionedJsonFile(folder / FILE, _StoredPolicies).write(stored)
