import json
import time
from dataclasses import replace

import pytest

from gnusnode.base.home import Home
from gnusnode.swarm.membership import roster as module
from gnusnode.swarm.membership.handshake import Introduction
from gnusnode.swarm.membership.roster import REPEAT_S, Neighbour, Roster
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import sign
from tests.support.peer_messages import ALICE, ANNOUNCEMENT, BOB, ENVELOPE

TODAY, NEVER_SET = 1_800_000_000, 60


def saved_roster(home, clock):
    roster, announcement = (
        Roster(home, "ours", clock),
        replace(ANNOUNCEMENT, device=DeviceInfo("1", "a")),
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


def announced(identity, sequence=1):
    announcement = replace(ANNOUNCEMENT, device=DeviceInfo(name=f"at {sequence}"))
    return announcement, sign(identity, "domain", announcement, sequence)


def join(roster, identity, members_known=1):
    announcement, envelope = announced(identity)
    introduction = Introduction(envelope, members_known=members_known)
    roster.join(Neighbour(frozenset(), introduction), announcement)


def test_a_distant_member_expires_and_stays_known_and_a_neighbour_does_not_expire(tmp_path):
    now = 0
    roster = Roster(Home(tmp_path), "ours", lambda: now)
    join(roster, ALICE)
    roster.update(*announced(BOB))
    now = 3 * REPEAT_S
    assert roster.present() == [ALICE.peer_id, BOB.peer_id]
    now = 30 * REPEAT_S
    assert roster.present() == [ALICE.peer_id] and BOB.peer_id in roster.members


def test_an_older_announcement_never_replaces_a_newer(tmp_path):
    roster = Roster(Home(tmp_path), "ours")
    assert roster.update(*announced(BOB, 2))
    assert not roster.update(*announced(BOB, 1))
    assert roster.name(BOB.peer_id) == "at 2"


def test_a_newcomer_takes_the_size_from_its_neighbours_but_not_from_one_liar(tmp_path):
    roster = Roster(Home(tmp_path), "ours")
    join(roster, ALICE, 40)
    join(roster, BOB, 10**9)
    assert roster.size == 40


def test_a_full_table_makes_room_only_for_a_neighbour_and_evicts_none(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_PEERS", 2)
    roster, third = Roster(Home(tmp_path), "ours"), Identity(bytes(32))
    join(roster, ALICE)
    roster.update(*announced(BOB))
    assert not roster.update(*announced(third))
    join(roster, third)
    assert list(roster.members) == roster.present() == [ALICE.peer_id, third.peer_id]


def test_the_addresses_in_peers_json_move_into_the_roster(tmp_path):
    former = {"format": 1, "members": {BOB.peer_id: ANNOUNCEMENT.addresses}}
    (tmp_path / "peers.json").write_text(json.dumps(former))
    Roster(Home(tmp_path), "ours").save()
    assert not (tmp_path / "peers.json").exists()
    addresses = Roster(Home(tmp_path), "ours").addresses(BOB.peer_id)
    assert tuple(map(str, addresses)) == ANNOUNCEMENT.addresses


@pytest.mark.parametrize("members", [3, {"x": 1}])
def test_a_peers_json_that_makes_no_sense_costs_no_member_of_the_roster(tmp_path, members):
    saved_roster(Home(tmp_path), time.monotonic)
    (tmp_path / "peers.json").write_text(json.dumps({"format": 1, "members": members}))
    assert list(Roster(Home(tmp_path), "ours").members) == [ALICE.peer_id]


def test_a_stored_announcement_with_no_device_loads(tmp_path):
    roster = Roster(Home(tmp_path), "ours")
    roster.announce(ANNOUNCEMENT, ENVELOPE)
    roster.save()
    stored = Roster(Home(tmp_path), "ours").members[ALICE.peer_id].announcement
    assert (stored.profile, stored.device) == (ANNOUNCEMENT.profile, DeviceInfo())
