"""§24.6's metric: accepted length per latency, less penalties for memory and rollback.

Fitness is a logarithm, 0 for plain decoding, so that a mean over requests is a geometric one. The
penalties are constants: `Decisions.rollback_weight` steers the scheduler, and never the score.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gnusnode.policy import eggroll
from gnusnode.policy.choices import Choices, choose
from gnusnode.policy.costs import CostCurve
from gnusnode.policy.decisions import Situation
from gnusnode.policy.device import Device
from gnusnode.policy.forest import Forest
from gnusnode.policy.matrices import Policy, Reals
from gnusnode.policy.pause import Pause, carry_on
from gnusnode.policy.replay import plain_ms
from gnusnode.policy.sweep import sweep
from gnusnode.policy.trace import Trace
from gnusnode.policy.trial_shard import LEVELS, TrialShards

ROLLBACK_PENALTY = 0.005  # for one rejected row a token
MAX_STOPS = 192  # of one answer


@dataclass(frozen=True, eq=False)
class Exercise:
    """A trace, made ready to be replayed many times."""

    tenant: str
    situation: Situation
    forest: Forest
    general: Forest | None  # with the general head, if that drafts differently
    tokens: int
    plain_ms: float
    promotion_worth: Reals  # at each of LEVELS

    @classmethod
    def of(
        cls, trace: Trace, costs: CostCurve, shards: TrialShards, pause: Pause = carry_on
    ) -> "Exercise":
        stops, general = trace.stops[:MAX_STOPS], trace.general[:MAX_STOPS]
        differs = general and general != stops
        return cls(
            tenant=trace.tenant,
            situation=trace.situation,
            forest=Forest.of(stops, trace.guess_ms, pause),
            general=Forest.of(general, trace.guess_ms, pause) if differs else None,
            tokens=sum(stop.rows for stop in stops),
            plain_ms=plain_ms(stops, costs),
            promotion_worth=shards.run(trace, MAX_STOPS, pause),
        )

    def fitness(self, choices: Choices, costs: CostCurve, pause: Pause = carry_on) -> Reals:
        bill = sweep(self.forest, choices, costs, pause)
        ms, rejected = bill.ms, bill.rejected
        if self.general and choices.general_head.any():
            other = sweep(self.general, choices, costs, pause)
            ms = np.where(choices.general_head, other.ms, ms)
            rejected = np.where(choices.general_head, other.rejected, rejected)
        fitness: Reals = speed(self.plain_ms, ms, costs) - ROLLBACK_PENALTY * rejected / self.tokens
        return fitness + np.interp(choices.promotion, LEVELS, self.promotion_worth)


def speed(plain: float, priced: Reals, costs: CostCurve) -> Reals:
    """The first token's pass counts on both sides, or a short answer could be infinitely fast."""
    return np.log((plain + costs(1)) / (priced + costs(1)))


def assess(
    policy: Policy, exercises: Sequence[Exercise], device: Device, pause: Pause = carry_on
) -> Reals:
    """A policy's fitness on each exercise."""
    each = [
        one.fitness(
            choose(policy.start, policy.weights[None], one.situation, device), device.costs, pause
        )
        for one in exercises
    ]
    return np.concatenate(each)


def score(
    parent: Policy,
    signer: str,
    exercises: Sequence[Exercise],
    device: Device,
    pause: Pause = carry_on,
) -> eggroll.Ballot:
    """Replay the same exercises under both halves of each of a signer's pairs."""
    weights = eggroll.population(parent, signer)
    each = [
        one.fitness(choose(parent.start, weights, one.situation, device), device.costs, pause)
        for one in exercises
    ]
    return eggroll.vote(parent, signer, np.mean(each, axis=0))
