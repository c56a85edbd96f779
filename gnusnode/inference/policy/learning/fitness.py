"""§24.6's metric: accepted length per latency, less penalties for memory and rollback.

Fitness is a logarithm, 0 for plain decoding, so that a mean over requests is a geometric one. The
penalties are constants: `Decisions.rollback_weight` steers the scheduler, and never the score.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gnusnode.inference.policy.costs import CostCurve, DeviceTraits
from gnusnode.inference.policy.decide import DecisionBatch, choose
from gnusnode.inference.policy.decisions import RequestFeatures
from gnusnode.inference.policy.idle import Pause, no_pause
from gnusnode.inference.policy.learning import eggroll
from gnusnode.inference.policy.replay.shard_simulator import LEVELS, ShardSimulator
from gnusnode.inference.policy.replay.single import DENOISER, plain_ms
from gnusnode.inference.policy.replay.trace import Trace, TracedPosition
from gnusnode.inference.policy.replay.vectorized import (
    PackedTrace,
    ReplayCost,
    asks_heads,
    replay_batch,
)
from gnusnode.inference.policy.weights import GUESSERS, Policy, Reals

ROLLBACK_PENALTY = 0.005  # for one rejected row a token
# For leaving the graph unasked. It knows more with each answer, so old traces undervalue it.
GRAPH_PENALTY = 0.05

MIN_HELD_BACK = 3
# Every generation brings a new candidate, so one that merely got lucky must not pass.
STANDARD_ERRORS = 2.0
# Nor one whose gain is steady but tiny: traffic that no trace shows could undo that.
MIN_GAIN = 0.002
# No family may lose more than FAMILY_TOLERANCE / √n, for its n traces.
FAMILY_TOLERANCE = 0.05


@dataclass(frozen=True, eq=False)
class ReplaySample:
    """A trace, made ready to be replayed many times."""

    tenant: str
    situation: RequestFeatures
    packed: PackedTrace
    general: PackedTrace | None  # these three as in `Trace`
    denoised: PackedTrace | None
    lookups: PackedTrace | None
    tokens: int
    plain_ms: float
    promotion_gain: Reals  # at each of LEVELS

    @classmethod
    def of(
        cls, trace: Trace, costs: CostCurve, shards: ShardSimulator, pause: Pause = no_pause
    ) -> "ReplaySample":
        def other(positions: tuple[TracedPosition, ...]) -> PackedTrace | None:
            return (
                PackedTrace.of(positions, trace.guess_ms, pause, trace.shape) if positions else None
            )

        return cls(
            tenant=trace.tenant,
            situation=trace.situation,
            packed=PackedTrace.of(trace.positions, trace.guess_ms, pause, trace.shape),
            general=other(trace.general),
            denoised=other(trace.denoised),
            lookups=other(trace.lookups),
            tokens=trace.tokens,
            plain_ms=plain_ms(trace, costs),
            promotion_gain=shards.run(trace, pause),
        )

    def cost(self, choices: DecisionBatch, costs: CostCurve, pause: Pause = no_pause) -> ReplayCost:
        """Each policy is replayed on the drafts that its heads, if any, would have made."""
        cost = replay_batch(self.packed, choices, costs, pause)
        others = (  # the later wins
            (self.general, choices.general_head),
            (self.denoised, choices.enabled[:, GUESSERS.index(DENOISER)]),
            (self.lookups, ~asks_heads(self.packed, choices)),
        )
        for packed, chosen in others:
            if packed and chosen.any():
                other = replay_batch(packed, choices, costs, pause)
                cost = ReplayCost(
                    np.where(chosen, other.ms, cost.ms),
                    np.where(chosen, other.rejected, cost.rejected),
                )
        return cost

    def fitness(self, choices: DecisionBatch, costs: CostCurve, pause: Pause = no_pause) -> Reals:
        cost = self.cost(choices, costs, pause)
        rollback = ROLLBACK_PENALTY * cost.rejected / self.tokens
        no_graph = GRAPH_PENALTY * ~choices.enabled[:, GUESSERS.index("vtg_lookup")]
        fitness: Reals = speed(self.plain_ms, cost.ms, costs) - rollback - no_graph
        return fitness + np.interp(choices.promotion, LEVELS, self.promotion_gain)


def speed(plain: float, priced: Reals, costs: CostCurve) -> Reals:
    """The first token's pass counts on both sides, or a short answer could be infinitely fast."""
    return np.log((plain + costs(1)) / (priced + costs(1)))


def assess(
    policy: Policy, samples: Sequence[ReplaySample], device: DeviceTraits, pause: Pause = no_pause
) -> Reals:
    """A policy's fitness on each sample."""
    each = [
        one.fitness(
            choose(policy.start, policy.weights[None], one.situation, device), device.costs, pause
        )
        for one in samples
    ]
    return np.concatenate(each)


def score(
    parent: Policy,
    signer: str,
    samples: Sequence[ReplaySample],
    device: DeviceTraits,
    pause: Pause = no_pause,
) -> eggroll.PairScores:
    """Replay the same samples under both halves of each of a signer's pairs."""
    weights = eggroll.population(parent, signer)
    each = [
        one.fitness(choose(parent.start, weights, one.situation, device), device.costs, pause)
        for one in samples
    ]
    return eggroll.vote(parent, signer, np.mean(each, axis=0))


@dataclass(frozen=True, eq=False)
class HeldOutEvaluation:
    """A policy's fitness on each held-back trace."""

    policy: Policy
    situations: tuple[RequestFeatures, ...]  # of each sample
    each: Reals

    @classmethod
    def of(
        cls,
        policy: Policy,
        held_back: Sequence[ReplaySample],
        device: DeviceTraits,
        pause: Pause = no_pause,
    ) -> "HeldOutEvaluation":
        situations = tuple(one.situation for one in held_back)
        return cls(policy, situations, assess(policy, held_back, device, pause))

    @property
    def fitness(self) -> float:
        return float(self.each.mean())

    @cached_property
    def by_family(self) -> Mapping[str, Reals]:
        families = np.array([one.family for one in self.situations])
        return {name: self.each[families == name] for name in set(families.tolist())}

    def on(self, samples: list[int]) -> "HeldOutEvaluation":
        situations = tuple(self.situations[index] for index in samples)
        return HeldOutEvaluation(self.policy, situations, self.each[samples])

    def beats(self, other: "HeldOutEvaluation") -> bool:
        """Both must have been evaluated on the same samples."""
        if len(self.each) < MIN_HELD_BACK:
            return False
        gains = self.each - other.each
        return gains.mean() >= MIN_GAIN + margin(gains, len(gains)) and all(
            (ours - other.by_family[family]).mean() >= -FAMILY_TOLERANCE / math.sqrt(len(ours))
            for family, ours in self.by_family.items()
        )


def margin(samples: Reals, *counts: int) -> float:
    """The confidence margin of a mean, or a difference of means: t * √(variance * Σ 1 / count)."""
    errors = STANDARD_ERRORS + 4 / (len(samples) - 1)  # close to Student's t, for few samples
    return errors * math.sqrt(samples.var(ddof=1) * sum(1 / count for count in counts))
