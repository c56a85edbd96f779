"""What the policy knows of the machine that it runs on, and of its operator's limits."""

from dataclasses import dataclass
from typing import Literal, get_args

from gnusnode.policy.costs import CostCurve
from gnusnode.policy.settings import PolicySettings

DeviceClass = Literal["flat", "gentle", "steep"]
DEVICE_CLASSES: tuple[DeviceClass, ...] = get_args(DeviceClass)

# A pass of four rows, in single steps. A GPU is near 1, our kernels 1.6 and llama.cpp's 2.1.
FLAT_BELOW, GENTLE_BELOW = 1.25, 1.85


@dataclass(frozen=True)
class Device:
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
