"""Evaluating a policy on the traces that a node held back from training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gnusnode.policy.device import Device
from gnusnode.policy.idle import Pause, no_pause
from gnusnode.policy.learning.fitness import ReplaySample, assess
from gnusnode.policy.weights import Policy, Reals

MIN_HELD_BACK = 3
# Every generation brings a new candidate, so one that merely got lucky must not pass.
STANDARD_ERRORS = 2.0
# Nor one whose gain is steady but tiny: traffic that no trace shows could undo that.
MIN_GAIN = 0.002
# No family may lose more than FAMILY_TOLERANCE / √n, for its n traces.
FAMILY_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class HeldOutEvaluation:
    """A policy's fitness on each held-back trace."""

    policy: Policy
    families: tuple[str, ...]  # of each sample
    each: Reals

    @classmethod
    def of(
        cls,
        policy: Policy,
        held_back: Sequence[ReplaySample],
        device: Device,
        pause: Pause = no_pause,
    ) -> "HeldOutEvaluation":
        families = tuple(one.situation.family for one in held_back)
        return cls(policy, families, assess(policy, held_back, device, pause))

    @property
    def fitness(self) -> float:
        return float(self.each.mean())

    @cached_property
    def by_family(self) -> Mapping[str, Reals]:
        families = np.array(self.families)
        return {name: self.each[families == name] for name in set(self.families)}

    def beats(self, other: "HeldOutEvaluation") -> bool:
        """Both must have been evaluated on the same samples."""
        if len(self.each) < MIN_HELD_BACK:
            return False
        gains = self.each - other.each
        return gains.mean() >= MIN_GAIN + margin(gains, len(gains)) and all(
            (ours - other.by_family[family]).mean() >= -FAMILY_TOLERANCE / math.sqrt(len(ours))
            for family, ours in self.by_family.items()
        )


def margin(samples: Reals, *counts: int) -> float:
    """The confidence margin of a mean, or a difference of means: t * √(variance * Σ 1 / count)."""
    errors = STANDARD_ERRORS + 4 / (len(samples) - 1)  # close to Student's t, for few samples
    return errors * math.sqrt(samples.var(ddof=1) * sum(1 / count for count in counts))


MAX_HISTORY = 120


@dataclass(frozen=True)
class GenerationRecord:
    """One line of the policy's history: how a candidate did on this node."""

    generation: int
    hash: str
    signers: int
    promoted: bool
    # Replayed speed against plain decoding, less the penalties. All are on the same traces.
    candidate: float
    active: float
    start: float


def with_record(
    history: tuple[GenerationRecord, ...], record: GenerationRecord
) -> tuple[GenerationRecord, ...]:
    """A later evaluation of the same candidate replaces the earlier."""
    return (*(one for one in history if one.hash != record.hash), record)[-MAX_HISTORY:]
