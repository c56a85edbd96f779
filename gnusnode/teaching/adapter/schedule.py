"""Which sequences each step takes, and at what rate. No I/O.

The plan depends on the examples alone. Time only ever shortens it, so every machine that is fast
enough does the same training.
"""

import hashlib
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeVar

from gnusnode.teaching.dataset import TrainingSequence

RATE = 1.5e-3
WARM_UP = 5  # steps
BATCH_TOKENS = 200
MIN_BATCH, MAX_BATCH = 4, 8  # sequences
TOKENS = 75_000  # what two cores train on in about a quarter of an hour
MIN_EPOCHS, EPOCHS = 2, 4  # Between these, `TOKENS` decides.
MAX_EPOCHS, ENOUGH_STEPS = 10, 150  # A small file gets more epochs, until it has so many steps.

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class Schedule:
    """The batches of a whole training."""

    batches: Sequence[Sequence[TrainingSequence]]

    @classmethod
    def of(cls, sequences: Sequence[TrainingSequence]) -> "Schedule":
        count, tokens = len(sequences), _own_tokens(sequences)
        size = _clamp(round(BATCH_TOKENS * count / tokens), MIN_BATCH, MAX_BATCH)
        size = _clamp(count * EPOCHS // ENOUGH_STEPS, MIN_BATCH, size)
        wanted = _clamp(ENOUGH_STEPS * size / count, EPOCHS, MAX_EPOCHS)
        epochs = _clamp(TOKENS / tokens, MIN_EPOCHS, wanted)
        shuffler = random.Random(0)
        order = [each for _ in range(MAX_EPOCHS) for each in shuffler.sample(sequences, count)]
        del order[round(epochs * count) :]
        return cls([order[first : first + size] for first in range(0, len(order), size)])

    def digest(self) -> bytes:
        """Equal for schedules that would train alike."""
        digest = hashlib.sha256()
        for batch in self.batches:
            digest.update(repr([(each.prompt, each.answer) for each in batch]).encode())
        return digest.digest()

    def last_step(self, step: int, seconds_left: float, seconds_a_step: float) -> int:
        """The number of steps that the training will have had when it ends."""
        return min(len(self.batches), step + max(int(seconds_left / seconds_a_step), 0))


def rate_at(step: int, last_step: int) -> float:
    """It warms up, and then falls in a straight line to 0.

    Muon's steps do not shrink with the loss, so the weights drift by √steps, and too much drift
    ruins the model. A longer training therefore has a lower peak.
    """
    peak = RATE * math.sqrt(min(ENOUGH_STEPS / last_step, 1))
    return peak * min((step + 1) / WARM_UP, 1 - step / last_step)


def _own_tokens(sequences: Sequence[TrainingSequence]) -> int:
    """The work of an epoch. The opening that all share is computed only once in a pass."""
    inputs = [each.inputs for each in sequences]
    shared = len([*takewhile(lambda column: len(set(column)) == 1, zip(*inputs, strict=False))])
    return max(sum(len(each) - shared for each in inputs), 1)


def _clamp(value: _Number, low: _Number, high: _Number) -> _Number:
    return min(max(value, low), high)
