"""What the policy keeps and merges, with none, one and two items."""

import json
import math
from itertools import product
from random import Random

import pytest

from gnusnode.inference.policy import store
from gnusnode.inference.policy.calibration import Calibration
from gnusnode.inference.policy.learning.fitness import HeldOutEvaluation, ReplaySample, score
from gnusnode.inference.policy.learning.generations import CandidatePolicy, GenerationTracker
from gnusnode.inference.policy.learning.learner import GenerationRecord
from gnusnode.inference.policy.learning.replay_buffer import ReplayBuffer
from gnusnode.inference.policy.learning.rollout import MAX_OUTCOMES, PolicyRollout
from gnusnode.inference.policy.replay.single import replay
from gnusnode.inference.policy.weights import Policy
from tests.support.traces import COSTS, OPEN, SITUATION, answer, batch_of, device, samples

SIZES = (0, 1, 2)
START = Policy.of("fixed")


@pytest.mark.parametrize(("count", "length"), list(product(SIZES, (*SIZES, 3))))
def test_a_buffer_can_be_scored_and_evaluated_whatever_it_holds(count, length):
    buffer = ReplayBuffer(device())
    for seed in range(count):
        trace = answer(seed, length)
        assert replay(trace, OPEN, COSTS).tokens == length
        buffer.record(trace)
        buffer.prepare_next()
    buffer.prepare_next()
    kept = buffer.training + buffer.held_back
    assert len(kept) == (count if length > 1 else 0)
    assert len(buffer.batch(Random(0))) == len(buffer.training)
    if kept:
        assert score(START, "me", kept, device()).parent == START.hash
        evaluation = HeldOutEvaluation.of(START, kept, device())
        assert math.isfinite(evaluation.fitness) and not evaluation.beats(evaluation)


@pytest.mark.parametrize("length", [1, 2])
def test_both_replays_agree_on_the_shortest_answers(length):
    for trace in (answer(seed, length) for seed in range(8)):
        cost = samples([trace])[0].cost(batch_of([OPEN]), COSTS)
        assert cost.ms[0] == pytest.approx(replay(trace, OPEN, COSTS).priced_ms)


def test_a_trace_that_cannot_be_prepared_does_not_block_the_next(monkeypatch):
    buffer = ReplayBuffer(device())
    buffer.record(answer(0))
    buffer.record(answer(1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(ReplaySample, "of", lambda *_: 1 // 0)
        buffer.prepare_next()
    assert buffer.waiting == 1


@pytest.mark.parametrize("count", SIZES)
def test_a_generation_of_few_signers_closes_and_is_stored(tmp_path, count):
    tracker = GenerationTracker(CandidatePolicy(START), "me", 1.0)
    for signer in range(count):
        tracker.take(score(START, str(signer), samples([answer(signer)]), device()), now=0)
    tracker.advance(now=2)
    assert tracker.candidate.policy.generation == min(count, 1)
    history = (GenerationRecord(1, "a", count, False, 1.0, 1.0, 1.0),) * count
    saved = PolicyRollout(START, START, START, False, [START] * count), tracker.candidate, history
    assert store.StoredPolicies.of(*saved).save(tmp_path)
    assert store.load(tmp_path, START) == saved


@pytest.mark.parametrize("count", [1, 2])
def test_live_answers_are_judged_against_a_prediction_from_few_traces(count):
    active = Policy.of("default")
    rollout, held_back = PolicyRollout(START, active, START), samples(map(answer, range(count)))
    evaluation = HeldOutEvaluation.of(active, held_back, device())
    rollout.review(evaluation, evaluation, evaluation)
    for _ in range(MAX_OUTCOMES):
        rollout.observe(active.hash, SITUATION.family, evaluation.fitness)
    assert rollout.good == active


@pytest.mark.parametrize(("families", "guesses"), list(product(SIZES, SIZES)))
def test_calibration_is_restored_as_it_was_dumped(families, guesses):
    calibration, random = Calibration(), Random(guesses)
    for family in range(families):
        estimator = calibration.open(str(family), sampled=False, learn=True)
        for _ in range(guesses):
            estimator.estimate("vtg_lookup", random.choice([0, 0.5, 0.9]), []).learn(True)
    dumped = calibration.dump()
    assert Calibration(json.loads(json.dumps(dumped))).dump() == dumped
