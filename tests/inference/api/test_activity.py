import time
from dataclasses import replace

from gnusnode.fleet.status.faults import speed_faults
from gnusnode.inference.api.activity import Activity
from gnusnode.inference.chat.job import Verdict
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


def held(name, hash, tenant="default"):
    return {"name": name, "hash": hash, "tenant": tenant}


def test_each_answer_is_counted_once_and_only_for_the_version_that_wrote_it():
    activity, good = Activity(), replace(DONE, finish_reason="stop", verdicts={}, confidence=0.9)
    served = [held("orders", "1"), held("faults", "2"), held("orders", "3", "acme")]
    doubted, wrong = ({name: Verdict(False, "", 0)} for name in ("confidence", "schema"))
    for answer in (
        good,
        replace(good, confidence=0.2),
        replace(good, verdicts=doubted),
        replace(good, finish_reason="length", confidence=0, verdicts=wrong),
        replace(good, verdicts=wrong),
        None,
    ):
        activity.begin("default", "orders@1", served)(answer)
    activity.begin("default", None, served)(good)
    activity.count_answer(good)
    orders, faults, acme = (each["answers"] for each in activity.with_answers(served))
    assert orders == {"requests": 7, "answered": 6, "unsure": 2, "cut_off": 1, "failed": 2}
    assert (faults["requests"], faults["answered"], acme["requests"]) == (7, 0, 0)
    assert activity.answers == orders | {"answered": 7}

    under_way = activity.begin("default", "orders", served)
    served[0] = held("orders", "4")
    activity.with_answers(served)
    under_way(None)
    orders, faults, _ = (each["answers"] for each in activity.with_answers(served))
    assert not any(orders.values()) and not any(activity.answers.values())
    assert faults["requests"] == 8 and activity.mean_confidence is None


def test_harm_does_not_become_what_the_next_change_is_compared_with():
    activity, good = Activity(), replace(DONE, finish_reason="stop", verdicts={})
    served = [held("orders", "1")]
    activity.with_answers(served)
    assert activity.answers_before is None
    for answers, kept in ([good] * 3, 3), ([None] * 5, 3), ([], 3), ([good] * 4, 4):
        for answer in answers:
            activity.begin("default", None, served)(answer)
        activity.start_over()
        assert activity.answers_before["answered"] == kept
