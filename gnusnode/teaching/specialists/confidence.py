"""From an answer's log-probability to the chance that the whole answer is right. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_EXAMPLES = 10  # fewer held-back examples calibrate nothing
_NEAREST_TO_ONE = -1e-4  # log-probabilities above this differ only by rounding
UNCORRECTED = np.array([1.0, 0.0])  # the slope and offset that leave a probability as it is
_STEPS = 200


@dataclass(frozen=True)
class ConfidenceCurve:
    """Platt scaling: confidence = sigmoid(slope * logit(p) + offset), for an answer's p."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, logprobs: Sequence[float], rights: Sequence[bool]) -> "ConfidenceCurve | None":
        """A logistic regression on held-back answers. None if there are too few of them."""
        if len(logprobs) < MIN_EXAMPLES:
            return None
        # Platt's targets stay short of 0 and 1, so a small sample never gives certainty.
        right, wrong = sum(rights), len(rights) - sum(rights)
        targets = np.where(rights, (right + 1) / (right + 2), 1 / (wrong + 2))
        slope, offset = fit_platt(_logit(logprobs), targets, penalty=(1.0, 0.1))
        if slope < 0:  # A likelier answer must never count as less sure.
            return cls(0.0, float(_logit(np.log(targets.mean()))))
        return cls(float(slope), float(offset))

    def confidence(self, logprob: float) -> float:
        return round(float(_sigmoid(self.slope * _logit(logprob) + self.offset)), 4)


def fit_platt(
    log_odds: ArrayLike, targets: ArrayLike, penalty: tuple[float, float]
) -> NDArray[np.float64]:
    """The best slope and offset, with an L2 penalty that draws each towards no correction."""
    features = np.column_stack([log_odds, np.ones_like(log_odds)])
    # Newton's method, with the Hessian's upper bound in its place: that cannot overshoot.
    curvature = features.T @ features / 4 + np.diag(penalty)
    line = UNCORRECTED
    for _ in range(_STEPS):
        errors = _sigmoid(features @ line) - np.asarray(targets)
        gradient = features.T @ errors + np.diag(penalty) @ (line - UNCORRECTED)
        line = line - np.linalg.solve(curvature, gradient)
    return line


def _logit(logprobs: ArrayLike) -> NDArray[np.float64]:
    clipped = np.clip(np.asarray(logprobs, np.float64), -30, _NEAREST_TO_ONE)
    return np.asarray(clipped - np.log(-np.expm1(clipped)))


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((1 + np.tanh(x / 2)) / 2)
