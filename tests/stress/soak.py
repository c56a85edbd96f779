"""Three nodes under load, two of which keep leaving: `python -m tests.stress.soak [SECONDS]`.

The one that stays is asked more than it has slots for, so it routes to the others, and they are
stopped or killed with its requests in hand. Meanwhile an operator changes settings, publishes
specialists in stages and rolls back. No request may fail, all must end on the last manifest, and
memory, descriptors and disk must be flat over the second half of the run.

The clients rest after each request, so that the run takes about a third of a core.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import psutil

from gnusnode.inference.model.loading import load_model
from gnusnode.inference.model.settings import ModelSettings
from tests.support.daemons import TEST_SETTINGS, gnusnode
from tests.support.fleet import verdict
from tests.support.operators import Fleet, all_reach
from tests.support.specialists import INSTRUCTIONS, random_specialist
from tests.support.traffic import prompt

CLIENTS = 2
SAMPLES = 20
STAY_S = 30, 120  # of a node that keeps leaving
REST, MAX_REST_S = 8, 20  # times as long as the requests took, and at most
ORDER_S = 45  # between the operator's commands
SHORTEST_S = (
    600  # A shorter run hurries the nodes and the operator, so that it too has some of each.
)
SPARE_MB = 20  # The replay log and the journal may still be filling.
SPARE_DESCRIPTORS = 4
BUDGET_MB, RECORDS_MB = 1, 0.25
SPECIALISTS = 12  # files that a home may hold
SETTINGS = TEST_SETTINGS | {
    "engine.slots": 1,
    "swarm.route": "swarm",
    "swarm.serve_others": True,
    "swarm.quota_tokens": 10**9,
    "vtg.budget_mb": BUDGET_MB,
    "vtg.flush_s": 2,
    "vtg.share_after": 1,
}


def ask(node, random):
    """How a request was served. One that fails raises. Half are the specialist's job."""
    system = [{"role": "system", "content": INSTRUCTIONS}] * random.randrange(2)
    return node.chat([*system, {"role": "user", "content": prompt(random)}], max_tokens=12)["gnus"]


def load(node, random, until):
    """The clients ask together, so that the node has more requests than slots."""
    served = []
    with ThreadPoolExecutor(CLIENTS) as pool:
        while (began := time.monotonic()) < until:
            served += pool.map(ask, [node] * CLIENTS, [random] * CLIENTS)
            rest(min(REST * (time.monotonic() - began), MAX_REST_S), until)
    return served


def rest(seconds, until):
    """Whether the run goes on."""
    time.sleep(max(0, min(seconds, until - time.monotonic())))
    return time.monotonic() < until


def churn(nodes, random, pace, until):
    restarts = 0
    while rest(pace * random.uniform(*STAY_S), until):
        node = random.choice(nodes)
        ask(node, random)
        if restarts % 2:
            assert node.stop() == 0, node.log
        else:
            node.kill()
        node.start()
        restarts += 1
    return restarts


def orders(folder):
    model = load_model(ModelSettings(name=SETTINGS["model.name"], threads=1, context=256))
    for version in itertools.count(1):
        specialist = random_specialist(folder, model, version=version)
        yield "publish", specialist, "--label", "canary"
        yield "publish", specialist
        yield "set", f"api.max_tokens={100 + version}", *["--percent=50"] * (version % 2)
        yield ("rollback",)
        if version % 2 == 0:
            yield "publish", "orders", "--remove"
            yield ("rollback",)


def operate(fleet, node, pace, until):
    signed = "--home", node.home, "--operator-key", fleet.operator_key
    count, coming = 0, orders(fleet.folder)
    while rest(pace * ORDER_S, until):
        done = gnusnode("fleet", *next(coming), *signed)
        assert done.returncode == 0, f"{done.args}: {done.stdout}{done.stderr}"
        count += 1
    return count


def disk_mb(node):
    return sum(file.stat().st_size for file in node.home.rglob("*") if file.is_file()) / 1e6


def soak(fleet, steady, others, seconds):
    process, until = psutil.Process(steady.process.pid), time.monotonic() + seconds
    memory, descriptors, pace = [], [], min(1, seconds / SHORTEST_S)
    with ThreadPoolExecutor() as pool:
        requests = pool.submit(load, steady, Random(0), until)
        restarts = pool.submit(churn, others, Random(1), pace, until)
        changes = pool.submit(operate, fleet, steady, pace, until)
        for _ in range(SAMPLES):
            time.sleep(seconds / SAMPLES)
            memory.append(round(process.memory_info().rss / 1e6))
            descriptors.append(process.num_fds())
    served, me = requests.result(), steady.status()["peer_id"]
    routed = sum(each["node"] != me for each in served)
    taught = sum(bool(each.get("specialist")) for each in served)
    print(f"{len(served)} requests, {routed} routed, {taught} for a specialist, none failed")
    print(f"{restarts.result()} restarts, {changes.result()} changes")
    print(f"Memory, MB: {memory}\nDescriptors: {descriptors}")
    all_reach(steady, json.loads(fleet.order(steady, "history", "--json"))["number"], 3)
    return memory, descriptors


def growth(samples):
    """From the middle of the run to its end. The least of a few ignores what is in flight."""
    return min(samples[-3:]) - min(samples[SAMPLES // 2 :][:3])


def main(seconds=1800):
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        with Fleet(Path(name)) as fleet:
            steady = fleet.start("steady", settings=SETTINGS)
            second = fleet.start("second", steady, settings=SETTINGS | {"node.labels": "canary"})
            third = fleet.start("third", steady, settings=SETTINGS)
            memory, descriptors = soak(fleet, steady, [second, third], seconds)
        nodes = steady, second, third
        errors = [line for node in nodes for line in node.log.splitlines() if "[error" in line]
        specialist_mb = (fleet.folder / "orders-1.gguf").stat().st_size / 1e6
        home_mb = round(BUDGET_MB + RECORDS_MB + SPECIALISTS * specialist_mb, 2)
        met = [
            verdict("memory's growth", growth(memory), SPARE_MB, "MB"),
            verdict("descriptors' growth", growth(descriptors), SPARE_DESCRIPTORS, "files"),
            verdict("the largest home", max(map(disk_mb, nodes)), home_mb, "MB"),
            verdict("errors logged", len(errors), 0, "lines"),
        ]
    print(*errors, f"{sum(os.times()[:4]) / (time.monotonic() - began):.2f} cores", sep="\n")
    return all(met)


if __name__ == "__main__":
    sys.exit(not main(*map(float, sys.argv[1:])))
