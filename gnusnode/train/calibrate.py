"""Platt scaling, since a head is overconfident on text that it has not seen."""

from collections.abc import Sequence

import numpy as np

from gnusnode.drafters.heads.head import LEAST_PROBABILITY
from gnusnode.drafters.heads.scoring import GuessResult
from gnusnode.policy.calibration import log_odds

UNCORRECTED = np.array([1.0, 0.0])
_PENALTY = 2.0  # an L2 penalty towards no correction, which matters only with few guesses


def calibrate(results: Sequence[GuessResult]) -> np.ndarray:
    """The slope and offset, in log-odds, that best turn a head's probability into a chance."""
    inputs = np.array([[log_odds(result.probability, LEAST_PROBABILITY), 1] for result in results])
    right = np.array([result.first for result in results])
    # This bounds the curvature everywhere, so unlike Newton's the steps cannot overshoot.
    curvature = inputs.T @ inputs / 4 + _PENALTY * np.eye(2)
    line = UNCORRECTED
    for _ in range(200):
        chances = 0.5 + 0.5 * np.tanh(inputs @ line / 2)
        slope = inputs.T @ (chances - right) + _PENALTY * (line - UNCORRECTED)
        line = line - np.linalg.solve(curvature, slope)
    return line
