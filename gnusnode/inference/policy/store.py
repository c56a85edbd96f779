"""What a node keeps of its policies across restarts. Traces are never stored."""

from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gnusnode.base.home import VersionedJsonFile, set_aside
from gnusnode.inference.policy.learning.eggroll import PairScores
from gnusnode.inference.policy.learning.generations import CandidatePolicy
from gnusnode.inference.policy.learning.learner import GenerationRecord
from gnusnode.inference.policy.weights import Policy

FORMAT = 1
FILE = "policy.json"


@dataclass(frozen=True)
class PolicyState:
    """The contents of `policy.json`."""

    start: Policy
    active: Policy
    good: Policy
    earlier: tuple[Policy, ...]
    pinned: bool
    candidate: CandidatePolicy
    history: tuple[GenerationRecord, ...]


def load(folder: Path, start: Policy) -> PolicyState:
    """What was saved; or a fresh state, if nothing was or the operator chose another start."""
    if stored := VersionedJsonFile(folder / FILE, FORMAT).read():
        try:
            if (saved := _parse(stored)).start == start:
                return saved
        except (KeyError, TypeError, ValueError) as error:
            set_aside(folder / FILE, repr(error))
    return PolicyState(start, start, start, (), False, CandidatePolicy(start), ())


def save(folder: Path, saved: PolicyState) -> bool:
    scores = saved.candidate.scores
    return VersionedJsonFile(folder / FILE, FORMAT).write(
        {
            "start": _text(saved.start.data),
            "active": _text(saved.active.data),
            "good": _text(saved.good.data),
            "earlier": [_text(policy.data) for policy in saved.earlier],
            "pinned": saved.pinned,
            "parent": _text(saved.candidate.parent.data),
            "ballots": [[one.signer, one.votes, _text(one.proof)] for one in scores],
            "history": [asdict(record) for record in saved.history],
        }
    )


def _parse(stored: dict[str, Any]) -> PolicyState:
    parent = _policy(stored["parent"])
    scores = tuple(
        PairScores(parent.hash, str(signer), tuple(votes), b64decode(proof))
        for signer, votes, proof in stored["ballots"]
    )
    return PolicyState(
        start=_policy(stored["start"]),
        active=_policy(stored["active"]),
        good=_policy(stored["good"]),
        earlier=tuple(_policy(text) for text in stored["earlier"]),
        pinned=bool(stored["pinned"]),
        candidate=CandidatePolicy(parent, scores),
        history=tuple(GenerationRecord(**record) for record in stored["history"]),
    )


def _text(data: bytes) -> str:
    return b64encode(data).decode()


def _policy(text: str) -> Policy:
    return Policy(b64decode(text, validate=True))
