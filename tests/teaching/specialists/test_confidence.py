import numpy as np
import pytest

from gnusnode.teaching.specialists.confidence import MIN_EXAMPLES, ConfidenceCurve


def overconfident(count, seed):
    """Answers whose log-odds of being right are half of what the model claims, less 1."""
    random = np.random.default_rng(seed)
    claimed = random.normal(4, 4, count)
    rights = random.random(count) < 1 / (1 + np.exp(1 - claimed / 2))
    return (-np.logaddexp(0, -claimed)).tolist(), rights.tolist()


def test_a_fit_finds_the_true_curve():
    fitted = ConfidenceCurve.fit(*overconfident(5000, seed=0))
    assert (fitted.slope, fitted.offset) == pytest.approx((0.5, -1), abs=0.1)


def test_answers_that_small_samples_call_nine_tenths_sure_are_right_that_often():
    logprobs, rights = overconfident(1000, seed=0)
    sure = []
    for seed in range(1, 21):
        fitted = ConfidenceCurve.fit(*overconfident(60, seed))
        pairs = zip(logprobs, rights, strict=True)
        sure += [right for logprob, right in pairs if fitted.confidence(logprob) >= 0.9]
    assert len(sure) > 2000 and np.mean(sure) >= 0.9


@pytest.mark.parametrize("right", [True, False])
def test_a_sample_with_one_outcome_gives_no_certainty(right):
    fitted = ConfidenceCurve.fit([-0.01] * 20, [right] * 20)
    assert fitted.confidence(-0.01) == pytest.approx(21 / 22 if right else 1 / 22, abs=0.06)


def test_a_likelier_answer_is_never_less_sure():
    fitted = ConfidenceCurve.fit([-0.001] * 30 + [-5.0] * 30, [False] * 30 + [True] * 30)
    assert fitted.confidence(0.0) == fitted.confidence(-1000.0) == 0.5


def test_too_few_answers_calibrate_nothing():
    assert ConfidenceCurve.fit(*overconfident(MIN_EXAMPLES - 1, seed=0)) is None
