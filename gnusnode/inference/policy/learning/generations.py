"""The swarm's candidate, and the generation that will make the next one. No I/O.

- A generation opens with its first scores and closes `generation_s` later, on every node that
  received them, whether it voted or not.
- Only new traffic opens one. Once it is open, a sample of the swarm joins in with the traces that
  it has, so that whoever opened it does not decide alone.
- Nodes that received different scores end with different candidates. `consensus.py` elects one.
"""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from gnusnode.base.limits import LruDict
from gnusnode.inference.policy.learning.eggroll import PairScores, update
from gnusnode.inference.policy.weights import Policy

MAX_SIGNERS = 32  # of one generation
MAX_PENDING = 4 * MAX_SIGNERS
SCORING_WINDOW = 0.7  # of a generation. Later scores might reach only some nodes in time


@dataclass(frozen=True)
class CandidatePolicy:
    """A policy, as its parent and the scores that give it. With no scores, a starting policy."""

    parent: Policy
    scores: tuple[PairScores, ...] = ()

    def __post_init__(self) -> None:
        signers = {one.signer for one in self.scores if one.parent == self.parent.hash}
        if len(signers) != len(self.scores) or len(signers) > MAX_SIGNERS:
            raise ValueError("a candidate holds one set of scores for its parent from each signer")

    @cached_property
    def policy(self) -> Policy:
        return update(self.parent, self.scores) if self.scores else self.parent

    @property
    def hash(self) -> str:
        return self.policy.hash


class GenerationTracker:
    """The swarm's current candidate, and the scores collected for the next generation."""

    def __init__(self, candidate: CandidatePolicy, signer: str, generation_s: float) -> None:
        self.candidate = candidate
        self.previous = candidate
        self.signer = signer
        self.generation_s = generation_s
        self.scores: dict[str, PairScores] = {}  # of the open generation, by signer
        self.swarm_size = 1
        self.muted = False  # near the traffic cap, so that scores could not be sent
        self.changed_at = 0.0
        self._opened_at: float | None = None
        self._voted = False
        # Scores for other parents, with when they came. The next candidate may be one of those.
        self._pending = LruDict[tuple[str, str], tuple[PairScores, float]](MAX_PENDING)

    def may_vote(self, now: float, *, fresh_since: float | None) -> bool:
        """`fresh_since` is when new traces let this node open a generation, if they do."""
        if self.muted or self._voted:
            return False
        rank = self._rank(self.signer)
        if self._opened_at is not None:
            return not self.late(now) and rank * self.swarm_size < MAX_SIGNERS
        if fresh_since is None:
            return False
        # Members of a large swarm take turns, so that only a few open the same generation.
        turn = rank * self.generation_s * min(self.swarm_size / (4 * MAX_SIGNERS), 1)
        return now >= max(fresh_since, self.changed_at) + turn

    def late(self, now: float) -> bool:
        window_s = SCORING_WINDOW * self.generation_s
        return self._opened_at is not None and now > self._opened_at + window_s

    def take(self, pair_scores: PairScores, now: float) -> None:
        """The scores that are kept do not depend on the order in which they came."""
        if pair_scores.parent != self.candidate.hash:
            self._pending.setdefault((pair_scores.parent, pair_scores.signer), (pair_scores, now))
            return
        if self._opened_at is None:
            self._opened_at = now
        self._voted |= pair_scores.signer == self.signer
        known = self.scores.get(pair_scores.signer, pair_scores)
        self.scores[pair_scores.signer] = min(known, pair_scores, key=lambda one: one.votes)
        if len(self.scores) > MAX_SIGNERS:
            del self.scores[max(self.scores, key=self._rank)]

    def advance(self, now: float) -> None:
        """Close the generation if its time is up."""
        if self._opened_at is not None and now >= self._opened_at + self.generation_s:
            scores = tuple(self.scores[signer] for signer in sorted(self.scores))
            self.adopt(CandidatePolicy(self.candidate.policy, scores), now)

    def adopt(self, candidate: CandidatePolicy, now: float) -> None:
        if candidate.hash == self.candidate.hash:
            return
        self.previous, self.candidate = self.candidate, candidate
        self.scores, self._opened_at, self._voted, self.changed_at = {}, None, False, now
        for key in [key for key in self._pending if key[0] == candidate.hash]:
            self.take(*self._pending.pop(key))

    def _rank(self, signer: str) -> float:
        """A signer's place in this generation's sample, from 0 to 1."""
        digest = hashlib.sha256(f"gnus rank 1\0{self.candidate.hash}\0{signer}".encode()).digest()
        return int.from_bytes(digest[:6], "big") / 2**48
