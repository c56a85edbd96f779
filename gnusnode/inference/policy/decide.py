"""From a policy's outputs to §24.14's nine decisions, for many policies at once.

An output of 0 leaves its decision at the start value. A yes/no decision flips beyond ±1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.policy.calibration import log_odds
from gnusnode.inference.policy.costs import DeviceTraits
from gnusnode.inference.policy.decisions import MAX_BLOCK, ROLE_ROWS, Decisions, RequestFeatures
from gnusnode.inference.policy.settings import Start
from gnusnode.inference.policy.weights import (
    GUESSERS,
    OUTPUTS,
    UNIT,
    Integers,
    Policy,
    Reals,
    features,
)

Flags = NDArray[np.bool_]

FIXED_DEPTH, FIXED_THRESHOLD = 4, 0.90  # §24.6
DEFAULT_THRESHOLD = 0.02  # so low that the scheduler alone decides
# These start beyond their limits, so that noise in an output does not lower them.
START_PROMOTION, START_WIDTH = 1.25, 1.5 * MAX_BLOCK


@dataclass(frozen=True, eq=False)
class DecisionBatch:
    """`Decisions` as arrays, with a row for each policy."""

    enabled: Flags  # and a column for each of GUESSERS
    trust: Reals  # likewise
    depth: Integers
    threshold: Reals
    branches: Integers
    promotion: Reals
    general_head: Flags
    rollback_weight: Reals
    width: Integers

    def decisions(self, line: int) -> Decisions:
        enabled = [name for name, on in zip(GUESSERS, self.enabled[line], strict=True) if on]
        return Decisions(
            drafters=frozenset(["schema_rule", *enabled]),
            trust=dict(zip(GUESSERS, self.trust[line].tolist(), strict=True)),
            depth=int(self.depth[line]),
            threshold=float(self.threshold[line]),
            branches=int(self.branches[line]),
            promotion=float(self.promotion[line]),
            head="general" if self.general_head[line] else "role",
            rollback_weight=float(self.rollback_weight[line]),
            width=int(self.width[line]),
        )


def choose(
    start: Start, weights: Integers, situation: RequestFeatures, device: DeviceTraits
) -> DecisionBatch:
    """What each of a stack of weights decides, within the operator's limits."""
    outputs = features(situation, device) @ weights / UNIT
    use, trust = outputs[:, : len(GUESSERS)], outputs[:, len(GUESSERS) : 2 * len(GUESSERS)]
    output = dict(zip(OUTPUTS, outputs.T, strict=True))
    row, limits = ROLE_ROWS[situation.role], device.settings
    fixed = start == "fixed"
    depth = FIXED_DEPTH if fixed else row.depth
    odds = log_odds(FIXED_THRESHOLD if fixed else DEFAULT_THRESHOLD) + 2 * output["threshold"]
    usual = np.array([name in row.drafters for name in GUESSERS])
    wanted = np.where(usual, use > -1, use > 1)
    # Either of these two stands in for the other, so dropping just one would never gain anything.
    wanted[:, GUESSERS.index("tiny_causal_tree")] &= output["use frozen_micro_mtp"] > -1
    return DecisionBatch(
        enabled=wanted & [name in limits.drafters for name in GUESSERS],
        trust=np.clip(trust / 4, -3, 3),
        depth=_count(depth * 2 ** output["depth"], limits.max_depth),
        threshold=np.maximum(1 / (1 + np.exp(-odds)), limits.min_threshold),
        branches=np.where(output["branches"] > -1, limits.max_branches, 1),
        promotion=np.clip(START_PROMOTION + output["promotion"] / 2, 0, 1),
        general_head=output["head"] > 1,
        rollback_weight=np.clip(2 ** (output["rollback_weight"] / 4), 0.25, 4),
        width=_count(START_WIDTH * 2 ** output["width"], limits.max_width),
    )


def decide(policy: Policy, situation: RequestFeatures, device: DeviceTraits) -> Decisions:
    return choose(policy.start, policy.weights[None], situation, device).decisions(0)


def _count(wanted: Reals, limit: int) -> Integers:
    counts: Integers = np.minimum(np.maximum(np.rint(wanted), 1), limit).astype(np.int64)
    return counts
