"""What a model pass costs on this device, and the class of device that follows from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.policy.settings import PolicySettings

# A head's guess is right about half the time, and takes time. So a head is asked only where
# survival >= HEAD_MARGIN * (cost of a row) / (cost of a step).
HEAD_MARGIN = 2.0
CONTEXT = 192  # tokens before the passes that the curve times
FETCH_ROWS = 0.7  # reading a position's keys and values costs as much as this many rows' attention
GRAMMAR_MS = 0.2  # masks, and walking the grammar, for each scored row

Count = TypeVar("Count", int, NDArray[np.int64])

DeviceClass = Literal["flat", "gentle", "steep"]
DEVICE_CLASSES: tuple[DeviceClass, ...] = get_args(DeviceClass)

# A pass of four rows, in single steps. A GPU is near 1, our kernels 1.6 and llama.cpp's 2.1.
FLAT_BELOW, GENTLE_BELOW = 1.25, 1.85


@dataclass(frozen=True)
class AnswerShape:
    """How one answer's passes differ from those that the curve times."""

    context: int = CONTEXT  # tokens, in the middle of the answer
    grammar: bool = False
    narrow: float = 0.0  # the share of its choices that needed only a few tokens' logits


USUAL = AnswerShape()


@dataclass(frozen=True)
class CostCurve:
    """Milliseconds for a pass, the engine's work around it included, at a few measured sizes."""

    rows: tuple[int, ...]
    ms: tuple[float, ...]
    logits_ms: float = 0.0  # what a one-row pass saves if its next token is forced
    forced_ms: float = 0.0  # the same for each further row, whose logits would have cost less
    position_ms: float = 0.0  # what one more token of context adds to a row

    def __call__(self, rows: int) -> float:
        table = self._table
        if rows < len(table):
            return table[rows]
        return table[-1] + self.row_ms * (rows - self.rows[-1])

    def price(self, rows: int, scored: int, shape: AnswerShape = USUAL) -> float:
        """A pass in which only `scored` rows need logits. The curve itself assumes that all do."""
        return self(rows) + float(self.correction(rows, scored, shape))

    def correction(self, rows: Count, scored: Count, shape: AnswerShape) -> Any:
        """`price` less the curve. The output layer is read unless every scored row is narrow."""
        unread = shape.narrow**scored * (self.logits_ms - self.forced_ms)
        spared = self.forced_ms * (rows - scored * (1 - shape.narrow))
        attention = self.position_ms * (shape.context - CONTEXT) * (rows + FETCH_ROWS)
        return attention + GRAMMAR_MS * shape.grammar * scored - unread - spared

    def cheapest_row(self, rows: int) -> float:
        """The least that further rows cost each, however many are added to this many."""
        return self._cheapest[rows] if rows < len(self._cheapest) else self.row_ms

    @cached_property
    def row_ms(self) -> float:
        """What one more row adds to a large pass. No pass costs less than its rows do."""
        middle = len(self.rows) // 2
        slope = (self.ms[-1] - self.ms[middle]) / (self.rows[-1] - self.rows[middle])
        return min(slope, *(ms / rows for rows, ms in zip(self.rows, self.ms, strict=True)))

    @cached_property
    def break_even(self) -> float:
        """The chance of survival below which no guess can pay for its row."""
        return self.cheapest_row(1) / self(1)

    @cached_property
    def head_floor(self) -> float:
        """The least survival of a guess after which the engine, and replay, ask a head."""
        return HEAD_MARGIN * self.row_ms / self(1)

    @cached_property
    def _cheapest(self) -> list[float]:
        ms = self._table
        return [
            min((ms[more] - ms[rows]) / (more - rows) for more in range(rows + 1, len(ms)))
            for rows in range(len(ms) - 1)
        ]

    @cached_property
    def _table(self) -> list[float]:
        return [0.0, *np.interp(range(1, self.rows[-1] + 1), self.rows, self.ms).tolist()]


@dataclass(frozen=True)
class DeviceTraits:
    """The policy's inputs that are fixed for a node: cost curve, budgets and limits."""

    costs: CostCurve
    model_mb: float
    vtg_mb: float
    settings: PolicySettings

    @property
    def kind(self) -> DeviceClass:
        """The class depends on the shape of the cost curve, and not on absolute speed."""
        steps = self.costs(4) / self.costs(1)
        return "flat" if steps < FLAT_BELOW else "gentle" if steps < GENTLE_BELOW else "steep"
