"""Random commands, partitions, kills, restored homes and full disks, against five rules.

    python -m tests.stress.fleet_rules [SEQUENCES] [FIRST_SEED]

1. A change that was confirmed is on another device's disk, and is never lost to a later change of
   something else. A kill loses only what came while the disk was full, and up to `SAVED_S` after.
2. A revoked device stays revoked.
3. A stage reaches the number of devices that the command announced.
4. Taking something back needs no download and no free disk, and waits for nothing that is stuck.
5. A device that does not run what the manifest says shows why.

`tests/support/virtual_fleet.py` says which parts are real. A seed repeats its sequence.
"""

import math
import re
import sys
import tempfile
import time
from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from random import Random
from unittest.mock import patch

import structlog
import trio
import trio.testing

from gnusnode.cli.commands import fleet as fleet_commands
from gnusnode.cli.commands import swarm as swarm_commands
from gnusnode.fleet.manifest.exchange import stored_manifests
from gnusnode.fleet.status.faults import rollout_faults
from gnusnode.swarm.membership.operators import new_swarm_key
from gnusnode.swarm.membership.revocation import RevocationStore
from tests.support.manifests import OPERATOR
from tests.support.virtual_fleet import UNUSABLE, VirtualFleet, stand_ins, write_specialist

STEPS = 10
SETTLE_S = 45
SAVED_S = 2
SETTINGS = "engine.slots", "engine.queue", "api.max_tokens"
VERSIONS_KEPT = 3  # at least
WEIGHTS = {"set": 4, "publish": 5, "remove": 3, "model": 1, "rollback": 3, "revoke": 3, "stage": 1}
WEIGHTS |= {"partition": 4, "heal": 1, "kill": 1, "back_up": 2, "restore": 3, "fill": 2, "stall": 1}


@dataclass
class Signed:
    """A change, as the node beside the command had it."""

    id: str
    number: int
    summary: str
    confirmed: bool
    entries: dict  # of each key that it changed
    whole: set  # all entries
    past: set  # the ids of the changes that it knew of


def by_key(manifest):
    entries = defaultdict(list)
    for each in manifest.entries if manifest else ():
        entries[each.key].append((each.stage, each.value))
    return entries


def ledger(device):
    return device.services.manifests.ledger


def heard_by(device):
    return {change.id for head in ledger(device).heads for change in head.manifest.history}


def changes_on_disk(device):
    return {change.id for head in stored_manifests(device.home) for change in head.history}


def revoked_on_disk(device):
    return RevocationStore(device.home, device.identity, copy(device.swarm.network.keys)).revoked


