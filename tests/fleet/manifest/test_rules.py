"""The fleet's five rules, on a virtual clock: random sequences, and the ones that once failed."""

import pytest
import trio

from gnusnode.base.errors import GnusError
from gnusnode.cli.commands import fleet as fleet_commands
from gnusnode.cli.commands import swarm as swarm_commands
from gnusnode.fleet.manifest.document import position
from gnusnode.fleet.status.faults import rollout_faults
from tests.stress.fleet_rules import SAVED_S, SETTLE_S, Sequence, broken_rules
from tests.support.virtual_fleet import stand_ins, write_specialist


def test_random_sequences_break_no_rule():
    assert [f"seed {seed}: {rule}: {steps}" for seed, rule, steps in broken_rules(range(40))] == []


class Shop(Sequence):
    async def do(self, device, command, *arguments, **options):
        """Raises the command's error, and else waits for the fleet to settle."""
        self.now.time = trio.current_time()
        error, output = await self.fleet.command(
            device, command, *arguments, operator_key=self.key, **options
        )
        if error:
            raise error
        await trio.sleep(SETTLE_S)
        return output

    async def give_out(self, version):
        file = write_specialist(self.fleet.folder, "orders", version)
        return await self.do(self.laptop, fleet_commands.publish, str(file))

    async def cut_off(self, *devices):
        self.fleet.partition(devices)
        await trio.sleep(SETTLE_S)


@pytest.fixture
async def shop(tmp_path, nursery):
    with stand_ins() as now:
        shop = Shop(0, tmp_path, nursery, now)
        shop.hub, (shop.north, shop.south) = shop.fleet.hub, shop.tills
        await shop.start()
        await shop.cut_off()
        yield shop


def served(device):
    return [each.card.version for each in device.store.held.values()]


def faults(device):
    return " ".join([*rollout_faults(device.services.rollout.state()), *device.swarm.faults()])


async def test_a_node_that_is_cut_off_changes_nothing(autojump_clock, shop):
    await shop.cut_off(shop.laptop)
    with pytest.raises(GnusError, match="not connected to its fleet"):
        await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"])
    with pytest.raises(GnusError, match="not connected to its fleet"):
        await shop.do(shop.laptop, swarm_commands.revoke, ["north"])
    assert not (shop.laptop.services.manifests.ledger.heads or shop.laptop.swarm.revocations.held)


async def test_the_first_node_sets_while_all_others_are_off_but_does_not_revoke(
    autojump_clock, shop
):
    await shop.cut_off(shop.laptop, *shop.tills)
    await shop.do(shop.hub, fleet_commands.set_, ["engine.slots=2"])
    with pytest.raises(GnusError, match="connected to no member"):
        await shop.do(shop.hub, swarm_commands.revoke, ["north"])
    shop.hub.full = True
    with pytest.raises(GnusError, match="disk is full"):
        await shop.do(shop.hub, fleet_commands.set_, ["engine.queue=2"])
    await shop.cut_off()
    assert shop.north.layer.settings["engine.slots"] == "2"


async def test_a_full_disk_confirms_nothing_and_is_written_as_soon_as_it_has_room(
    autojump_clock, shop
):
    await shop.cut_off(*shop.tills)
    shop.hub.full = True
    with pytest.raises(GnusError, match="no other device has saved it"):
        await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"])
    with pytest.raises(GnusError, match="no other device has saved it"):
        await shop.do(shop.laptop, swarm_commands.revoke, ["kiosk 0"])
    await shop.cut_off(shop.hub)
    shop.hub.full = False
    await trio.sleep(SAVED_S + 0.1)
    await shop.kill(shop.hub)
    assert shop.hub.services.manifests.ledger.current.number == 1
    assert shop.hub.swarm.revocations.revoked == {shop.absent[0].peer_id}


async def test_changes_on_both_sides_of_a_partition_all_stand(autojump_clock, shop):
    await shop.give_out(1)
    await shop.cut_off(shop.laptop, shop.south)
    await shop.do(shop.hub, fleet_commands.publish, "orders", remove=True)
    for setting in "engine.slots=2", "engine.queue=3":
        await shop.do(shop.laptop, fleet_commands.set_, [setting])
    await shop.cut_off()
    for till in shop.tills:
        assert till.layer.settings == {"engine.slots": "2", "engine.queue": "3"}
        assert (served(till), faults(till)) == ([], "")


async def test_a_revocation_outlasts_two_that_were_made_without_it(autojump_clock, shop):
    await shop.do(shop.laptop, swarm_commands.revoke, ["kiosk 0"])
    await shop.cut_off(shop.laptop, shop.south)
    await shop.do(shop.hub, swarm_commands.revoke, ["kiosk 1"])
    for name in "kiosk 2", "kiosk 3":
        await shop.do(shop.laptop, swarm_commands.revoke, [name])
    await shop.cut_off()
    for device in shop.devices:
        assert device.swarm.network.banned == {each.peer_id for each in shop.absent}
        assert f"swarm revoke {shop.absent[1].peer_id}" in faults(device)
    await shop.do(shop.laptop, swarm_commands.revoke, [shop.absent[1].peer_id])
    assert len(shop.hub.neighbours) == 3 and not any(map(faults, shop.devices))


