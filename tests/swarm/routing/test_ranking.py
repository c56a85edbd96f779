from dataclasses import replace

import pytest

from gnusnode.swarm.routing.targets import Load, RouteCandidate, rank
from tests.support.chat import job_for
from tests.swarm.routing.fleets import PROFILE

JOB = job_for("Describe this. " * 100, schema={"type": "object"})


def candidate(name, load=0, token_ms=10.0, latency_ms=1.0, **profile):
    return RouteCandidate(name, replace(PROFILE, **profile), load, token_ms, latency_ms)


def order(*candidates):
    ranked = rank(JOB, "formatter", candidates, PROFILE.fingerprint, PROFILE.context)
    return [each.peer_id for each in ranked]


@pytest.mark.parametrize(
    "lack",
    [
        {"fingerprint": "another"},
        {"roles": ("code",)},
        {"verification_modes": ("target_model",)},
        {"context": 512},
    ],
)
def test_a_peer_that_cannot_do_the_job_is_left_out(lack):
    assert order(candidate("unable", **lack), candidate("able", load=9)) == ["able"]


@pytest.mark.parametrize(
    "handicap",
    [{"load": 1}, {"token_ms": 20}, {"latency_ms": 90}, {"drafter_backends": ("schema_rule",)}],
)
def test_load_speed_latency_and_drafters_all_count(handicap):
    assert order(candidate("worse", **handicap), candidate("better")) == ["better", "worse"]


def test_among_equals_this_node_comes_first_and_then_the_larger_shard():
    large = candidate("large", hot_vtg_budget_mb=64)
    assert order(candidate("small"), large, candidate(None)) == [None, "large", "small"]


def test_a_stale_profile_is_corrected_by_what_this_node_sent_and_saw_end():
    load = Load(running=3)
    assert load.estimate(advertised=0, now=100) == 3
    load.ended.extend([99, 99])
    assert load.estimate(advertised=7, now=100) == 5
    assert load.estimate(advertised=7, now=200) == 7
