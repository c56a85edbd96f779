import random
from dataclasses import replace

import pytest

from gnusnode.inference.policy.decide import decide
from gnusnode.inference.policy.learning import eggroll
from gnusnode.inference.policy.learning.fitness import assess, score
from gnusnode.inference.policy.replay.trace import TracedPosition
from gnusnode.inference.policy.weights import Policy
from tests.support.traces import (
    COSTS,
    OPEN,
    SITUATION,
    answer,
    batch_of,
    chain,
    device,
    samples,
    trace_of,
)


def fitness(sample, **changes):
    return sample.fitness(batch_of([replace(OPEN, **changes)]), COSTS)[0]


def learn(training, start="default", generations=10, signers="abcd"):
    policy = Policy.of(start)
    for _ in range(generations):
        policy = eggroll.update(policy, [score(policy, one, training, device()) for one in signers])
    return policy


def test_plain_decoding_has_fitness_zero():
    [sample] = samples([answer(0)])
    assert fitness(sample, depth=0) == pytest.approx(0, abs=1e-12)


def test_a_policy_cannot_lower_its_own_rollback_penalty():
    [sample] = samples([trace_of(chain(False, odds=9), chain(False, odds=9))])
    assert fitness(sample, rollback_weight=0.25) == fitness(sample, rollback_weight=1) < 0


def test_the_graph_stays_on_though_it_knew_nothing_yet_when_the_traces_were_made():
    [sample] = samples([trace_of(*[TracedPosition(1, ())] * 9, guess_ms={"vtg_lookup": 0.2})])
    assert fitness(sample) > fitness(sample, drafters=OPEN.drafters - {"vtg_lookup"})


def test_each_head_is_scored_on_its_own_drafts():
    bare = TracedPosition(1, ())
    [sample] = samples([trace_of(chain(False), bare, general=(chain(True), bare))])
    assert fitness(sample, head="general") > 0 > fitness(sample, head="role")


def text(tokens):
    states = tuple((hash((*tokens[max(i - 4, 0) : i], i == 0)),) for i in range(len(tokens)))
    return trace_of(*[TracedPosition(1, ())] * len(tokens), states=states, follows=tuple(tokens))


def test_promotion_pays_where_text_recurs_and_costs_where_it_does_not():
    words = random.Random(0).sample(range(10_000), 50)
    first, again = samples([text(words), text(words)])
    assert fitness(first, promotion=0) > fitness(first, promotion=1)
    assert fitness(again, promotion=0) < fitness(again, promotion=1)


def test_learning_from_the_fixed_profile_gains_on_answers_that_it_never_saw():
    unseen = samples(answer(seed) for seed in range(100, 120))
    learned = learn(samples(answer(seed) for seed in range(4)), "fixed")
    gain = assess(learned, unseen, device()) - assess(Policy.of("fixed"), unseen, device())
    assert gain.mean() > 0.15


@pytest.mark.parametrize(("guess_ms", "kept"), [(0.2, True), (9.0, False)])
def test_a_head_that_costs_more_than_it_saves_is_turned_off(guess_ms, kept):
    traces = (answer(seed, drafter="tiny_causal_tree") for seed in range(3))
    training = samples(replace(one, guess_ms={"tiny_causal_tree": guess_ms}) for one in traces)
    drafters = decide(learn(training, generations=16), SITUATION, device()).drafters
    assert bool(drafters & {"frozen_micro_mtp", "tiny_causal_tree"}) == kept