async def test_a_percentage_is_of_all_devices_however_few_are_online(autojump_clock, shop):
    for number in range(193):
        shop.hub.learn_of(shop.fleet.add(f"van {number}"))
    output = await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"], percent=10)
    stage = shop.hub.services.manifests.ledger.current.change.stage
    assert "20 of the 199 other serving devices" in output.splitlines()[0]
    serving = [peer for peer, device in shop.fleet.by_id.items() if device.model]
    assert sum(position(peer) < stage.below for peer in serving) == 20


async def test_a_command_says_what_it_changes(autojump_clock, shop):
    await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"])
    await shop.give_out(2)
    said = await shop.give_out(1)
    assert "This changes orders v2 -> v1." in said and "history has v1 or later" in said
    await shop.do(shop.hub, fleet_commands.set_, ["engine.slots=3"], label="north")
    said = await shop.do(shop.laptop, fleet_commands.rollback, to=1)
    assert "This changes engine.slots 2, 3 for label north -> 2." in said
    assert "This removes orders v1." in said


async def test_nothing_waits_behind_a_model_that_no_peer_sends(autojump_clock, shop):
    await shop.give_out(1)
    shop.fleet.stalled = True
    await shop.do(shop.laptop, fleet_commands.model, "tiny")
    assert served(shop.north) == [1]
    await shop.do(shop.laptop, fleet_commands.publish, "orders", remove=True)
    await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"])
    assert (served(shop.north), shop.north.layer.settings) == ([], {"engine.slots": "2"})
    assert faults(shop.north).startswith("No chunk of tiny has come")


async def test_what_is_rolled_back_stops_at_once_on_a_device_that_lacks_the_earlier_one(
    autojump_clock, shop
):
    await shop.cut_off(shop.north)
    await shop.give_out(1)
    await shop.give_out(2)
    await shop.cut_off()
    shop.fleet.stalled = True
    await shop.do(shop.laptop, fleet_commands.rollback)
    assert (served(shop.north), served(shop.south)) == ([], [1])
    assert "serves without orders" in faults(shop.north)


async def test_a_rollback_to_a_version_that_is_no_longer_kept_is_refused(autojump_clock, shop):
    for version in range(1, 10):
        await shop.give_out(version)
    assert len(list(shop.north.home.fleet_files.iterdir())) == 8
    with pytest.raises(GnusError, match="no longer keep the orders of manifest 1"):
        await shop.do(shop.laptop, fleet_commands.rollback, to=1)
    shop.fleet.stalled = shop.north.full = True
    await shop.do(shop.laptop, fleet_commands.rollback, to=2)
    assert served(shop.north) == [2]


@pytest.mark.parametrize("own", [[], [7]])
async def test_a_backup_restored_over_a_home_does_not_make_a_specialist_its_own(
    autojump_clock, shop, own
):
    backup = shop.north.back_up()
    for version in own:
        await shop.north.store.install("default", f"orders {version}".encode())
    await shop.give_out(1)
    await shop.kill(shop.north, lambda: shop.north.restore(backup, over=True))
    await trio.sleep(SETTLE_S)
    await shop.do(shop.laptop, fleet_commands.publish, "orders", remove=True)
    assert served(shop.north) == own


async def test_a_device_that_has_never_met_its_fleet_says_so(autojump_clock, shop):
    new = shop.fleet.add("new")
    shop.fleet.partition([new])
    await new.start()
    assert "never reached its fleet" in faults(new)
    await shop.cut_off()
    assert faults(new) == faults(shop.hub) == ""


async def test_what_a_thief_signs_is_undone_once_a_device_hears_of_the_new_key(
    autojump_clock, shop
):
    await shop.do(shop.laptop, fleet_commands.set_, ["engine.slots=2"])
    await shop.do(shop.laptop, swarm_commands.revoke, ["kiosk 0"])
    await shop.cut_off(shop.north, shop.south)
    new_key = shop.fleet.folder / "new.key"
    await shop.do(shop.laptop, swarm_commands.replace_operator_key, new_key)
    for slots in 3, 4, 5:
        await shop.do(shop.south, fleet_commands.set_, [f"engine.slots={slots}"])
    await shop.do(shop.south, swarm_commands.revoke, ["hub"])
    assert shop.north.layer.settings == {"engine.slots": "5"}
    await shop.cut_off()
    assert (shop.north.layer.settings, faults(shop.north)) == ({"engine.slots": "2"}, "")
    assert shop.north.swarm.network.banned == {shop.absent[0].peer_id}


async def test_a_thiefs_manifest_is_undone_in_a_fleet_that_had_none(autojump_clock, shop):
    await shop.cut_off(shop.north, shop.south)
    await shop.do(shop.laptop, swarm_commands.replace_operator_key, shop.fleet.folder / "new.key")
    await shop.do(shop.south, fleet_commands.set_, ["engine.slots=3"])
    await shop.cut_off()
    assert shop.north.layer.settings == {}
