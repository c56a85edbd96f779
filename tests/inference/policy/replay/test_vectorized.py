import random
from dataclasses import replace

import pytest

from gnusnode.inference.policy.costs import AnswerShape, CostCurve
from gnusnode.inference.policy.decisions import Decisions
from gnusnode.inference.policy.idle import no_pause
from gnusnode.inference.policy.replay.single import LOOKUPS, replay
from gnusnode.inference.policy.replay.trace import TracedGuess, TracedPosition
from gnusnode.inference.policy.replay.vectorized import PackedTrace, replay_batch
from gnusnode.inference.policy.weights import GUESSERS
from tests.support.traces import CURVES, OPEN, batch_of, chain, samples, trace_of

BUMPY = CostCurve((1, 2, 3, 4, 8, 16), (10.0, 15.0, 15.2, 15.4, 30.0, 50.0), 1.0, 0.3, 0.002)


def any_networks(chance):
    return tuple(name for name in GUESSERS if name not in LOOKUPS and chance.random() < 0.7)


def any_draft(chance):
    guesses, children = [], {-1: []}
    for index in range(chance.choice([0, 1, 3, 8, 20])):
        parent = index - 1
        if chance.random() < 0.3:
            parent = chance.choice([node for node, below in children.items() if len(below) < 2])
        possible = parent < 0 or guesses[parent].right
        right = possible and not any(children[parent]) and chance.random() < 0.8
        drafter, other = chance.sample(GUESSERS, 2)
        runner_up = chance.choice([None, (other, chance.gauss(1, 2))])
        rows = chance.choice([1, 1, 1, 2, 5])
        guesses.append(
            TracedGuess(
                parent, drafter, chance.gauss(2, 2), rows, right, runner_up, any_networks(chance)
            )
        )
        children[parent].append(right)
        children[index] = []
    return tuple(guesses)


def any_decisions(chance):
    return Decisions(
        drafters=frozenset(chance.sample(GUESSERS, chance.randint(2, 5))),
        trust={name: chance.gauss(0, 1) for name in GUESSERS},
        depth=chance.choice([0, 1, 2, 4, 32, 32]),
        threshold=chance.choice([0, 0, 0.3, 0.9]),
        branches=chance.choice([1, 2]),
        promotion=1.0,
        head=chance.choice(["role", "role", "general"]),
        rollback_weight=chance.choice([0.25, 1, 3]),
        width=chance.choice([1, 4, 32, 32]),
    )


@pytest.mark.parametrize("seed", range(12))
def test_a_batch_prices_each_policy_as_plain_replay_does(seed):
    chance = random.Random(seed)
    costs = [*CURVES.values(), BUMPY][seed % 4]
    rows = [chance.choice([1, 1, 4]) for _ in range(chance.randint(1, 40))]
    positions, general, denoised, lookups = (
        tuple(TracedPosition(one, any_draft(chance), any_networks(chance)) for one in rows)
        for _ in range(4)
    )
    guess_ms = {name: chance.random() for name in chance.sample(GUESSERS, 4)}
    trace = trace_of(
        *positions, guess_ms=guess_ms, general=general, denoised=denoised, lookups=lookups
    )
    shape = AnswerShape(chance.randint(9, 999), chance.random() < 0.5, chance.choice([0, 0.6, 1]))
    trace = replace(trace, shape=shape)
    policies = [any_decisions(chance) for _ in range(24)]
    cost = samples([trace])[0].cost(batch_of(policies), costs)
    assert cost.ms == pytest.approx([replay(trace, one, costs).priced_ms for one in policies])


def test_only_the_rows_of_passes_that_happen_count_as_rejected():
    skipped = chain(False, False, False)
    packed = PackedTrace.of((chain(True, False), skipped, chain(False)), {}, no_pause)
    assert replay_batch(packed, batch_of([OPEN]), CURVES["flat"], no_pause).rejected == [2]