class Sequence:
    """One seed's steps, and what they entitle the operator to expect."""

    def __init__(self, seed, folder, nursery, now):
        self.random, self.now, self.steps = Random(seed), now, []
        self.fleet = fleet = now.fleet = VirtualFleet(folder, new_swarm_key(OPERATOR), nursery)
        self.laptop = fleet.add("laptop", serves=False)
        self.tills = [fleet.add(name, labels=(name,)) for name in ("north", "south")]
        self.devices = [fleet.hub, self.laptop, *self.tills]
        self.absent = [fleet.add(f"kiosk {number}") for number in range(4)]  # and never on
        self.key = folder / "operator.key"
        self.key.write_text(OPERATOR.seed.hex())
        self.changes, self.published, self.backups = [], [], {}
        self.revoked = set()
        self.broken = {}  # the steps that led to each broken rule
        self.banned = defaultdict(set)  # by each device, since it last lost its memory
        self.heard = defaultdict(set)  # the changes that it has heard of, likewise
        self.served = defaultdict(set)  # and the versions that it has served
        self.memories = self.banned, self.heard, self.served
        self.saved = {}  # those three, when its disk filled
        self.unsaved_until = defaultdict(lambda: -math.inf)

    async def start(self):
        for device in self.devices:
            await device.start()
        for each in self.absent:
            self.fleet.hub.learn_of(each)
        self.fleet.hub.swarm.roster.save()

    async def run(self):
        await self.start()
        self.fleet.partition([self.laptop] if self.random.random() < 0.1 else [])
        await trio.sleep(1)
        if self.random.random() < 0.5:  # so that the backups have a manifest
            await self.set()
            await trio.sleep(1)
        self.backups = {each: each.back_up() for each in self.devices}
        for name in self.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS):
            await getattr(self, name)()
            settles = self.random.random() < 0.8
            await trio.sleep(SETTLE_S if settles else self.random.choice([0, 0.5]))
            self.check(settled=settles)
        await self.heal()
        await trio.sleep(SETTLE_S)
        self.check(settled=True)
        self.check_agreement()

    def expect(self, holds, rule):
        if not holds:
            self.broken.setdefault(rule, list(self.steps))

    def expect_saved(self, device, was_alone, is_on_disk_of):
        others = [each for each in self.devices if each is not device or was_alone]
        self.expect(any(map(is_on_disk_of, others)), "1: a confirmed change is on no other disk")

    # The operator

    async def order(self, command, *arguments, **options):
        """Returns the node and the output, unless the command failed."""
        device = self.random.choice([self.laptop, self.laptop, self.fleet.hub])
        self.now.time = trio.current_time()
        before, past = by_key(ledger(device).current), heard_by(device)
        submitted, was_alone = [], False
        submit = device.services.manifests.submit

        def record(envelope):
            submitted.append(ledger(device).authority.open(envelope).manifest)
            nonlocal before, past, was_alone
            was_alone = not device.neighbours
            before, past = by_key(ledger(device).current), heard_by(device)
            return submit(envelope)

        device.services.manifests.submit = record
        error, output = await self.fleet.command(
            device, command, *arguments, operator_key=self.key, **options
        )
        device.services.manifests.submit = submit
        shown = [getattr(each, "name", each) for each in arguments]
        self.steps.append(f"{device.name}: {command.__name__} {shown} {options}: {error or 'ok'}")
        for manifest in submitted:
            after, change = by_key(manifest), manifest.change
            changed = {key: after[key] for key in {*before, *after} if before[key] != after[key]}
            named = change.id, change.number, change.summary
            self.changes.append(Signed(*named, not error, changed, {*manifest.entries}, past))
        if submitted and not error:
            self.expect_saved(device, was_alone, lambda each: change.id in changes_on_disk(each))
        return (None, "") if error else (device, output)

    async def set(self):
        key = self.random.choice([*SETTINGS, UNUSABLE])
        if self.random.random() < 0.2:
            await self.order(fleet_commands.unset, [key])
        else:
            await self.order(fleet_commands.set_, [f"{key}={len(self.steps) % 15 + 1}"])

    async def stage(self):
        setting = [f"engine.slots={len(self.steps) % 15 + 1}"]
        label = self.random.choice([None, None, "north", "nroth"])
        percent = None if label else self.random.choice([10, 25, 50])
        device, output = await self.order(
            fleet_commands.set_, setting, percent=percent, label=label
        )
        if device:
            stage = self.changes[-1].entries["engine.slots"][-1][0]
            members = [*map(self.fleet.by_id.get, device.swarm.known_members())]
            if percent:
                serving = [each for each in members if each.model]
                members = [each for each in serving if each is not device] or serving or members
            reached = sum(stage.includes(each.peer_id, each.labels) for each in members)
            self.expect(reached, "3: a stage reaches nobody")
            if percent:
                announced, known = map(int, re.search(r"(\d+) of the (\d+)", output).groups())
                share = math.ceil(known * percent / 100)
                self.expect(reached == announced == share, "3: a stage is not its share")

    async def publish(self):
        self.published.append(len(self.published) + 1)
        file = write_specialist(self.fleet.folder, "orders", self.published[-1])
        await self.order(fleet_commands.publish, str(file))

    async def remove(self):
        await self.order(fleet_commands.publish, "orders", remove=True)

    async def model(self):
        await self.order(fleet_commands.model, "tiny")

    async def rollback(self):
        earlier = len(self.changes)
        if self.changes and self.random.random() < 0.4:
            await self.roll_back_to(self.random.choice(self.changes))
            return
        await self.order(fleet_commands.rollback)
        for made in self.changes[earlier:]:
            of_one = any(made.entries.keys() <= c.entries.keys() for c in self.changes[:earlier])
            self.expect(of_one, "1: a rollback undoes two changes")

    async def roll_back_to(self, target):
        device, _ = await self.order(fleet_commands.rollback, to=target.number)
        history = ledger(device).current.history if device else ()
        numbers = [each.number for each in history]
        if target.id in {each.id for each in history} and len(numbers) == len({*numbers}):
            restored = self.changes[-1].whole == target.whole
            self.expect(restored, "4: `rollback --to` gives another manifest")

    async def revoke(self):
        stolen = self.random.choice(self.absent)
        device, _ = await self.order(swarm_commands.revoke, [stolen.peer_id])
        if device:
            self.revoked.add(stolen.peer_id)
            was_alone = not device.neighbours
            self.expect_saved(device, was_alone, lambda on: stolen.peer_id in revoked_on_disk(on))
            keeps_hub = self.fleet.hub.peer_id in device.swarm.revocations.kept
            self.expect(keeps_hub, "2: a revocation shuts out the fleet")

    # The world

    async def partition(self):
        cut_off = self.random.sample(self.devices[1:], self.random.choice([1, 2]))
        self.steps.append(f"cut off {[each.name for each in cut_off]}")
        self.fleet.partition(cut_off)

    async def heal(self):
        self.steps.append("heal")
        self.fleet.stalled = False
        for device in self.devices:
            if device.full:
                device.full, self.unsaved_until[device] = False, trio.current_time() + SAVED_S
        self.fleet.partition([])

    async def kill(self, device=None, meanwhile=int):
        device = device or self.random.choice(self.devices)
        self.steps.append(f"kill {device.name}")
        await device.kill()
        meanwhile()
        if meanwhile is not int:
            self.saved[device] = [set() for _ in self.memories]
        if meanwhile is not int or self.may_be_unsaved(device):
            for memory, saved in zip(self.memories, self.saved[device], strict=True):
                memory[device] = set(saved)
        await device.start()
        self.fleet.redial.set()

    def may_be_unsaved(self, device):
        return device.full or trio.current_time() <= self.unsaved_until[device]

    async def back_up(self):
        device = self.random.choice(self.devices)
        self.steps.append(f"back up {device.name}")
        self.backups[device] = device.back_up()

    async def restore(self):
        device, over = self.random.choice(list(self.backups)), self.random.random() < 0.7
        await self.kill(device, lambda: device.restore(self.backups[device], over=over))
        self.steps[-1] += f", and restore {'over its home' if over else 'its home'}"

    async def fill(self):
        device = self.random.choice([*self.devices, *self.tills])
        self.steps.append(f"fill the disk of {device.name}")
        if not self.may_be_unsaved(device):
            self.saved[device] = [set(memory[device]) for memory in self.memories]
        device.full = True

    async def stall(self):
        self.steps.append("files stop moving")
        self.fleet.stalled = True

    # The rules

    def check(self, settled):
        for device in self.devices:
            self.check_changes(device)
            revoked = device.swarm.revocations.revoked
            self.expect(self.banned[device] <= revoked, "2: a revoked device is a member again")
            self.banned[device] = revoked & self.revoked
            has_keys = revoked & device.swarm.revocations.kept
            self.expect(
                not has_keys or any(device.swarm.faults()), "2: a key is out, with no fault"
            )
            if settled and ledger(device).current:
                self.check_rollout(device)

    def check_changes(self, device):
        heard, entries = heard_by(device), by_key(ledger(device).current)
        self.expect(self.heard[device] <= heard, "1: a device forgets a change")
        self.heard[device] = heard
        changes = [each for each in self.changes if each.id in heard]
        for change in (each for each in changes if each.confirmed):
            rivals = [each for each in changes if each is not change and each.id not in change.past]
            for key, asked in change.entries.items():
                contested = any(key in each.entries or key in each.summary for each in rivals)
                # What a stage changed is the last of its key's entries.
                stands = entries[key][-1:] == asked[-1:]
                self.expect(contested or stands, "1: a confirmed change is lost")

    def check_rollout(self, device):
        plan = ledger(device).current.plan(device.peer_id, device.labels)
        usable = {key: value for key, value in plan.settings.items() if key != UNUSABLE}
        self.expect(device.layer.settings == usable, "4: a setting waits for something else")
        differs = UNUSABLE in plan.settings
        if device.model:
            differs |= bool(plan.model) != bool(device.layer.model)
            self.expect(plan.model or not device.layer.model, "4: a model is not taken back")
            differs |= self.check_specialist(device, plan)
        faults = list(rollout_faults(device.services.rollout.state()))
        self.expect(faults or not differs, "5: a device differs from the manifest, with no fault")

    def check_specialist(self, device, plan):
        """Returns whether the device lacks it."""
        wanted = next((each.version for each in plan.specialists), None)
        held = next((each.card.version for each in device.store.held.values()), None)
        recent = self.served[device] & set(self.published[-VERSIONS_KEPT:])
        self.expect(wanted in (None, held) or not (held and plan.restored), "4: a rollback waits")
        self.expect(wanted or not held, "4: a specialist that was removed is served")
        if wanted in recent and wanted != held:
            self.expect(False, f"4: going back fails{' on a full disk' * device.full}")
        kept = {path.read_text() for path in device.home.fleet_files.glob("*/data")}
        versions = {f"orders {version}" for version in recent}
        overruled = any(each.lost for each in ledger(device).current.history)
        self.expect(overruled or versions <= kept, "4: a recent version is gone from the device")
        self.served[device].add(held)
        return wanted != held

    def check_agreement(self):
        hub = self.fleet.hub
        for device in hub.neighbours:
            same = by_key(ledger(device).current) == by_key(ledger(hub).current)
            self.expect(same, "1: neighbours run different manifests")
            same = device.swarm.revocations.revoked == hub.swarm.revocations.revoked
            self.expect(same, "2: neighbours shut out different devices")


