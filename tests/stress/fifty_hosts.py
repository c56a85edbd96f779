"""Fifty real hosts that join through one address: `python -m tests.stress.fifty_hosts [DRILL...]`.

graph    the bootstrap node is killed, and a new fragment must reach all
fleet    fifty daemons, twenty behind a relay, are listed by `fleet status` and take a setting
"""

import json
import os
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.daemons import eventually, gnusnode
from tests.support.fleet import Worker, everyone_knows, seconds_until, verdict
from tests.support.forked_fleet import forked_fleet
from tests.support.operators import all_reach, setting

HOSTS, PROCESSES, RELAYED = 50, 2, 20


def graph(folder):
    with ExitStack() as stack:
        bootstrap, *workers = (
            stack.enter_context(Worker(f"{folder}/{index}")) for index in range(PROCESSES + 1)
        )
        address = bootstrap.start(1)
        for worker in workers:
            worker.start(HOSTS // PROCESSES, bootstrap=address)

        def degrees():
            return [count for worker in workers for count in worker("neighbours")]

        joined_s = seconds_until(lambda: min(degrees()) >= 8)
        print(f"every host has 8 neighbours or more {joined_s:.1f} s after the last started")
        bootstrap.kill()
        workers[-1]("teach", 1)
        spread_s = seconds_until(everyone_knows(workers, HOSTS, 1))
        print(f"neighbours: {min(degrees())} to {max(degrees())}")
        return verdict(f"a new fragment reaches all {HOSTS}", spread_s, 15, "s")


def traffic(daemon):
    swarm = daemon.status()["swarm"]
    return swarm["bytes_sent"] + swarm["bytes_received"]


def seconds_to_list(asker, offline=()):
    """The whole command, with its start. Every device must be listed by name, and rightly."""
    began = time.monotonic()
    listed = gnusnode("fleet", "status", "--json", "--home", asker.home, check=True).stdout
    seconds = time.monotonic() - began
    online = {each["name"]: each["online"] for each in json.loads(listed)["devices"]}
    assert len(online) == HOSTS and None not in online, online
    assert {name for name in online if not online[name]} == {each.home.name for each in offline}
    return seconds


def time_status(what, asker, offline=()):
    return verdict(f"fleet status, {what}", seconds_to_list(asker, offline), 5, "s")


def time_setting(daemons, operator_key):
    """From the command's start until every device has reloaded. Logs cost the least to watch."""
    van, began = daemons[-1], time.monotonic()
    reloads = {each: each.log.count("ready") for each in daemons}
    order = "fleet", "set", "vtg.half_life=1234", "--operator-key", operator_key
    gnusnode(*order, "--home", van.home, check=True)
    seconds_until(lambda: all(each.log.count("ready") > reloads[each] for each in daemons))
    all_reach(van, 1, HOSTS)
    seconds = time.monotonic() - began
    assert setting(daemons[1], "vtg.half_life")["value"] == 1234
    return verdict(f"a setting is in effect on all {HOSTS}", seconds, 10, "s")


def fleet(folder):
    with forked_fleet(folder, HOSTS - RELAYED - 1, RELAYED) as daemons:
        for van in daemons[-RELAYED:]:
            eventually(lambda van=van: "p2p-circuit" in str(van.status()["addresses"]))
        return measure(daemons, folder / "swarm.operator.key")


def measure(daemons, operator_key):
    hub, till, dead, frozen, *_, van = daemons
    time.sleep(5)  # the last to start are still finding neighbours
    before = [traffic(each) for each in daemons]
    met = [time_status("from behind the relay", van)]
    used = sorted(traffic(each) - was for each, was in zip(daemons, before, strict=True))
    print(f"bytes for a device: {used[HOSTS // 2]:,} the median, {used[-1]:,} the most")
    met += [time_status("from the relay", hub), time_status("from a device with a port", till)]
    met += [time_setting(daemons, operator_key)]

    dead.kill()
    os.kill(frozen.process.pid, signal.SIGSTOP)
    met += [time_status("with one killed and one frozen", van, (dead, frozen))]
    frozen.kill()
    hub.kill()
    # This has no limit, since every device is dialling a new neighbour on this one machine.
    print(f"just after the relay is killed too: {seconds_to_list(van, (dead, frozen, hub)):.2f} s")
    return all(met)


DRILLS = {"graph": graph, "fleet": fleet}


def main(*names):
    met = []
    for name in names or DRILLS:
        with tempfile.TemporaryDirectory() as folder:
            met.append(DRILLS[name](Path(folder)))
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
