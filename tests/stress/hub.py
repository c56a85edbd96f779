"""One hub at its defaults, and devices that only dial out: `python -m tests.stress.hub [DEVICES]`.

The hub is a daemon that relays, and starts with the usual 1,024 open files. The 500 devices are
real hosts in this process, which sync, report and follow the manifest, and have no model. All must
stay connected, be listed, and take a setting.
"""

import logging
import resource
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import structlog
import trio

from gnusnode.base.tenants import read_key
from tests.support.fleet import BareDevice, verdict
from tests.support.hosts import hosts_in
from tests.support.operators import Fleet

ARRIVALS_PER_S = 10  # about what one process can play
SETTLE_S, IDLE_S = 20, 30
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
    dial_only = {"listen": (), "bootstrap": (address,)}
    async with hosts_in(fleet.folder / "devices") as hosts:
        quiet()
        async with measured("alone", hub):
            await trio.sleep(2)
        async with measured(f"{count} devices join", hub):
            devices = []
            for number in range(count):
                devices.append(await BareDevice().start(hosts, str(number), key, **dial_only))
                await trio.sleep(1 / ARRIVALS_PER_S)
            joined = await count_until(devices, lambda each: each.swarm.addresses != [], 120)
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
            verdict("without a reservation", count - joined, 0, "devices"),
            verdict("dropped", hub.log.count("peer left") - left_before, 0, "devices"),
            verdict("off the hub", sum(hub_id not in each for each in links), 0, "devices"),
            verdict("without the setting", count - took, 0, "devices"),
            verdict("not listed as running it", count + 1 - current, 0, "devices"),
            verdict("the hub's faults", len(hub.status()["faults"]), 0, "faults"),
            verdict("the hub's memory", memory_mb, MEMORY_MB, "MB"),
        ]
    return all(met)


def main(count=500):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with tempfile.TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
        hub = fleet.start("hub", settings={"swarm.relay": True})
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return trio.run(drill, fleet, hub, count)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
