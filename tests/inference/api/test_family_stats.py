from dataclasses import replace

import pytest

from gnusnode.inference.api.family_stats import AnswerSum
from gnusnode.inference.policy.outcome import DrafterStats

# Drafts halve the time on the cost curve, and peers' guesses account for a quarter of that.
AS_PRICED = AnswerSum(priced_ms=500, plain_ms=1000, from_peers=DrafterStats(saved_ms=125))


@pytest.mark.parametrize(
    ("decode_ms", "speed", "saved_ms"), [(500, 2, 500), (800, 1.25, 200), (3000, 1 / 3, 0)]
)
def test_a_slowed_node_claims_only_the_time_that_the_clock_shows(decode_ms, speed, saved_ms):
    clocked = replace(AS_PRICED, decode_ms=decode_ms).describe_clock()
    found = clocked["speed"], clocked["saved_ms"], clocked["swarm_saved_ms"]
    assert found == pytest.approx((speed, saved_ms, saved_ms / 4), abs=0.001)


def test_a_cost_curve_that_is_too_slow_is_not_taken_for_a_gain():
    undrafted = AnswerSum(decode_ms=400, priced_ms=1000, plain_ms=1000).describe_clock()
    assert (undrafted["speed"], undrafted["saved_ms"]) == (1, 0)
