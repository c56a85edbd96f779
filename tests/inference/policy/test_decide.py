from dataclasses import replace

import numpy as np
import pytest

from gnusnode.base.constants import ROLES
from gnusnode.inference.policy.decide import decide
from gnusnode.inference.policy.decisions import ROLE_ROWS, RequestFeatures
from gnusnode.inference.policy.weights import FEATURES, MAX_WEIGHT, OUTPUTS, SHAPE, UNIT, Policy
from tests.support.traces import CURVES, SITUATION, device, policy_with


@pytest.mark.parametrize("role", ROLES)
def test_the_default_is_the_roles_row_and_leaves_the_rest_to_the_scheduler(role):
    decisions = decide(Policy.of("default"), RequestFeatures(role, "f", None), device())
    assert (decisions.depth, decisions.drafters) == (
        ROLE_ROWS[role].depth,
        ROLE_ROWS[role].drafters,
    )
    assert (decisions.rollback_weight, decisions.promotion, decisions.width) == (1, 1, 32)
    assert decisions.threshold < 0.05
    assert not any(decisions.trust.values())


def test_the_fixed_profile_is_the_specifications():
    decisions = decide(Policy.of("fixed"), SITUATION, device())
    assert (decisions.depth, decisions.threshold) == (4, pytest.approx(0.9))


def test_the_device_class_comes_from_the_shape_of_the_cost_curve():
    classes = {name: device(costs).kind for name, costs in CURVES.items()}
    assert classes == {"kernels": "gentle", "stock": "steep", "flat": "flat"}


@pytest.mark.parametrize(
    ("feature", "output", "elsewhere", "other_device"),
    [
        ("role code", "depth", replace(SITUATION, role="formatter"), device()),
        ("verifier compiler", "threshold", replace(SITUATION, verifier="schema"), device()),
        ("device gentle", "width", SITUATION, device(CURVES["flat"], model_mb=350)),
        ("model budget", "branches", SITUATION, device(model_mb=100)),
    ],
)
def test_a_decision_can_follow_one_feature(feature, output, elsewhere, other_device):
    start, policy = Policy.of("default"), policy_with({output: -3}, feature)
    here = SITUATION, device(model_mb=350)
    assert getattr(decide(policy, *here), output) < getattr(decide(start, *here), output)
    assert decide(policy, elsewhere, other_device) == decide(start, elsewhere, other_device)


def test_families_can_be_told_apart():
    weights = np.zeros(SHAPE)
    buckets = [i for i, name in enumerate(FEATURES) if name.startswith("family")]
    weights[buckets, OUTPUTS.index("threshold")] = np.linspace(0, UNIT, len(buckets))
    policy = Policy.of("default", 1, weights)
    situations = [replace(SITUATION, family=f"{n:016x}") for n in range(8)]
    assert len({decide(policy, one, device()).threshold for one in situations}) > 4


def test_the_operators_limits_win_over_any_policy():
    limits = {"max_depth": 2, "max_width": 3, "max_branches": 1, "min_threshold": 0.5}
    limited = device(drafters=("vtg_lookup",), **limits)
    chance = np.random.default_rng(0)
    for _ in range(50):
        weights = chance.integers(-MAX_WEIGHT, MAX_WEIGHT, SHAPE)
        decisions = decide(Policy.of("default", 1, weights), SITUATION, limited)
        assert (decisions.depth <= 2, decisions.width <= 3) == (True, True)
        assert (decisions.branches, decisions.threshold >= 0.5) == (1, True)
        assert decisions.drafters <= {"schema_rule", "vtg_lookup"}


@pytest.mark.parametrize(
    "data", [b"", b"\x09" + Policy.of("fixed").data[1:], Policy.of("fixed").data[:-2] + b"\x80\0"]
)
def test_bytes_that_are_no_policy_are_refused(data):
    with pytest.raises(ValueError, match="policy"):
        Policy(data)
