"""Three nodes under load, two of which keep leaving: `python -m tests.stress.soak [SECONDS]`.

The one that stays is asked more than it has slots for, so it routes to the others, and they are
stopped or killed with its requests in hand. No request may fail, and memory, descriptors and disk
must be flat over the second half of the run.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import psutil

from tests.support.daemons import LOOPBACK, Daemon
from tests.support.fleet import verdict
from tests.support.traffic import new_key, prompt

CLIENTS = 2
SAMPLES = 20
STAY_S = 5, 30
SPARE_MB = 20  # The replay log and the journal may still be filling.
SPARE_DESCRIPTORS = 4
BUDGET_MB, RECORDS_MB = 1, 0.25
SETTINGS = {
    "engine.slots": 1,
    "swarm.route": "swarm",
    "swarm.serve_others": True,
    "swarm.quota_tokens": 10**9,
    "vtg.budget_mb": BUDGET_MB,
    "vtg.flush_s": 2,
    "vtg.share_after": 1,
}


def ask(node, random, until):
    """Who served each request. One that fails raises."""
    servers = []
    while time.monotonic() < until:
        servers.append(node.chat(prompt(random), max_tokens=12)["gnus"]["node"])
        time.sleep(random.uniform(0, 0.5))  # Nodes sync and learn only while idle.
    return servers


def churn(nodes, random, until):
    restarts = 0
    while True:
        node = random.choice(nodes)
        ask(node, random, min(until, time.monotonic() + random.uniform(*STAY_S)))
        if time.monotonic() >= until:
            return restarts
        if restarts % 2:
            assert node.stop() == 0, node.log
        else:
            node.kill()
        node.start()
        restarts += 1


def disk_mb(node):
    return sum(file.stat().st_size for file in node.home.rglob("*") if file.is_file()) / 1e6


def soak(steady, others, seconds):
    process, until = psutil.Process(steady.process.pid), time.monotonic() + seconds
    memory, descriptors = [], []
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        clients = [pool.submit(ask, steady, Random(seed), until) for seed in range(CLIENTS)]
        restarts = pool.submit(churn, others, Random(CLIENTS), until)
        for _ in range(SAMPLES):
            time.sleep(seconds / SAMPLES)
            memory.append(round(process.memory_info().rss / 1e6))
            descriptors.append(process.num_fds())
    servers = [server for client in clients for server in client.result()]
    routed = len(servers) - servers.count(steady.status()["peer_id"])
    print(f"{len(servers)} requests, {routed} routed, none failed; {restarts.result()} restarts")
    print(f"Memory, MB: {memory}\nDescriptors: {descriptors}")
    return memory, descriptors


def growth(samples):
    """From the middle of the run to its end. The least of a few ignores what is in flight."""
    return min(samples[-3:]) - min(samples[SAMPLES // 2 :][:3])


def main(seconds=1800):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = SETTINGS | {"swarm.key_file": new_key(folder), "swarm.listen": LOOPBACK}
        with (
            Daemon(folder / "steady", settings) as steady,
            Daemon(folder / "second", settings, "--bootstrap", steady.address) as second,
            Daemon(folder / "third", settings, "--bootstrap", steady.address) as third,
        ):
            memory, descriptors = soak(steady, [second, third], seconds)
        nodes = steady, second, third
        errors = [line for node in nodes for line in node.log.splitlines() if "[error" in line]
        met = [
            verdict("memory's growth", growth(memory), SPARE_MB, "MB"),
            verdict("descriptors' growth", growth(descriptors), SPARE_DESCRIPTORS, "files"),
            verdict("the largest home", max(map(disk_mb, nodes)), BUDGET_MB + RECORDS_MB, "MB"),
            verdict("errors logged", len(errors), 0, "lines"),
        ]
    print(*errors, sep="\n", end="")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