async def _run(seed, folder, now):
    async with trio.open_nursery() as nursery:
        sequence = Sequence(seed, folder, nursery, now)
        await sequence.run()
        nursery.cancel_scope.cancel()
    return sequence.broken


def broken_rules(seeds):
    """Yields the seed, the rule and the steps each time that a sequence breaks one."""
    with stand_ins() as now, patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True):
        for seed in seeds:
            random = Random(seed)  # for the order of tasks, and for ids, whose hashes break ties
            with (
                tempfile.TemporaryDirectory() as folder,
                patch("trio._core._run._r", random),
                patch("secrets.token_bytes", random.randbytes),
                patch("nacl.utils.random", random.randbytes),
            ):
                clock = trio.testing.MockClock(autojump_threshold=0)
                try:
                    broken = trio.run(_run, seed, Path(folder), now, clock=clock)
                except BaseException as error:
                    error.add_note(f"The seed was {seed}.")
                    raise
            for rule, steps in broken.items():
                yield seed, rule, steps


def main(sequences=10_000, first=0):
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("critical"))
    found = defaultdict(list)
    for seed, rule, steps in broken_rules(range(first, first + sequences)):
        found[rule].append((len(steps), seed, steps))
    for rule, runs in sorted(found.items()):
        _, seed, steps = min(runs)
        print(f"Rule {rule}: {len(runs)} sequences. The shortest has the seed {seed}:")
        print(*(f"    {step}" for step in steps), sep="\n")
    broken = len({seed for runs in found.values() for _, seed, _ in runs})
    print(f"{sequences:,} sequences, {broken} broke a rule; {time.process_time():.0f} s of CPU")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
