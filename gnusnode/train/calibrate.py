"""A network is too sure of itself on text that it has not seen. Two numbers correct that."""

from collections.abc import Sequence

import numpy as np

from gnusnode.drafters.heads.head import log_odds
from gnusnode.drafters.heads.scoring import GuessResult

UNCORRECTED = np.array([1.0, 0.0])
_DOUBT = 2.0  # a pull towards no correction, which matters only when there are few attempts


def calibrate(attempts: Sequence[GuessResult]) -> np.ndarray:
    """The slope and offset, in log-odds, that best turn a share of the vote into a chance."""
    inputs = np.array([[log_odds(attempt.share), 1] for attempt in attempts])
    right = np.array([attempt.first for attempt in attempts])
    # This bounds the curvature everywhere, so unlike Newton's the steps cannot overshoot.
    curvature = inputs.T @ inputs / 4 + _DOUBT * np.eye(2)
    line = UNCORRECTED
    for _ in range(200):
        chances = 0.5 + 0.5 * np.tanh(inputs @ line / 2)
        slope = inputs.T @ (chances - right) + _DOUBT * (line - UNCORRECTED)
        line = line - np.linalg.solve(curvature, slope)
    return line
