"""What both of the head's fits are made of: scaled inputs, and L-BFGS."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np

from gnusnode.inference.output_head.arithmetic import Array, LinearMap, QuantisedMatrix

DECAY = 0.01  # times the squared weights, beside a cross-entropy that is summed over the examples
CONSTANT = "constant"  # the block that stands for the bias
_STATES = ("state", "mean", "last")  # The model's states lie mostly along a few directions.
_CHUNK = 500  # lines that are scaled at once
_SAMPLE = 3000  # lines that a block's mean and covariance are taken from
_HISTORY = 7
_BACKTRACKS = 12

Objective = Callable[..., tuple[float, Sequence[Array]]]  # from weights, to loss and gradients


class BlockScaler:
    """Centres a block, half whitens a state, and scales to a mean length."""

    def __init__(self, lines: Sequence[Array], length: float, *, whiten: bool) -> None:
        sample = np.array(lines[:: len(lines) // _SAMPLE + 1], np.float32)
        self.mean, self._whitener = sample.mean(axis=0), None
        sample -= self.mean
        if whiten and sample.any():
            covariance = sample.T @ sample / len(sample)
            covariance[np.diag_indices_from(covariance)] += covariance.diagonal().mean()
            self._whitener = np.linalg.inv(np.linalg.cholesky(covariance)).T
            sample = sample @ self._whitener
        spread = float(np.linalg.norm(sample) / np.sqrt(len(sample)))
        self._scale = length / spread if spread > 1e-3 else 0.0  # What never varies says nothing.

    def scaled(self, lines: Sequence[Array]) -> Array:
        centred = (np.array(lines, np.float32) - self.mean) * self._scale
        return np.asarray(centred if self._whitener is None else centred @ self._whitener)

    def folded(self, weights: Array) -> Array:
        """The weights that give the same scores from lines that are only centred."""
        return self._scale * (weights if self._whitener is None else self._whitener @ weights)


class DesignMatrix:
    """A line for each example, word or choice, with its scaled blocks side by side."""

    def __init__(self, blocks: Mapping[str, Sequence[Array]], lengths: Mapping[str, float]) -> None:
        """In the order of `lengths`, which gives each block's mean length, and `CONSTANT`."""
        count = len(next(iter(blocks.values())))
        self._scalers = {
            name: BlockScaler(lines, lengths[name], whiten=name in _STATES)
            for name, lines in blocks.items()
        }
        self._constant = lengths[CONSTANT]
        widths = {name: len(scaler.mean) for name, scaler in self._scalers.items()} | {CONSTANT: 1}
        names = [name for name in lengths if name in widths]
        ends = dict(zip(names, accumulate(widths[name] for name in names), strict=True))
        self._columns = {name: slice(end - widths[name], end) for name, end in ends.items()}
        self.matrix = np.full((count, sum(widths.values())), self._constant, np.float32)
        for name, scaler in self._scalers.items():
            for first in range(0, count, _CHUNK):
                some = slice(first, first + _CHUNK)
                self.matrix[some, self._columns[name]] = scaler.scaled(blocks[name][some])

    def columns(self, names: Sequence[str]) -> slice:
        """Those of neighbouring blocks, and of the constant."""
        parts = [self._columns[name] for name in (*names, CONSTANT)]
        return slice(min(part.start for part in parts), max(part.stop for part in parts))

    def linear_map(self, weights: Array, names: Sequence[str] | None = None) -> LinearMap:
        """From weights for the `columns` of these blocks, the same function of unscaled blocks."""
        names = list(self._scalers) if names is None else names
        padded = np.zeros((self.matrix.shape[1], weights.shape[1]), np.float32)
        padded[self.columns(names)] = weights
        bias = self._constant * padded[self._columns[CONSTANT]][0].astype(np.float64)
        matrices = {}
        for name in names:
            scaler = self._scalers[name]
            matrices[name] = QuantisedMatrix.of(scaler.folded(padded[self._columns[name]]))
            bias -= matrices[name].times(scaler.mean)  # after rounding, whose error it cancels
        return LinearMap(matrices, bias)


def minimise(objective: Objective, shapes: Sequence[tuple[int, ...]], steps: int) -> list[Array]:
    """L-BFGS from zero, on the objective plus the weights' decay."""
    ends = list(accumulate(int(np.prod(shape)) for shape in shapes))

    def unpacked(point: Array) -> list[Array]:
        parts = np.split(point, ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def evaluate(point: Array) -> tuple[float, Array]:
        loss, gradients = objective(*unpacked(point))
        gradient = np.concatenate([each.ravel() for each in gradients], dtype=np.float32)
        return loss + DECAY * float(point @ point), gradient + 2 * DECAY * point

    point: Array = np.zeros(ends[-1], np.float32)
    history: list[tuple[Array, Array]] = []
    loss, gradient = evaluate(point)
    for _ in range(steps):
        step = _direction(gradient, history)
        for _ in range(_BACKTRACKS):
            new_loss, new_gradient = evaluate(point + step)
            if new_loss <= loss + 1e-4 * float(gradient @ step):
                break
            step *= 0.4
        else:
            break
        change = new_gradient - gradient
        if step @ change > 1e-10:
            history = [*history[1 - _HISTORY :], (step, change)]
        point, gain, loss, gradient = point + step, loss - new_loss, new_loss, new_gradient
        if gain <= 1e-4 * loss:
            break
    return unpacked(point)


def _direction(gradient: Array, history: Sequence[tuple[Array, Array]]) -> Array:
    """The two-loop recursion, over earlier steps and the changes of gradient that they made."""
    direction = -gradient
    if not history:
        return direction / max(float(np.linalg.norm(direction)), 1e-9)
    curvatures, alphas = [float(step @ change) for step, change in history], []
    for (step, change), curvature in zip(history[::-1], curvatures[::-1], strict=True):
        alphas.append(float(step @ direction) / curvature)
        direction -= alphas[-1] * change
    direction *= curvatures[-1] / float(history[-1][1] @ history[-1][1])
    for (step, change), curvature, alpha in zip(history, curvatures, alphas[::-1], strict=True):
        direction += (alpha - float(change @ direction) / curvature) * step
    return direction
