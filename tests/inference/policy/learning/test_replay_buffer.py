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


def test_even_an_empty_buffer_waits_after_a_costly_trace():
    buffer = filled([replace(answer(0), ms=600.0)])
    assert not buffer.wants_trace()
    buffer.served(1100.0)
    assert buffer.wants_trace()


def test_a_full_buffer_traces_for_one_percent_of_the_decoding_time():
    buffer, traced_ms = filled([SHORT] * replay_buffer.FULL_ENOUGH), 0
    for _ in range(200):
        buffer.served(100)
        if buffer.wants_trace():
            buffer.record(replace(SHORT, ms=10))
            buffer.prepare_next()
            traced_ms += 10
    assert 190 <= traced_ms <= 210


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
