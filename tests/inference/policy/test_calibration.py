import json
import random

import pytest

from gnusnode.inference.policy.calibration import Calibration, sigmoid


def chance(calibration, family="f", evidence="a", *, sampled=False):
    estimator = calibration.open(family, sampled=sampled, learn=False)
    return sigmoid(estimator.estimate("vtg_lookup", 0.5, [evidence]).odds)


@pytest.fixture
def taught():
    """Its drafter always claims 0.5, and is right 90% of the time in case a and 20% in case b."""
    calibration, dice = Calibration(), random.Random(1)
    for _ in range(100):
        estimator = calibration.open("f", sampled=False, learn=True)
        for evidence, truth in [("a", 0.9), ("b", 0.2)] * 10:
            estimator.estimate("vtg_lookup", 0.5, [evidence]).learn(dice.random() < truth)
    return calibration


def test_each_kind_of_evidence_comes_to_its_true_chance(taught):
    assert chance(taught, evidence="a") == pytest.approx(0.9, abs=0.05)
    assert chance(taught, evidence="b") == pytest.approx(0.2, abs=0.07)


def test_a_new_family_starts_from_what_the_node_knows_but_sampling_does_not(taught):
    assert chance(taught, "new") > 0.65
    assert chance(taught, sampled=True) == pytest.approx(0.5)


def test_it_survives_being_stored(taught):
    restored = Calibration(json.loads(json.dumps(taught.dump())))
    assert chance(restored) == pytest.approx(chance(taught), abs=0.001)


def test_peers_seed_only_a_family_that_the_node_never_met(taught):
    known, unknown = chance(taught), chance(taught, "new")
    taught.seed("f", "vtg_lookup", -1)
    taught.seed("new", "vtg_lookup", -1)
    assert chance(taught) == known
    assert chance(taught, "new") < unknown
