"""Which manifests a node takes, and how a fleet comes to agree."""

import itertools
from dataclasses import replace

import pytest

from gnusnode.fleet.manifest.document import WINDOW
from gnusnode.fleet.manifest.exchange import Ledger
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.wire import BadPeer
from tests.support.manifests import AUTHORITY, after, churning_fleet, signed

FIRST = after()


def heads_after(*manifests):
    ledger = Ledger(AUTHORITY, float)
    for each in manifests:
        ledger.add([signed(each)])
    return [each.manifest for each in ledger.heads]


@pytest.mark.parametrize("age", [1, WINDOW - 1, WINDOW, 2 * WINDOW])
def test_a_replayed_manifest_changes_nothing(age):
    latest = FIRST
    for _ in range(age):
        latest = after(latest)
    assert heads_after(latest, FIRST) == [latest]


@pytest.mark.parametrize(
    "forged",
    [
        signed(FIRST, by=Identity()),
        signed(FIRST, authority=replace(AUTHORITY, swarm="staging")),
        replace(signed(FIRST), sequence=9),
        replace(signed(FIRST), body=signed(after(slots=9)).body),
    ],
    ids=["by a member", "for another swarm", "renumbered", "altered"],
)
def test_a_forged_manifest_changes_nothing(forged):
    ledger = Ledger(AUTHORITY, float)
    with pytest.raises(BadPeer):
        ledger.add([forged])
    assert ledger.current is None


def test_the_sides_of_a_partition_settle_on_one_and_the_history_names_what_lost():
    east, west = after(FIRST, slots=3), after(FIRST, slots=4)
    further = after(west, slots=5)
    for order in itertools.permutations([FIRST, east, west, further]):
        assert heads_after(*order) == [further, east]
    assert heads_after(east, west) == heads_after(west, east)
    settled = after(further, east)
    assert heads_after(further, east, settled, east) == [settled]
    assert [each.summary for each in settled.history if each.lost] == ["slots 3"]


def test_a_hub_calls_every_one_of_a_thousand_neighbours():
    ledger, peers = Ledger(AUTHORITY, float), {str(number) for number in range(1000)}
    for peer in peers:
        ledger.due.add(peer)
    assert set(iter(ledger.next_call, None)) == peers


@pytest.mark.parametrize("seed", range(2))
def test_a_fleet_with_loss_and_churn_agrees_and_falls_silent(seed):
    fleet = churning_fleet(30, seed)
    fleet.run()
    (heads,) = {each.heads for each in fleet.ledgers.values()}
    assert {each.manifest.change.summary for each in heads} == {"slots 4", "slots 5"}
