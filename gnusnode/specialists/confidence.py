"""From an answer's log-probability to the chance that the whole answer is right. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_EXAMPLES = 10  # fewer held-back examples calibrate nothing
_NEAREST_TO_ONE = -1e-4  # log-probabilities above this differ only by rounding
_PRIOR = np.array([1.0, 0.0])  # the model's own probability, unchanged
_PRIOR_WEIGHT = np.diag([1.0, 0.1])
_STEPS = 200


@dataclass(frozen=True)
class Calibration:
    """Platt scaling: confidence = sigmoid(slope * logit(p) + offset), for an answer's p."""

    slope: float
    offset: float

    @classmethod
    def fit(cls, logprobs: Sequence[float], rights: Sequence[bool]) -> "Calibration | None":
        """A logistic regression on held-back answers. None if there are too few of them."""
        if len(logprobs) < MIN_EXAMPLES:
            return None
        features = np.column_stack([_logit(logprobs), np.ones(len(logprobs))])
        # Platt's targets stay short of 0 and 1, so a small sample never gives certainty.
        right, wrong = sum(rights), len(rights) - sum(rights)
        targets = np.where(rights, (right + 1) / (right + 2), 1 / (wrong + 2))
        # Newton's method, with the Hessian's upper bound in its place: that cannot overshoot.
        curvature = features.T @ features / 4 + _PRIOR_WEIGHT
        weights = _PRIOR
        for _ in range(_STEPS):
            errors = _sigmoid(features @ weights) - targets
            gradient = features.T @ errors + _PRIOR_WEIGHT @ (weights - _PRIOR)
            weights = weights - np.linalg.solve(curvature, gradient)
        if weights[0] < 0:  # A likelier answer must never count as less sure.
            return cls(0.0, float(_logit(np.log(targets.mean()))))
        return cls(float(weights[0]), float(weights[1]))

    def confidence(self, logprob: float) -> float:
        return round(float(_sigmoid(self.slope * _logit(logprob) + self.offset)), 4)


def _logit(logprobs: ArrayLike) -> NDArray[np.float64]:
    clipped = np.clip(np.asarray(logprobs, np.float64), -30, _NEAREST_TO_ONE)
    return np.asarray(clipped - np.log(-np.expm1(clipped)))


def _sigmoid(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((1 + np.tanh(x / 2)) / 2)
