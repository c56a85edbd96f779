"""Which sequences each step takes, and at what rate. No I/O.

The plan depends on the examples alone. Time only ever shortens it, so every machine that is fast
enough does the same training.
"""

import hashlib
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from gnusnode.train.specialist.sequences import TrainingSequence

RATE = 1.5e-3
WARM_UP = 5  # steps
BATCH_TOKENS = 200
MIN_BATCH, MAX_BATCH = 4, 8  # sequences
EPOCHS = 4
MAX_EPOCHS, ENOUGH_STEPS = 6, 100  # A small file gets more epochs, until it has so many steps.


@dataclass(frozen=True)
class Schedule:
    """The batches of a whole training."""

    batches: Sequence[Sequence[TrainingSequence]]

    @classmethod
    def of(cls, sequences: Sequence[TrainingSequence]) -> "Schedule":
        inputs = [each.inputs for each in sequences]
        shared = sum(len(set(column)) == 1 for column in zip(*inputs, strict=False))
        own_tokens = sum(map(len, inputs)) / len(inputs) - shared
        size = min(max(round(BATCH_TOKENS / max(own_tokens, 1)), MIN_BATCH), MAX_BATCH)
        size = min(size, max(len(sequences) * EPOCHS // ENOUGH_STEPS, MIN_BATCH))
        epochs = min(max(math.ceil(ENOUGH_STEPS * size / len(sequences)), EPOCHS), MAX_EPOCHS)
        shuffler = random.Random(0)
        order = [each for _ in range(epochs) for each in shuffler.sample(sequences, len(sequences))]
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
    """It warms up, and then falls in a straight line to 0."""
    return RATE * min((step + 1) / WARM_UP, 1 - step / last_step)
