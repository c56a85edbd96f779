"""What each origin's fragments were worth, judged only by answers that this node verified."""

from dataclasses import dataclass, field
from typing import Literal

NEW_WEIGHT = 0.5  # identities cost nothing
# Accounts are in tokens that an origin's edges promised to foresee. An origin is suspected on
# little evidence, since that is undone at no cost: its edges are audited but not drafted. It is
# judged only on more than one odd answer can give. Old evidence gives way to new.
SOME, PER_ANSWER, ENOUGH, MEMORY = 2.0, 8.0, 20.0, 50.0
FAILING, SOUND = 0.2, 0.6  # tokens foreseen, as a share of those promised
QUARANTINE_ANSWERS = 5000
MAX_ORIGINS = 1024

AccuracyChange = Literal["proven", "suspected", "cleared", "quarantined"]


@dataclass
class OriginAccuracy:
    proven: dict[bytes, None] = field(default_factory=dict)  # a set, oldest first
    quarantined: dict[bytes, int] = field(default_factory=dict)  # until when, in answers
    _accounts: dict[bytes, tuple[float, float]] = field(default_factory=dict)

    def weight(self, origin: bytes) -> float:
        owed, paid = self._accounts.get(origin, (0.0, 0.0))
        if owed >= SOME and paid < FAILING * owed:
            return 0.0
        return 1.0 if origin in self.proven else NEW_WEIGHT

    def refuses(self, origin: bytes) -> bool:
        return origin in self.quarantined

    def record(
        self, origin: bytes, promised: float, delivered: float, now: int
    ) -> AccuracyChange | None:
        """Note one answer, and say if it changes the origin's standing."""
        share, believed = min(PER_ANSWER / promised, 1), bool(self.weight(origin))
        owed, paid = self._accounts.pop(origin, (0.0, 0.0))
        owed, paid = owed + share * promised, paid + share * delivered
        if owed >= ENOUGH and paid < FAILING * owed:
            self.quarantine(origin, now)
            return "quarantined"
        kept = min(MEMORY / owed, 1)
        self._accounts[origin] = (kept * owed, kept * paid)
        _bound(self._accounts)
        if owed >= ENOUGH and paid >= SOUND * owed and origin not in self.proven:
            self.proven[origin] = None
            _bound(self.proven)
            return "proven"
        if believed != bool(self.weight(origin)):
            return "suspected" if believed else "cleared"
        return None

    def quarantine(self, origin: bytes, now: int) -> None:
        self.proven.pop(origin, None)
        self.quarantined[origin] = now + QUARANTINE_ANSWERS
        _bound(self.quarantined)

    def release(self, now: int) -> None:
        for origin in [origin for origin, until in self.quarantined.items() if until <= now]:
            del self.quarantined[origin]


def _bound(
    by_origin: dict[bytes, None] | dict[bytes, int] | dict[bytes, tuple[float, float]],
) -> None:
    if len(by_origin) > MAX_ORIGINS:
        del by_origin[next(iter(by_origin))]
