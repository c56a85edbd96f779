"""How rival candidates become one, with no coordinator. No I/O.

- A poll opens when a node's candidate changes, or when it hears a claim to another.
- Each member signs a claim to the candidate that it holds, unless that one already leads by
  MARGIN. So agreement costs a few messages however large the swarm is.
- The candidate with more distinct signers wins, then the lower hash. Only claims heard in this
  poll and the one just before count, so an old candidate cannot live on its old signatures.
- A member that has learned nothing claims NOTHING, which asks the others and is no vote.
"""

import math
import random
from collections import Counter

NOTHING = ""
MARGIN = 3
MAX_CLAIMS = 4096
SPREAD = 0.3  # of a poll's length. Claims are scattered over it, so that the first spare the rest
MAX_LENGTHS = 4  # a new leader restarts the clock, so that a claim at the last moment is answered
QUIET_S = 3600.0  # the longest that a swarm goes without a poll


class CandidateElection:
    def __init__(self, length_s: float, chance: random.Random, now: float) -> None:
        self.held = NOTHING
        self._length_s = length_s
        self._chance = chance
        self._claims: dict[str, str] = {}
        self._earlier: dict[str, str] = {}  # members' polls overlap, and seldom coincide
        self._leader = NOTHING
        self._opened_at = self._heard_at = now
        self._ends_at: float | None = None
        self._speak_at: float | None = None
        self._silent_until = now

    def hold(self, candidate: str, now: float) -> None:
        """Say which candidate this node holds now."""
        if candidate != self.held:
            # Those who claimed the old one are about to close the same generation.
            claims = self._claims if self._ends_at is not None else {}
            kept = {signer: one for signer, one in claims.items() if one != self.held}
            self.held = candidate
            self._open(now, kept)

    def hear(self, signer: str, candidate: str, now: float) -> None:
        self._heard_at = now
        if self._ends_at is None:
            if candidate == self.held:
                return
            self._open(now, {})
        if signer in self._claims or len(self._claims) < MAX_CLAIMS:
            self._claims[signer] = candidate

    def must_claim(self, now: float, swarm_size: int) -> bool:
        """Whether to publish `held` now. Ask this often."""
        if self._ends_at is None and now > self._heard_at + QUIET_S:
            self._open(now, {})
        if self._ends_at is None or now < self._silent_until or self._settled():
            self._speak_at = None
            return False
        if self._speak_at is None:
            # Few speak early and most late, so the first are heard in time at any size.
            turn = math.log1p(self._chance.random() * swarm_size) / math.log1p(swarm_size)
            self._speak_at = now + turn * SPREAD * self._length_s
        if now < self._speak_at:
            return False
        self._silent_until = now + self._length_s
        return True

    def winners(self, now: float) -> dict[str, list[str]]:
        """Once a poll ends: the candidates that beat `held`, best first, with their signers."""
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
        self._ends_at, self._heard_at = None, now
        if set(latest.values()) - {self.held}:
            self._open(now, latest)  # claims get lost, so only a poll with no dissent is the last
        ahead = ranking[: ranking.index(self.held)][:MARGIN]
        return {one: [signer for signer in claims if claims[signer] == one] for one in ahead}

    def _open(self, now: float, earlier: dict[str, str]) -> None:
        self._claims, self._earlier, self._leader = {}, earlier, self.held
        self._opened_at, self._ends_at = now, now + self._length_s
        self._speak_at, self._silent_until = None, now

    def _ranking(self) -> list[str]:
        signers = Counter([*(self._earlier | self._claims).values(), self.held])
        return sorted(signers, key=lambda one: (one == NOTHING, -signers[one], one))

    def _settled(self) -> bool:
        if self.held == NOTHING:
            return bool(self._claims)
        signers = Counter(one for one in self._claims.values() if one != NOTHING)
        return signers.pop(self.held, 0) - max(signers.values(), default=0) >= MARGIN
