import random
from dataclasses import replace

from gnusnode.policy.learning import replay_buffer
from gnusnode.policy.learning.replay_buffer import ReplayBuffer
from tests.support.traces import SITUATION, answer, device

SHORT = answer(0, length=3)


def filled(traces):
    log = ReplayBuffer(device())
    for trace in traces:
        log.record(trace)
        log.digest()
    return log


def of_family(family):
    return replace(SHORT, situation=replace(SITUATION, family=family))


def families(exercises):
    return {one.situation.family for one in exercises}


def test_a_flood_fills_the_log_to_its_bounds_and_leaves_rare_families_in_it():
    log = filled([of_family("rare")] * 6 + [of_family("flood")] * 300)
    assert len(log.training) == replay_buffer.MAX_TRAINING
    assert len(log.held_back) == replay_buffer.MAX_HELD_BACK
    assert families(log.batch(random.Random(0))) == families(log.held_back) == {"rare", "flood"}


def test_periodic_traffic_puts_every_family_on_both_sides():
    log = filled([of_family(name) for name in "abc" * 8])
    assert families(log.training) == families(log.held_back) == set("abc")


def test_even_an_empty_log_waits_after_a_costly_trace():
    log = filled([replace(answer(0), ms=600.0)])
    assert not log.wants_trace()
    log.served(1100.0)
    assert log.wants_trace()


def test_a_full_log_traces_for_one_percent_of_the_decoding_time():
    log, traced_ms = filled([SHORT] * replay_buffer.FULL_ENOUGH), 0
    for _ in range(200):
        log.served(100)
        if log.wants_trace():
            log.record(replace(SHORT, ms=10))
            log.digest()
            traced_ms += 10
    assert 190 <= traced_ms <= 210


def test_a_node_that_is_never_idle_stops_tracing():
    log = ReplayBuffer(device())
    for _ in range(replay_buffer.MAX_WAITING):
        log.record(SHORT)
    assert not log.wants_trace()


def test_forgetting_a_tenant_reaches_even_a_trace_that_is_being_digested():
    secret = replace(SHORT, tenant="acme")
    log = filled([SHORT, secret] * 4)
    log.record(secret)
    log.digest(pause=lambda: log.forget("acme"))
    assert [one.tenant for one in log.training + log.held_back] == ["default"] * 4
    assert not log.waiting
