"""One hub at its defaults, and devices that only dial out: `python -m tests.stress.hub [DEVICES]`.

The hub is a daemon that starts with the usual 1,024 open files. With `relay` after the number, it
relays too. The 500 devices are real hosts in this process, which sync, report and follow the
manifest, and have no model. All must stay connected, be listed, and take a setting.
"""

import logging
import resource
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import psutil
import structlog
import trio

from gnusnode.base.tenants import read_key
from tests.support.fleet import BareDevice, verdict
from tests.support.hosts import hosts_in
from tests.support.operators import Fleet

AT_ONCE = 50  # devices that start together
SETTLE_S, IDLE_S = 20, 20
MEMORY_MB = 1300  # the systemd unit's MemoryHigh


def quiet():
    """Each command sets up this process's log anew."""
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR))


@asynccontextmanager
async def measured(what, hub):
    process, began = psutil.Process(hub.process.pid), time.monotonic()
    before = sum(process.cpu_times()[:2])
    yield
    cpu_s, memory_mb = sum(process.cpu_times()[:2]) - before, process.memory_info().rss / 1e6
    print(
        f"{what}: {time.monotonic() - began:.1f} s. The hub: {cpu_s:.2f} s of CPU, "
        f"{memory_mb:.0f} MB, {process.num_fds()} open files",
        flush=True,
    )


async def count_until(devices, condition, limit_s):
    with trio.move_on_after(limit_s):
        while not all(map(condition, devices)):  # noqa: ASYNC110
            await trio.sleep(0.25)
    return sum(map(condition, devices))


async def drill(fleet, hub, count):
    address, key = hub.address, read_key(fleet.folder / "swarm.key")
    hub_id, in_thread = address.rpartition("/")[2], trio.to_thread.run_sync

    def has_joined(device):
        has_circuit = bool(device.swarm.addresses) or not hub.settings["swarm.relay"]
        return hub_id in device.swarm.roster.neighbours and has_circuit

    dial_only = {"listen": (), "bootstrap": (address,)}
    async with hosts_in(fleet.folder / "devices") as hosts:
        quiet()
        async with measured("alone", hub):
            await trio.sleep(2)
        async with measured(f"{count} devices join", hub):
            devices = [BareDevice() for _ in range(count)]
            for first in range(0, count, AT_ONCE):
                async with trio.open_nursery() as nursery:
                    for number, device in enumerate(devices[first : first + AT_ONCE], first):
                        nursery.start_soon(
                            partial(device.start, **dial_only), hosts, str(number), key
                        )
                joined = await count_until(devices[: first + AT_ONCE], has_joined, 120)
            await trio.sleep(SETTLE_S)
        left_before = hub.log.count("peer left")
        async with measured("idle", hub):
            await trio.sleep(IDLE_S)
        async with measured("a setting spreads", hub):
            await in_thread(fleet.order, hub, "set", "vtg.half_life=1234")
            quiet()
            wanted = {"vtg.half_life": "1234"}
            took = await count_until(devices, lambda each: each.layer.settings == wanted, 120)
        async with measured("fleet status", hub):
            listed = (await in_thread(hub.http.get, "/gnus/v1/fleet")).json()["devices"]
        current = sum(each["online"] and each["manifest"] == 1 for each in listed)
        links = [each.swarm.roster.neighbours.keys() for each in devices]
        print(f"circuits through the hub: {sum(len(each - {hub_id}) for each in links) // 2}")
        memory_mb = psutil.Process(hub.process.pid).memory_info().rss / 1e6
        met = [
            verdict("not joined", count - joined, 0, "devices"),
            verdict("dropped", hub.log.count("peer left") - left_before, 0, "devices"),
            verdict("off the hub", sum(hub_id not in each for each in links), 0, "devices"),
            verdict("without the setting", count - took, 0, "devices"),
            verdict("not listed as running it", count + 1 - current, 0, "devices"),
            verdict("the hub's faults", len(hub.status()["faults"]), 0, "faults"),
            verdict("the hub's memory", memory_mb, MEMORY_MB, "MB"),
        ]
    return all(met)


def main(count=500, relay=None):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        hub = fleet.start("hub", settings={"swarm.relay": relay == "relay"})
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return trio.run(drill, fleet, hub, int(count))


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
