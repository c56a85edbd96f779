"""The swarm's candidate, and the generation that will make the next one. No I/O.

- A generation opens with its first ballot and closes `generation_s` later, on every node that
  heard the ballots, whether it voted or not.
- Only new traffic opens one. Once it is open, a sample of the swarm joins in with the traces that
  it has, so that whoever opened it does not decide alone.
- Nodes that heard different ballots end with rival candidates. `poll.py` settles that.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from gnusnode.limits import LruDict
from gnusnode.policy.learning.eggroll import PairScores, update
from gnusnode.policy.weights import Policy

MAX_BALLOTS = 32  # in one generation
MAX_STRAYS = 4 * MAX_BALLOTS
LAST_CALL = 0.7  # of a generation. A later ballot might reach only some nodes in time


@dataclass(frozen=True)
class CandidatePolicy:
    """All that anyone needs to recompute a policy. With no ballots, it is a starting policy."""

    parent: Policy
    ballots: tuple[PairScores, ...] = ()

    def __post_init__(self) -> None:
        signers = {ballot.signer for ballot in self.ballots if ballot.parent == self.parent.hash}
        if len(signers) != len(self.ballots) or len(signers) > MAX_BALLOTS:
            raise ValueError("a candidate holds one ballot on its parent from each signer")

    @cached_property
    def policy(self) -> Policy:
        return update(self.parent, self.ballots) if self.ballots else self.parent

    @property
    def hash(self) -> str:
        return self.policy.hash


class GenerationTracker:
    def __init__(self, candidate: CandidatePolicy, signer: str, generation_s: float) -> None:
        self.candidate = candidate
        self.previous = candidate
        self.signer = signer
        self.generation_s = generation_s
        self.ballots: dict[str, PairScores] = {}  # of the open generation, by signer
        self.swarm_size = 1
        self.muted = False  # a ballot could not be sent now
        self.changed_at = 0.0
        self._opened_at: float | None = None
        self._voted = False
        # Ballots on other parents, with when they came. The next candidate may be one of those.
        self._strays = LruDict[tuple[str, str], tuple[PairScores, float]](MAX_STRAYS)

    def may_vote(self, now: float, *, fresh_since: float | None) -> bool:
        """`fresh_since` is from when this node has had cause to open a generation, if it has."""
        if self.muted or self._voted:
            return False
        rank = self._rank(self.signer)
        if self._opened_at is not None:
            return not self.late(now) and rank * self.swarm_size < MAX_BALLOTS
        if fresh_since is None:
            return False
        # Members of a large swarm take turns, so that only a few open the same generation.
        turn = rank * self.generation_s * min(self.swarm_size / (4 * MAX_BALLOTS), 1)
        return now >= max(fresh_since, self.changed_at) + turn

    def late(self, now: float) -> bool:
        return self._opened_at is not None and now > self._opened_at + LAST_CALL * self.generation_s

    def take(self, ballot: PairScores, now: float) -> None:
        """The ballots that are kept do not depend on the order in which they came."""
        if ballot.parent != self.candidate.hash:
            self._strays.setdefault((ballot.parent, ballot.signer), (ballot, now))
            return
        if self._opened_at is None:
            self._opened_at = now
        self._voted |= ballot.signer == self.signer
        known = self.ballots.get(ballot.signer, ballot)
        self.ballots[ballot.signer] = min(known, ballot, key=lambda one: one.votes)
        if len(self.ballots) > MAX_BALLOTS:
            del self.ballots[max(self.ballots, key=self._rank)]

    def advance(self, now: float) -> None:
        """Close the generation if its time is up."""
        if self._opened_at is not None and now >= self._opened_at + self.generation_s:
            ballots = tuple(self.ballots[signer] for signer in sorted(self.ballots))
            self.adopt(CandidatePolicy(self.candidate.policy, ballots), now)

    def adopt(self, candidate: CandidatePolicy, now: float) -> None:
        if candidate.hash == self.candidate.hash:
            return
        self.previous, self.candidate = self.candidate, candidate
        self.ballots, self._opened_at, self._voted, self.changed_at = {}, None, False, now
        for key in [key for key in self._strays if key[0] == candidate.hash]:
            self.take(*self._strays.pop(key))

    def _rank(self, signer: str) -> float:
        """A signer's place in this generation's sample, from 0 to 1."""
        digest = hashlib.sha256(f"gnus rank 1\0{self.candidate.hash}\0{signer}".encode()).digest()
        return int.from_bytes(digest[:6], "big") / 2**48
