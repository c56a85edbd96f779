import numpy as np
import pytest

from gnusnode.inference.policy.learning import eggroll
from gnusnode.inference.policy.learning.eggroll import PAIRS, RANK, PairScores
from gnusnode.inference.policy.weights import MAX_WEIGHT, SHAPE, UNIT, Policy

START = Policy.of("default")


def test_a_perturbation_has_low_rank_and_depends_on_parent_signer_and_index():
    mine = eggroll.directions(START.hash, "me")
    assert np.linalg.matrix_rank(mine).max() == RANK
    assert len({one.tobytes() for one in mine}) == PAIRS
    assert np.array_equal(mine, eggroll.directions(START.hash, "me"))
    assert not np.array_equal(mine, eggroll.directions(START.hash, "you"))
    assert not np.array_equal(mine, eggroll.directions(Policy.of("fixed").hash, "me"))


def test_pairs_are_antithetic():
    parent = Policy.of("default", 1, np.full(SHAPE, 7))
    weights = eggroll.population(parent, "me")
    assert np.all(weights[:PAIRS] + weights[PAIRS:] == 2 * parent.weights)


def test_a_vote_is_the_same_for_a_small_difference_as_for_a_huge_one():
    fitness = np.random.default_rng(0).normal(size=2 * PAIRS)
    assert eggroll.vote(START, "me", fitness) == eggroll.vote(START, "me", 1e9 * fitness)


@pytest.mark.parametrize("vote", [2, 0.5, float("nan"), "1"])
def test_scores_hold_only_signs(vote):
    with pytest.raises(ValueError, match="votes"):
        PairScores(START.hash, "me", (vote,) * PAIRS)


def test_the_order_of_signers_does_not_matter():
    scores = [PairScores(START.hash, signer, (1, -1) * (PAIRS // 2)) for signer in "abc"]
    assert eggroll.update(START, scores) == eggroll.update(START, scores[::-1]) != START


def climb(signers, generations):
    """How far one weight gets when fitness is that weight."""
    policy = START
    for _ in range(generations):
        fitnesses = {one: eggroll.population(policy, one)[:, 0, 0] / UNIT for one in signers}
        scores = [eggroll.vote(policy, one, fitness) for one, fitness in fitnesses.items()]
        policy = eggroll.update(policy, scores)
    return policy.weights


def test_updates_follow_the_fitness_and_more_signers_go_faster():
    alone, together = climb("a", 3), climb("abcdefghijklmnop", 3)
    assert alone.argmax() == 0
    assert together[0, 0] > 3 * alone[0, 0]


def test_weights_stay_within_their_bounds():
    assert climb("abcdefghijklmnop", 20).max() == MAX_WEIGHT


def test_a_weight_that_nobody_votes_on_returns_to_the_start():
    parent = Policy.of("default", 1, np.full(SHAPE, -UNIT))
    child = eggroll.update(parent, [PairScores(parent.hash, "me", (0,) * PAIRS)])
    assert np.all((parent.weights < child.weights) & (child.weights < 0))
