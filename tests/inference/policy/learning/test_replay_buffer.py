import random
from dataclasses import replace

from gnusnode.inference.policy.learning import replay_buffer
from gnusnode.inference.policy.learning.replay_buffer import ReplayBuffer
from tests.support.traces import SITUATION, answer, device

SHORT = answer(0, length=3)


def filled(traces):
    buffer = ReplayBuffer(device())
    for trace in traces:
        buffer.record(trace)
        buffer.prepare_next()
    return buffer


def of_family(family):
    return replace(SHORT, situation=replace(SITUATION, family=family))


def families(samples):
    return {one.situation.family for one in samples}


def test_a_flood_fills_the_buffer_to_its_bounds_and_leaves_rare_families_in_it():
    buffer = filled([of_family("rare")] * 6 + [of_family("flood")] * 300)
    assert len(buffer.training) == replay_buffer.MAX_TRAINING
    assert len(buffer.held_back) == replay_buffer.MAX_HELD_BACK
    assert (
        families(buffer.batch(random.Random(0))) == families(buffer.held_back) == {"rare", "flood"}
    )


def test_periodic_traffic_puts_every_family_on_both_sides():
    buffer = filled([of_family(name) for name in "abc" * 8])
    assert families(buffer.training) == families(buffer.held_back) == set("abc")


def traces_among(answers, buffer, *, held_up):
    """How many of these answers, of 500 ms each, get a trace that takes 50."""
    before = buffer.entered
    for _ in range(answers):
        buffer.served(500)
        if buffer.wants_trace():
            buffer.record(replace(SHORT, ms=50, held_up=held_up))
            buffer.prepare_next()
    return buffer.entered - before


def test_a_fresh_node_holds_requests_up_for_one_percent_of_the_decoding_time():
    assert traces_among(100, filled([]), held_up=True) == 11  # the first is an advance


def test_a_node_with_time_between_requests_traces_all_until_it_has_enough_and_then_one_percent():
    buffer, enough = filled([]), replay_buffer.FULL_ENOUGH
    assert traces_among(enough, buffer, held_up=False) == enough
    assert traces_among(100, buffer, held_up=False) == 12


def test_a_node_that_is_never_idle_stops_tracing():
    buffer = ReplayBuffer(device())
    for _ in range(replay_buffer.MAX_WAITING):
        buffer.record(SHORT)
    assert not buffer.wants_trace()


def test_forgetting_a_tenant_reaches_even_a_trace_that_is_being_prepared():
    secret = replace(SHORT, tenant="acme")
    buffer = filled([SHORT, secret] * 4)
    buffer.record(secret)
    buffer.prepare_next(pause=lambda: buffer.forget("acme"))
    assert [one.tenant for one in buffer.training + buffer.held_back] == ["default"] * 4
    assert not buffer.waiting
