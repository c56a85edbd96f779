"""The policy: small integer matrices that shift each decision from where it starts.

There is one matrix for each kind of feature (role, verifier, device class, family, budgets), with
a column for each output. They are stacked, so that outputs = features @ weights / UNIT.
"""

import hashlib
import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from gnusnode.base.constants import DRAFTERS, ROLES, VERIFIERS, DrafterName
from gnusnode.inference.policy.costs import DEVICE_CLASSES, DeviceTraits
from gnusnode.inference.policy.decisions import RequestFeatures
from gnusnode.inference.policy.settings import Start

Integers = NDArray[np.int64]
Reals = NDArray[np.float64]

GUESSERS: tuple[DrafterName, ...] = tuple(name for name in DRAFTERS if name != "schema_rule")
FAMILY_BUCKETS = 16

FEATURES = (
    "always",
    *(f"role {role}" for role in ROLES),
    *(f"verifier {verifier}" for verifier in VERIFIERS),
    *(f"device {kind}" for kind in DEVICE_CLASSES),
    *(f"family {bucket}" for bucket in range(FAMILY_BUCKETS)),
    "model budget",
    "shard budget",
)
OUTPUTS = (
    *(f"use {name}" for name in GUESSERS),
    *(f"trust {name}" for name in GUESSERS),
    *("depth", "threshold", "branches", "promotion", "head", "rollback_weight", "width"),
)
SHAPE = (len(FEATURES), len(OUTPUTS))

UNIT = 4096  # the weight that moves an output by 1
MAX_WEIGHT = 4 * UNIT
MAX_GENERATION = 2**32 - 1

_STARTS: tuple[Start, ...] = get_args(Start)
_WEIGHT = np.dtype(">i2")
_HEADER_BYTES = 5
POLICY_BYTES = _HEADER_BYTES + _WEIGHT.itemsize * math.prod(SHAPE)


@dataclass(frozen=True)
class Policy:
    """A policy, as the bytes that are stored, sent and hashed: start, generation, then weights."""

    data: bytes

    def __post_init__(self) -> None:
        if len(self.data) != POLICY_BYTES or self.data[0] >= len(_STARTS):
            raise ValueError("not a policy")
        if np.abs(self.weights).max() > MAX_WEIGHT:
            raise ValueError("a policy's weight is out of range")

    @classmethod
    def of(cls, start: Start, generation: int = 0, weights: Integers | None = None) -> "Policy":
        stored = np.zeros(SHAPE, _WEIGHT) if weights is None else weights.astype(_WEIGHT)
        header = bytes([_STARTS.index(start)]) + generation.to_bytes(4, "big")
        return cls(header + stored.tobytes())

    @property
    def start(self) -> Start:
        return _STARTS[self.data[0]]

    @property
    def generation(self) -> int:
        """For people to read. A peer can claim any number, so it decides nothing."""
        return int.from_bytes(self.data[1:_HEADER_BYTES], "big")

    @cached_property
    def weights(self) -> Integers:
        stored = np.frombuffer(self.data, _WEIGHT, offset=_HEADER_BYTES)
        return stored.reshape(SHAPE).astype(np.int64)

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(b"gnus policy 1\0" + self.data).hexdigest()[:32]


def features(situation: RequestFeatures, device: DeviceTraits) -> Reals:
    values = {
        "always": 1.0,
        f"role {situation.role}": 1.0,
        f"verifier {situation.verifier}": 1.0,
        f"device {device.kind}": 1.0,
        f"family {zlib.crc32(situation.family.encode()) % FAMILY_BUCKETS}": 1.0,
        "model budget": _share(device.model_mb, 100, 350),
        "shard budget": _share(device.vtg_mb, 10, 100),
    }
    return np.array([values.get(name, 0.0) for name in FEATURES])


def _share(mb: float, low: float, high: float) -> float:
    """Where a budget lies in §24.2's range, from -0.5 to 0.5."""
    return min(max((mb - low) / (high - low), 0), 1) - 0.5
