"""Real libp2p hosts that join a daemon and give made-up reports, for the status page's fleet."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

import trio

from gnusnode.base.logs import configure_logs
from gnusnode.fleet.status.messages import Report, RolloutState, Tally
from gnusnode.fleet.status.service import FleetStatus
from gnusnode.swarm.p2p.transport import Libp2pTransport
from gnusnode.swarm.protocol.profile import DeviceInfo, Profile
from tests.support.hosts import hosts_in, neighbours, peer_id, until

MARKUP_NAME = "<img src=x onerror=document.title=1>"
FULL_DISK = "The disk is full."


def report_of(number):
    """Every tenth has a full disk, and every third is in Zürich."""
    name = MARKUP_NAME if number == 1 else f"till-{number}"
    return Report(
        DeviceInfo("9.9.9", name, ("north" if number % 3 else "Zürich", "shop")),
        "granite-4.0-350m",
        rollout=RolloutState(7, 7, "current"),
        requests=number * 37 % 1009 * 11,
        errors=number % 4,
        latency_ms=200.0 + number * 53 % 900,
        mean_confidence=0.8 + number % 19 / 100,
        faults=() if number % 10 else (FULL_DISK,),
        answers=Tally(200, 200, number % 9, number % 3, number % 2),
    )


async def _join(hosts, number, key, address):
    report, profile = report_of(number), Profile(model=report_of(number).model)
    swarm = hosts.build(
        f"stand-in-{number}",
        key=key,
        settings={"listen": (), "bootstrap": (address,), "neighbours": 1},
        profile=lambda: profile,
        device=lambda: report.device,
    )
    taught = [{"name": "orders", "version": 3, "tenant": "default", "hash": "0f"}]
    FleetStatus(peer_id(swarm), swarm, lambda: report, lambda: taught)
    await hosts.run(swarm)
    await until(lambda: neighbours(swarm), 120)
    return swarm


@contextmanager
def stand_in_devices(folder, key, address, count, offline):
    """The last `offline` of them join and then stop. They hear no gossip, which would be slow."""
    joined, done = threading.Event(), threading.Event()

    async def live():
        async with hosts_in(folder) as hosts:
            try:
                for number in range(1, count + 1):
                    swarm = await _join(hosts, number, key, address)
                    if number > count - offline:
                        await hosts.stop(swarm)
            finally:
                joined.set()
            await trio.to_thread.run_sync(done.wait)

    configure_logs("error")
    with patch.object(Libp2pTransport, "listen_for"):
        (thread := threading.Thread(target=trio.run, args=(live,))).start()
        try:
            joined.wait()
            yield
        finally:
            done.set()
            thread.join()
