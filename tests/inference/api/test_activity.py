import time
from dataclasses import replace

from gnusnode.fleet.status.faults import speed_faults
from gnusnode.inference.api.activity import Activity
from gnusnode.inference.policy.outcome import DrafterStats
from tests.swarm.routing.vectors import DONE


def faults_after(activity, answers, slowdown):
    account = replace(DONE.account, priced_ms=10, shared=0, from_peers=DrafterStats())
    timings = replace(DONE.timings, decode_ms=10 * slowdown)
    for _ in range(answers):
        activity.count_answer(replace(DONE, account=account, timings=timings))
    return "".join(speed_faults(activity.slowdown))


def test_a_node_is_slow_only_while_most_of_its_latest_answers_are():
    activity = Activity()
    assert not faults_after(activity, 14, 1.2) and not faults_after(activity, 2, 50)
    assert "6.0 times slower" in faults_after(activity, 6, 6)
    assert not faults_after(activity, 8, 1.2)


def test_uptime_ignores_a_step_of_the_clock(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 0)
    activity = Activity()
    monkeypatch.undo()
    assert activity.uptime_s < 3600


def test_a_node_that_was_slow_long_ago_is_not_said_to_be(monkeypatch):
    activity = Activity()
    assert faults_after(activity, 8, 6)
    later = time.monotonic() + 3601
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert not faults_after(activity, 0, 6)
