"""What a model pass costs on this device."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True)
class CostCurve:
    """Milliseconds for a pass, the engine's work around it included, at a few measured sizes."""

    rows: tuple[int, ...]
    ms: tuple[float, ...]
    logits_ms: float = 0.0  # what a one-row pass saves if its next token is forced

    def __call__(self, rows: int) -> float:
        table = self._table
        if rows < len(table):
            return table[rows]
        return table[-1] + self.row_ms * (rows - self.rows[-1])

    @cached_property
    def row_ms(self) -> float:
        """What one more row adds to a large pass."""
        middle = len(self.rows) // 2
        return (self.ms[-1] - self.ms[middle]) / (self.rows[-1] - self.rows[middle])

    @cached_property
    def break_even(self) -> float:
        """The chance of survival below which no guess can pay for its row."""
        step = self(1)
        return min((self(rows) - step) / (rows - 1) for rows in range(2, self.rows[-1] + 1)) / step

    @cached_property
    def _table(self) -> list[float]:
        return [0.0, *np.interp(range(1, self.rows[-1] + 1), self.rows, self.ms).tolist()]
