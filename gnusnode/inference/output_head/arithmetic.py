"""Arithmetic that gives the same bits on every CPU, which BLAS, `np.exp` and `np.log` do not."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Blocks = Mapping[str, Array]  # the parts of an input, by name; the last axis has the features

_GRID = 4096.0  # Inputs are rounded to this many steps in 1.
_LN2 = 0.6931471805599453
_EXP_SERIES = [1 / math.factorial(power) for power in range(7, -1, -1)]
_ATANH_SERIES = [1 / power for power in range(13, 0, -2)]


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """A matrix in 8 bits, with a scale for each column."""

    weights: Array
    scales: Array

    @classmethod
    def of(cls, matrix: Array) -> "QuantisedMatrix":
        scales = (np.abs(matrix).max(axis=0, initial=1e-20) / 127).astype(np.float32)
        return cls(np.rint(matrix / scales).astype(np.int8), scales)

    def times(self, inputs: Array) -> Array:
        """The products are whole numbers, whose sum stays under 2^53. So any order is exact."""
        whole = np.rint(inputs.astype(np.float64) * _GRID)
        return np.asarray(whole @ self.weights.astype(np.float64) * self.scales / _GRID)


@dataclass(frozen=True, eq=False)
class LinearMap:
    """A matrix for each block that it reads, and a bias."""

    matrices: dict[str, QuantisedMatrix]
    bias: Array

    def __call__(self, blocks: Blocks) -> Array:
        total = self.bias
        for name, matrix in self.matrices.items():
            total = total + matrix.times(blocks[name])
        return total


def exp(x: ArrayLike) -> Array:
    clipped = np.clip(np.asarray(x, np.float64), -700, 700)
    halvings = np.rint(clipped / _LN2)
    rest = _polynomial(_EXP_SERIES, clipped - halvings * _LN2)
    return np.asarray(np.ldexp(rest, halvings.astype(np.int32)))


def log(x: ArrayLike) -> Array:
    mantissa, exponent = np.frexp(np.asarray(x, np.float64))
    ratio = (mantissa - 1) / (mantissa + 1)
    return np.asarray(2 * ratio * _polynomial(_ATANH_SERIES, ratio * ratio) + exponent * _LN2)


def total(x: Array) -> Array:
    """The sum along the first axis, added in order."""
    return np.asarray(np.cumsum(x, axis=0, dtype=np.float64)[-1])


def softmax(scores: Array) -> Array:
    weights = exp(scores - scores.max())
    return np.asarray(weights / total(weights))


def log_sum_exp(scores: Array) -> Array:
    """Along the first axis."""
    top = scores.max(axis=0)
    return np.asarray(top + log(total(exp(scores - top))))


def _polynomial(coefficients: list[float], x: Array) -> Array:
    result = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + coefficient
    return result
