"""From a drafter's own estimate to a calibrated chance of acceptance, learned as the node runs.

The model is an online logistic regression: log-odds = logit(drafter's estimate) + Σ offsets, with
one offset for each feature of the guess. Offsets are kept by node, by family and by request, so a
new family starts from what the node knows, and one odd request does not mislead the others.
"""

import math
from dataclasses import dataclass
from typing import TypedDict

from gnusnode.base.constants import DRAFTERS, DrafterName
from gnusnode.base.limits import LruDict

MAX_FAMILIES = 256
# An offset moves by error / precision. Precision grows with evidence, up to a ceiling that keeps
# the offset able to follow a change.
START_PRECISION, MAX_PRECISION = 6.0, 100.0
REQUEST_PRECISION = 3.0


def sigmoid(odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(odds / 2)


def log_odds(chance: float, least: float = 0.002) -> float:
    chance = min(max(chance, least), 1 - least)
    return math.log(chance / (1 - chance))


@dataclass(slots=True)
class Offset:
    """A learned term of the log-odds, with the precision of its estimate."""

    value: float = 0.0
    precision: float = START_PRECISION

    def learn(self, chance: float, accepted: bool) -> None:
        self.precision = min(self.precision + chance * (1 - chance), MAX_PRECISION)
        self.value += (accepted - chance) / self.precision


class OffsetTable(dict[str, Offset]):
    """A map from feature to offset, which adds a zero offset on first use."""

    def __missing__(self, feature: str) -> Offset:
        return self.setdefault(feature, Offset())


StoredTable = dict[str, tuple[float, float]]  # each feature's value and precision


class StoredCalibration(TypedDict):
    node: StoredTable
    families: dict[str, StoredTable]


def _table(stored: StoredTable) -> OffsetTable:
    return OffsetTable({feature: Offset(*pair) for feature, pair in stored.items()})


class Calibration:
    """The learned offsets of the node and of its most recent families."""

    def __init__(self, stored: StoredCalibration | None = None) -> None:
        stored = stored or {"node": {}, "families": {}}
        self._node = _table(stored["node"])
        self._families = LruDict[str, OffsetTable](MAX_FAMILIES)
        self._families.update({name: _table(one) for name, one in stored["families"].items()})

    def open(self, family: str, seeded: str = "", *, sampled: bool, learn: bool) -> "Estimator":
        """A new family starts from the offsets of `seeded`, the name that peers know it by.

        Without `learn`, the request updates only its own offsets.
        """
        table = self._families.get(family)
        if table is None:
            table = OffsetTable({name: Offset(self.offset(seeded, name)) for name in DRAFTERS})
        if learn:
            self._families[family] = table
        return Estimator(self._node, table, sampled, learn)

    def offset(self, family: str, drafter: DrafterName) -> float:
        """How much better than usual a drafter does on a family, in log-odds."""
        return self._families.get(family, OffsetTable()).get(drafter, Offset()).value

    def seed(self, family: str, drafter: DrafterName, offset: float) -> None:
        """Start from what peers found, unless this node has evidence of its own."""
        if family in self._families or len(self._families) < MAX_FAMILIES:
            known = self._families.setdefault(family, OffsetTable())[drafter]
            if known.precision == START_PRECISION:
                known.value = min(max(offset, -2.0), 2.0)

    def dump(self) -> StoredCalibration:
        def plain(table: OffsetTable) -> StoredTable:
            return {
                feature: (round(offset.value, 3), round(offset.precision, 2))
                for feature, offset in list(table.items())
                if offset != Offset()
            }

        families = {name: plain(table) for name, table in list(self._families.items())}
        return {"node": plain(self._node), "families": families}


@dataclass(slots=True)
class Estimate:
    """The calibrated log-odds of one guess, and the offsets that its outcome updates."""

    odds: float
    offsets: list[Offset]

    def learn(self, accepted: bool) -> None:
        chance = sigmoid(self.odds)
        for offset in self.offsets:
            offset.learn(chance, accepted)


class Estimator:
    """One request's view of the calibration."""

    def __init__(self, node: OffsetTable, family: OffsetTable, sampled: bool, learn: bool) -> None:
        self._node, self._family, self._learn = node, family, learn
        self._request: dict[str, Offset] = {}
        # Sampling rejects far more than greedy decoding does, so the two are calibrated apart.
        self._mode = "~" if sampled else ""

    def estimate(self, drafter: DrafterName, chance: float, features: list[str]) -> Estimate:
        name = drafter + self._mode
        if name not in self._request:
            self._request[name] = Offset(precision=REQUEST_PRECISION)
        offsets = [self._request[name], self._node[name], self._family[name]]
        for feature in features:
            key = f"{name} {feature}"
            offsets += self._node[key], self._family[key]
        odds = log_odds(chance) + sum([offset.value for offset in offsets])
        return Estimate(odds, offsets if self._learn else offsets[:1])
