"""How members agree on one candidate, with no coordinator. No I/O.

- A round opens when a node's candidate changes, or when it receives a claim to another.
- Each member signs a claim to the candidate that it holds, unless that one already leads by
  MARGIN. So agreement costs a few messages however large the swarm is.
- The candidate with more distinct signers wins, then the lower hash. Only claims from this
  round and the one just before count, so old signatures cannot elect an old candidate.
- A member that has learned nothing claims NOTHING, which asks the others and is no vote.
"""

import math
import random
from collections import Counter

NOTHING = ""
MARGIN = 3
MAX_CLAIMS = 4096
SPREAD = 0.3  # of a round. Claims are spread over it, so that early ones suppress the rest
MAX_LENGTHS = 4  # a new leader restarts the clock, so that a claim at the last moment is answered
QUIET_S = 3600.0  # the longest that a swarm goes without a round


class CandidateElection:
    """One member's state in the election of the swarm's candidate."""

    def __init__(self, length_s: float, rng: random.Random, now: float) -> None:
        self.held = NOTHING
        self._length_s = length_s
        self._rng = rng
        self._claims: dict[str, str] = {}
        self._earlier: dict[str, str] = {}  # members' rounds overlap, and seldom coincide
        self._leader = NOTHING
        self._opened_at = self._received_at = now
        self._ends_at: float | None = None
        self._claim_at: float | None = None
        self._silent_until = now

    def hold(self, candidate: str, now: float) -> None:
        """Say which candidate this node holds now."""
        if candidate != self.held:
            # Those who claimed the old one are about to close the same generation.
            claims = self._claims if self._ends_at is not None else {}
            kept = {signer: one for signer, one in claims.items() if one != self.held}
            self.held = candidate
            self._open(now, kept)

    def receive(self, signer: str, candidate: str, now: float) -> None:
        self._received_at = now
        if self._ends_at is None:
            if candidate == self.held:
                return
            self._open(now, {})
        if signer in self._claims or len(self._claims) < MAX_CLAIMS:
            self._claims[signer] = candidate

    def must_claim(self, now: float, swarm_size: int) -> bool:
        """Whether to publish `held` now. Ask this often."""
        if self._ends_at is None and now > self._received_at + QUIET_S:
            self._open(now, {})
        if self._ends_at is None or now < self._silent_until or self._settled():
            self._claim_at = None
            return False
        if self._claim_at is None:
            # Few claim early and most late, so the first arrive in time at any swarm size.
            turn = math.log1p(self._rng.random() * swarm_size) / math.log1p(swarm_size)
            self._claim_at = now + turn * SPREAD * self._length_s
        if now < self._claim_at:
            return False
        self._silent_until = now + self._length_s
        return True

    def winners(self, now: float) -> dict[str, list[str]]:
        """Once a round ends: the candidates that beat `held`, best first, with their signers."""
        if self._ends_at is None:
            return {}
        ranking = self._ranking()
        if ranking[0] != self._leader:
            self._leader = ranking[0]
            self._ends_at = min(now, self._opened_at + (MAX_LENGTHS - 1) * self._length_s)
            self._ends_at += self._length_s
        if now < self._ends_at:
            return {}
        latest, claims = self._claims, self._earlier | self._claims
        self._ends_at, self._received_at = None, now
        if set(latest.values()) - {self.held}:
            self._open(now, latest)  # claims get lost, so only a round with no dissent is the last
        ahead = ranking[: ranking.index(self.held)][:MARGIN]
        return {one: [signer for signer in claims if claims[signer] == one] for one in ahead}

    def _open(self, now: float, earlier: dict[str, str]) -> None:
        self._claims, self._earlier, self._leader = {}, earlier, self.held
        self._opened_at, self._ends_at = now, now + self._length_s
        self._claim_at, self._silent_until = None, now

    def _ranking(self) -> list[str]:
        signers = Counter([*(self._earlier | self._claims).values(), self.held])
        return sorted(signers, key=lambda one: (one == NOTHING, -signers[one], one))

    def _settled(self) -> bool:
        if self.held == NOTHING:
            return bool(self._claims)
        signers = Counter(one for one in self._claims.values() if one != NOTHING)
        return signers.pop(self.held, 0) - max(signers.values(), default=0) >= MARGIN
