"""Trying a policy on the traces that a node held back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gnusnode.policy.device import Device
from gnusnode.policy.fitness import Exercise, assess
from gnusnode.policy.matrices import Policy, Reals
from gnusnode.policy.pause import Pause, carry_on

MIN_HELD_BACK = 3
# Every generation brings a new candidate, so one that merely got lucky must not pass.
STANDARD_ERRORS = 2.0
FAMILY_TOLERANCE = 0.02  # no family pays more than this for the others' gain


@dataclass(frozen=True, eq=False)
class Trial:
    policy: Policy
    families: tuple[str, ...]  # of each exercise
    each: Reals

    @classmethod
    def of(
        cls, policy: Policy, held_back: Sequence[Exercise], device: Device, pause: Pause = carry_on
    ) -> "Trial":
        families = tuple(one.situation.family for one in held_back)
        return cls(policy, families, assess(policy, held_back, device, pause))

    @property
    def fitness(self) -> float:
        return float(self.each.mean())

    @property
    def by_family(self) -> Mapping[str, float]:
        families = np.array(self.families)
        return {name: float(self.each[families == name].mean()) for name in set(self.families)}

    def no_worse_than(self, other: "Trial") -> bool:
        """Both trials must have had the same exercises."""
        if len(self.each) < MIN_HELD_BACK:
            return False
        theirs = other.by_family
        loss = max(theirs[family] - ours for family, ours in self.by_family.items())
        return lower_bound(self.each - other.each) >= 0 and loss <= FAMILY_TOLERANCE


def lower_bound(samples: Reals) -> float:
    """A value that the true mean of these samples very likely exceeds."""
    error = samples.std(ddof=1) / math.sqrt(len(samples))
    return float(samples.mean() - STANDARD_ERRORS * error)
