"""Made-up traces, for tests that need many and no model."""

import math
import random

import numpy as np

from gnusnode.base.constants import DRAFTERS
from gnusnode.inference.policy.costs import CostCurve, DeviceTraits
from gnusnode.inference.policy.decide import DecisionBatch
from gnusnode.inference.policy.decisions import Decisions, RequestFeatures
from gnusnode.inference.policy.learning.fitness import ReplaySample
from gnusnode.inference.policy.replay.shard_simulator import ShardSimulator
from gnusnode.inference.policy.replay.single import LOOKUPS
from gnusnode.inference.policy.replay.trace import Trace, TracedGuess, TracedPosition
from gnusnode.inference.policy.service import PolicyService
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.inference.policy.weights import FEATURES, GUESSERS, OUTPUTS, SHAPE, UNIT, Policy

# The 360M model on two cores, with our kernels and with llama.cpp's; and a curve like a GPU's.
CURVES = {
    "kernels": CostCurve((1, 2, 4, 8, 16), (10.8, 12.5, 17.0, 29.0, 53.0)),
    "stock": CostCurve((1, 2, 4, 8, 16), (17.8, 28.0, 37.0, 67.0, 114.0)),
    "flat": CostCurve((1, 2, 4, 8, 16), (5.0, 5.05, 5.15, 5.35, 5.75)),
}
COSTS = CURVES["kernels"]
SITUATION = RequestFeatures("code", "f00d", "compiler")
OPEN = Decisions(frozenset(DRAFTERS), {}, 32, 0.0, 2, 1.0, "role", 1.0, 32)


def device(costs=COSTS, model_mb=200, vtg_mb=64, **settings):
    return DeviceTraits(costs, model_mb, vtg_mb, PolicySettings(**settings))


def policy_service(folder, signer="me", **settings):
    """One that learns fast, from the fixed profile, so that there is much to gain."""
    fast = {"start": "fixed", "generation_s": 0.1, "cpu_share": 1.0} | settings
    return PolicyService(
        folder, PolicySettings(**fast), COSTS, model_mb=200, vtg_mb=64, signer=signer
    )


def batch_of(each):
    return DecisionBatch(
        enabled=np.array([[name in one.drafters for name in GUESSERS] for one in each]),
        trust=np.array([[one.trust.get(name, 0.0) for name in GUESSERS] for one in each]),
        depth=np.array([one.depth for one in each]),
        threshold=np.array([one.threshold for one in each]),
        branches=np.array([one.branches for one in each]),
        promotion=np.array([one.promotion for one in each]),
        general_head=np.array([one.head == "general" for one in each]),
        rollback_weight=np.array([one.rollback_weight for one in each]),
        width=np.array([one.width for one in each]),
    )


def policy_with(outputs, feature="always", start="default"):
    """A policy that moves some outputs wherever one feature holds."""
    weights = np.zeros(SHAPE)
    for output, value in outputs.items():
        weights[FEATURES.index(feature), OUTPUTS.index(output)] = value * UNIT
    return Policy.of(start, 1, weights)


def trace_of(*positions, guess_ms=None, **fields):
    usual = {"tenant": "default", "situation": SITUATION, "states": (), "follows": ()}
    return Trace(positions=positions, guess_ms=guess_ms or {}, **usual | fields)


def chain(*rights, odds=3.0, drafter="vtg_lookup"):
    asked = () if drafter in LOOKUPS else (drafter,)
    guesses = (
        TracedGuess(i - 1, drafter, odds, 1, right, None, asked) for i, right in enumerate(rights)
    )
    return TracedPosition(1, tuple(guesses), asked)


def answer(seed, length=24, drafter="vtg_lookup", overconfidence=0.0, **fields):
    """A drafter guesses every token. Its odds are too high by `overconfidence`."""
    chance = random.Random(seed)
    odds = [chance.gauss(1.0, 1.5) for _ in range(length)]
    right = [chance.random() < 1 / (1 + math.exp(overconfidence - one)) for one in odds]
    positions, asked = [], () if drafter in LOOKUPS else (drafter,)
    for at in range(length):
        ahead = range(at, min(at + 6, length - 1))
        guesses = (
            TracedGuess(i - at - 1, drafter, odds[i], 1, all(right[at : i + 1]), None, asked)
            for i in ahead
        )
        positions.append(TracedPosition(1, tuple(guesses), asked))
    return trace_of(*positions, guess_ms={drafter: 0.02}, **fields)


def samples(traces, on=None):
    on = on or device()
    shards = ShardSimulator(on)
    return [ReplaySample.of(trace, on.costs, shards) for trace in traces]
