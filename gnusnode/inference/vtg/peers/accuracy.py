"""How well each origin's edges predict the answers that this node verifies.

An origin's accuracy is hits / expected: the tokens that its edges predicted, over the number that
their own counts led one to expect.
"""

from typing import Literal

from gnusnode.base.limits import LruDict

NEW_WEIGHT = 0.5  # until an origin is proven, since identities cost nothing
LOW_ACCURACY, HIGH_ACCURACY = 0.2, 0.6
# In expected tokens. Suspicion needs few, as it is undone at no cost: the origin's edges are
# audited but not drafted. Suspension and proof need more than one answer can give.
SUSPECT_AFTER, JUDGE_AFTER = 2.0, 20.0
PER_ANSWER, WINDOW = 8.0, 50.0  # the most that count from one answer, and in all
QUARANTINE_ANSWERS = 5000  # how long a suspension lasts
MAX_ORIGINS = 1024

AccuracyChange = Literal["proven", "suspected", "cleared", "suspended"]


class OriginAccuracy:
    """Each origin's accuracy, and the weight or suspension that follows from it."""

    def __init__(self) -> None:
        self.proven: LruDict[bytes, None] = LruDict(MAX_ORIGINS)
        self.suspended: LruDict[bytes, int] = LruDict(MAX_ORIGINS)  # until when, in answers
        self._totals: LruDict[bytes, tuple[float, float]] = LruDict(MAX_ORIGINS)

    def weight(self, origin: bytes) -> float:
        expected, hits = self._totals.get(origin, (0.0, 0.0))
        if expected >= SUSPECT_AFTER and hits < LOW_ACCURACY * expected:
            return 0.0
        return 1.0 if origin in self.proven else NEW_WEIGHT

    def record(
        self, origin: bytes, expected: float, hits: float, now: int
    ) -> AccuracyChange | None:
        """Count one answer."""
        share, was_drafted = min(PER_ANSWER / expected, 1), bool(self.weight(origin))
        old_expected, old_hits = self._totals.pop(origin, (0.0, 0.0))
        expected, hits = old_expected + share * expected, old_hits + share * hits
        if expected >= JUDGE_AFTER and hits < LOW_ACCURACY * expected:
            self.proven.pop(origin, None)
            self.suspended[origin] = now + QUARANTINE_ANSWERS
            return "suspended"
        kept = min(WINDOW / expected, 1)
        self._totals[origin] = (kept * expected, kept * hits)
        accurate = expected >= JUDGE_AFTER and hits >= HIGH_ACCURACY * expected
        if accurate and origin not in self.proven:
            self.proven[origin] = None
            return "proven"
        if was_drafted != bool(self.weight(origin)):
            return "suspected" if was_drafted else "cleared"
        return None

    def end_suspensions(self, now: int) -> None:
        for origin in [origin for origin, until in self.suspended.items() if until <= now]:
            del self.suspended[origin]
