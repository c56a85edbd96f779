import time
from dataclasses import replace

import pytest

from gnusnode.home import Home
from gnusnode.swarm.membership.roster import Roster
from gnusnode.swarm.protocol.profile import Device
from gnusnode.swarm.protocol.wire import sign
from tests.support.peer_messages import ALICE, ANNOUNCEMENT

TODAY, NEVER_SET = 1_800_000_000, 60


def saved_roster(home, clock):
    roster, announcement = (
        Roster(home, "ours", clock),
        replace(ANNOUNCEMENT, device=Device("1", "a")),
    )
    roster.announce(announcement, sign(ALICE, "domain", announcement))
    roster.hear(ALICE.peer_id, 40)
    roster.save()


@pytest.mark.parametrize(
    ("stopped", "started", "silent_s"),
    [(TODAY, TODAY + 500, 540), (NEVER_SET, TODAY, 40), (TODAY, NEVER_SET, 40)],
)
def test_downtime_counts_as_silence_only_by_a_clock_that_was_set(
    tmp_path, monkeypatch, stopped, started, silent_s
):
    monkeypatch.setattr(time, "time", lambda: stopped)
    saved_roster(Home(tmp_path), lambda: 1000)
    monkeypatch.setattr(time, "time", lambda: started)
    roster = Roster(Home(tmp_path), "ours", lambda: 7)
    monkeypatch.setattr(time, "time", lambda: 2 * TODAY)  # it steps while the node runs
    assert (roster.name(ALICE.peer_id), roster.silent_s(ALICE.peer_id)) == ("a", silent_s)


def test_the_members_of_another_swarm_are_not_listed(tmp_path):
    saved_roster(Home(tmp_path), time.monotonic)
    assert not Roster(Home(tmp_path), "theirs").members
