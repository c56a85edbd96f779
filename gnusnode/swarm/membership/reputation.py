"""Each peer's reputation, from this node's own observations only. No I/O."""

from dataclasses import dataclass
from typing import TypedDict

from gnusnode.base.limits import LruDict

NEWCOMER = 0.2  # identities cost nothing, so a new one weighs little
BEST_SCORE = 20.0  # a long good record buys only this much credit
WORST_SCORE = -5.0
QUARANTINE_S = 3600.0


@dataclass(frozen=True)
class Quarantine:
    until: float
    cause: str


class StoredQuarantine(TypedDict):
    left_s: float
    cause: str


class StoredReputations(TypedDict):
    scores: dict[str, float]
    quarantines: dict[str, StoredQuarantine]


class PeerReputation:
    """A score for each peer, mapped to a weight: -5 gives 0, 0 gives 0.2, and 20 gives 1."""

    def __init__(self) -> None:
        self._scores: LruDict[str, float] = LruDict()
        self._quarantines: LruDict[str, Quarantine] = LruDict()

    def of(self, peer_id: str, now: float) -> float:
        if self.quarantined(peer_id, now):
            return 0.0
        score = self._scores.get(peer_id, 0.0)
        if score < 0:
            return NEWCOMER * (1 - score / WORST_SCORE)
        return NEWCOMER + (1 - NEWCOMER) * score / BEST_SCORE

    def reward(self, peer_id: str, weight: float, now: float) -> None:
        if not self.quarantined(peer_id, now):
            self._scores[peer_id] = min(BEST_SCORE, self._scores.get(peer_id, 0.0) + weight)

    def penalize(self, peer_id: str, cause: str, weight: float, now: float) -> bool:
        """Whether this puts the peer in quarantine. It leaves as a newcomer."""
        if self.quarantined(peer_id, now):
            return False
        score = self._scores.pop(peer_id, 0.0) - weight
        if score > WORST_SCORE:
            self._scores[peer_id] = score
            return False
        self._quarantines[peer_id] = Quarantine(now + QUARANTINE_S, cause)
        return True

    def quarantined(self, peer_id: str, now: float) -> bool:
        held = self._quarantines.get(peer_id)
        return held is not None and now < held.until

    def causes(self, now: float) -> dict[str, str]:
        return {peer: held.cause for peer, held in self._quarantines.items() if now < held.until}

    def dump(self, now: float) -> StoredReputations:
        """A quarantine is kept as the time that it has left, so a restart does not shorten it."""
        held = {
            peer: StoredQuarantine(left_s=round(each.until - now), cause=each.cause)
            for peer, each in self._quarantines.items()
            if now < each.until
        }
        return {"scores": dict(self._scores), "quarantines": held}

    def restore(self, dumped: StoredReputations, now: float) -> None:
        for peer, score in dumped["scores"].items():
            self._scores[peer] = min(max(score, WORST_SCORE), BEST_SCORE)
        for peer, each in dumped["quarantines"].items():
            until = now + min(each["left_s"], QUARANTINE_S)
            self._quarantines[peer] = Quarantine(until, each["cause"])
