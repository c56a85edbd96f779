import time

import pytest

from gnusnode.base.home import Home
from gnusnode.swarm.protocol.identity import BLOCK, Sequencer


@pytest.mark.parametrize("clocks", [(2e9, 0), (0, 0), (1e12, -5)])
def test_numbers_rise_across_a_restart_whatever_the_clock_says(tmp_path, monkeypatch, clocks):
    numbers = []
    for clock in clocks:
        monkeypatch.setattr(time, "time", lambda clock=clock: clock)
        sequencer = Sequencer(Home(tmp_path))
        numbers += [sequencer.next() for _ in range(BLOCK + 2)]
    assert numbers == sorted(set(numbers)) and numbers[-1] < 2**53
