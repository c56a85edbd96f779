import random

import pytest

from gnusnode.base.home import Home
from gnusnode.swarm.traffic_meter import MONTH_S, TrafficMeter

CAP = 50_000_000


@pytest.mark.parametrize("seed", range(2))
def test_no_month_exceeds_the_cap_under_full_use_and_crashes(tmp_path, seed):
    chance, now, spent = random.Random(seed), 0, []
    meter = TrafficMeter(Home(tmp_path), 50, lambda: now)
    for day in range(60):
        now = day * 86_400
        spent.append(int(max(0, meter.balance)))
        meter.count(sent=spent[-1] - 50_000)
        meter.count(received=50_000)  # too little to be written down at once
        if chance.random() < 0.3:
            meter = TrafficMeter(Home(tmp_path), 50, lambda: now)  # noqa: B023
    months = [sum(spent[start : start + 30]) for start in range(31)]
    assert 0.8 * CAP < max(months) <= CAP


def test_a_spent_cap_survives_a_restart_and_comes_back_with_time(tmp_path):
    now = 0
    TrafficMeter(Home(tmp_path), 50, lambda: now).count(sent=CAP // 10)
    meter = TrafficMeter(Home(tmp_path), 50, lambda: now)
    assert meter.exhausted and meter.near_cap
    now = meter.wait_s + 1
    assert now < MONTH_S / 50 and meter.wait_s == 0 and meter.near_cap


def test_with_no_cap_nothing_is_limited_or_written(tmp_path):
    meter = TrafficMeter(Home(tmp_path), None)
    meter.count(sent=10**12, received=5)
    meter.save()
    assert (meter.exhausted, meter.near_cap, meter.wait_s, meter.received) == (False, False, 0, 5)
    assert not list(tmp_path.iterdir())
