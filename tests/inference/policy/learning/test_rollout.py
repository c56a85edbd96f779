from dataclasses import replace

import numpy as np

from gnusnode.inference.policy.learning.fitness import HeldOutEvaluation
from gnusnode.inference.policy.learning.rollout import COOL_OFF, MIN_OUTCOMES, PolicyRollout
from gnusnode.inference.policy.weights import Policy
from tests.support.traces import SITUATION

START, FIRST, SECOND = (Policy.of("default", generation) for generation in range(3))


def situations(families):
    return tuple(replace(SITUATION, family=family) for family in families)


FAMILIES = situations("aaabbb")


def evaluation(policy, fitness):
    return HeldOutEvaluation(
        policy, FAMILIES, np.broadcast_to(np.array(fitness, float), len(FAMILIES))
    )


def offer(rollout, policy, fitness, active=0.5, start=0.5):
    rollout.review(
        evaluation(policy, fitness), evaluation(rollout.active, active), evaluation(START, start)
    )
    return rollout


def fresh():
    return PolicyRollout(START, START, START)


def live(rollout, speed, answers=MIN_OUTCOMES):
    for _ in range(answers):
        rollout.observe(rollout.active.hash, "a", speed)


def test_a_candidate_is_promoted_only_for_a_gain_worth_the_risk():
    assert offer(fresh(), FIRST, 0.51).active == FIRST
    assert offer(fresh(), FIRST, 0.501).active == START


def test_few_traces_must_agree_more_than_many():
    def passes(repeats):
        gains = np.array([0.01, 0.04, 0.07] * repeats)
        families = situations("a" * len(gains))
        return HeldOutEvaluation(FIRST, families, gains).beats(
            HeldOutEvaluation(START, families, 0 * gains)
        )

    assert not passes(1)
    assert passes(3)


def test_luck_on_one_trace_is_not_enough():
    assert offer(fresh(), FIRST, [0.9, 0.49, 0.49, 0.5, 0.5, 0.5]).active == START


def test_no_family_pays_for_the_gain_of_the_others():
    families = situations("a" * 20 + "b")
    mixed = HeldOutEvaluation(FIRST, families, np.array([0.5] * 20 + [-0.1]))
    assert not mixed.beats(HeldOutEvaluation(START, families, np.zeros(21)))


def served_by(rollout, families):
    return [rollout.policy_for(one) for one in situations(families)]


def test_a_policy_serves_only_the_families_on_which_it_beats_the_start():
    rollout = offer(fresh(), FIRST, 0.7)
    assert served_by(rollout, "abc") == [FIRST, FIRST, START]
    assert rollout.policy_for(replace(FAMILIES[0], role="primary_draft")) == START
    offer(rollout, SECOND, 0.0, active=[0.7] * 3 + [0.6, 0.5, 0.45])
    assert served_by(rollout, "abc") == [FIRST, START, START]
    rollout.pinned = True
    assert served_by(rollout, "abc") == [FIRST] * 3


def test_a_policy_that_gains_on_several_families_serves_the_new_ones_of_their_role():
    rollout, tried = fresh(), situations("abc")
    first, start = (
        HeldOutEvaluation(*one) for one in [(FIRST, tried, np.ones(3)), (START, tried, np.zeros(3))]
    )
    rollout.review(first, start, start)
    assert served_by(rollout, "z") == [FIRST]
    assert rollout.policy_for(replace(SITUATION, role="primary_draft")) == START


def test_live_answers_that_fall_short_bring_back_the_last_good_policy():
    rollout = offer(fresh(), FIRST, 0.7)
    live(rollout, 0.7)
    offer(rollout, SECOND, 0.9, active=0.7)
    live(rollout, 0.3)
    assert rollout.active == FIRST


def test_after_a_rollback_promotion_waits_for_new_traffic():
    rollout = offer(fresh(), FIRST, 0.7)
    live(rollout, 0.3)
    assert offer(rollout, SECOND, 0.9).active == START
    live(rollout, 0.5, COOL_OFF)
    assert offer(rollout, SECOND, 0.9).active == SECOND


def test_noisy_answers_that_match_the_prediction_cause_no_rollback():
    rollout = offer(fresh(), FIRST, 0.7)
    for speed in np.random.default_rng(0).normal(0.7, 0.3, 200):
        live(rollout, speed, 1)
    assert rollout.active == rollout.good == FIRST


def test_a_prediction_from_a_few_scattered_traces_is_not_held_against_a_policy():
    rollout = offer(fresh(), FIRST, 0.9)
    for speed in [0.3, 1.0] * 24:
        live(rollout, speed, 1)
    assert rollout.active == FIRST


def test_the_start_returns_when_the_workload_turns_against_what_was_learned():
    rollout = offer(fresh(), FIRST, 0.7)
    assert offer(rollout, FIRST, 0.4, active=0.4).active == START


def test_a_pinned_policy_stays():
    rollout = offer(fresh(), FIRST, 0.7)
    rollout.pinned = True
    live(rollout, 0.0)
    assert offer(rollout, SECOND, 0.9).active == FIRST
