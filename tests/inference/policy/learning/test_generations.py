import random

import pytest

from gnusnode.inference.policy.learning.eggroll import PAIRS, PairScores
from gnusnode.inference.policy.learning.generations import (
    MAX_SIGNERS,
    CandidatePolicy,
    GenerationTracker,
)
from gnusnode.inference.policy.weights import Policy

START = CandidatePolicy(Policy.of("default"))


def pair_scores(signer, vote=1, parent=START.hash):
    return PairScores(parent, signer, (vote,) * PAIRS)


def closed(scores):
    generations = GenerationTracker(START, "me", 10)
    for one in scores:
        generations.take(one, 0)
    generations.advance(10)
    return generations.candidate


def test_a_generation_closes_a_fixed_time_after_its_first_scores():
    generations = GenerationTracker(START, "me", 10)
    generations.advance(100)
    generations.take(pair_scores("a"), 100)
    generations.take(pair_scores("b"), 105)
    generations.advance(109)
    assert generations.candidate is START
    generations.advance(110)
    assert (generations.candidate.policy.generation, len(generations.candidate.scores)) == (1, 2)


def test_order_repeats_and_changed_scores_give_every_node_the_same_candidate():
    scores = [pair_scores(f"node {n}", vote) for n in range(50) for vote in (1, 1, -1)]
    candidates = [closed(random.Random(seed).sample(scores, len(scores))) for seed in range(3)]
    assert len({one.hash for one in candidates}) == 1
    assert len(candidates[0].scores) == MAX_SIGNERS


def test_scores_of_another_generation_count_for_nothing():
    assert (
        closed([pair_scores("a"), pair_scores("b", parent="0" * 32)]).hash
        == closed([pair_scores("a")]).hash
    )


def test_scores_from_a_node_that_closed_first_are_kept_for_the_next_generation():
    early = pair_scores("b", parent=closed([pair_scores("a")]).hash)
    generations = GenerationTracker(START, "me", 10)
    generations.take(pair_scores("a"), 0)
    generations.take(early, 9)
    generations.advance(10)
    assert generations.scores == {"b": early}


def test_only_new_traffic_opens_a_generation_but_any_node_joins_one_in_time():
    generations = GenerationTracker(START, "me", 10)
    assert not generations.may_vote(50, fresh_since=None)
    assert generations.may_vote(50, fresh_since=40)
    generations.take(pair_scores("a"), 50)
    assert generations.may_vote(51, fresh_since=None)
    assert not generations.may_vote(59, fresh_since=40)


def test_only_a_sample_of_a_large_swarm_votes():
    def votes(signer):
        generations = GenerationTracker(START, signer, 10)
        generations.swarm_size = 1000
        generations.take(pair_scores("opener"), 0)
        return generations.may_vote(1, fresh_since=0)

    assert MAX_SIGNERS / 2 < sum(votes(f"node {n}") for n in range(1000)) < 2 * MAX_SIGNERS


@pytest.mark.parametrize(
    "scores", [(pair_scores("a"), pair_scores("a")), (pair_scores("a", parent="0" * 32),)]
)
def test_a_candidate_cannot_count_a_signer_twice_or_scores_for_another_parent(scores):
    with pytest.raises(ValueError, match="one set of scores"):
        CandidatePolicy(START.parent, scores)
