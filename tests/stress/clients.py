"""Sixteen clients at once, a third of whose requests hang up: `python -m tests.stress.clients 600`.

It passes if no request gets a 5xx, equal requests get equal answers through every API, every slot
comes free, and memory and descriptors are flat over the second half of the run.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

from tests.support.apis import APIS, Ask, reply_of
from tests.support.daemons import Daemon, eventually
from tests.support.http_clients import MUSIC, WEATHER, send_only, user

CLIENTS = 16
SPARE_MB = 20  # the shard and the caches may still be filling
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
KINDS = (
    ("Write a few lines about {}.", {}),
    ("Write a few lines about {}.", {"samplers": {"temperature": 1, "seed": 1}}),
    ("Which city is this: the old port of {}?", {"schema": CITY}),
    ("What is the weather in {}?", {"tools": [WEATHER, MUSIC]}),
    ("Summarise: " + "The ferry from {0} was late again. " * 12, {}),
)
PLACES = ("Oslo", "Paris", "Lima", "Accra", "Hanoi", "Perth", "Quito", "Riga")


def run_client(daemon, seed, until, answers):
    chance, counts = random.Random(seed), Counter()
    transport = httpx2.HTTPTransport(uds=str(daemon.socket))
    with httpx2.Client(transport=transport, base_url="http://node", timeout=240) as http:
        while time.monotonic() < until:
            kind, place = chance.randrange(len(KINDS)), chance.choice(PLACES)
            prompt, fields = KINDS[kind]
            fields = {"samplers": {"temperature": 0}, "stream": chance.random() < 0.5} | fields
            body = Ask(user(prompt.format(place)), **fields).body(api := chance.choice(APIS))
            if chance.random() < 1 / 3:
                with send_only(daemon.socket, body, api):
                    time.sleep(chance.uniform(0, 2))
                counts["hung up"] += 1
                continue
            response = http.post(api, json=body)
            counts[response.status_code] += 1
            if response.is_success:
                answers[kind, place].add(reply_of(api, response))
    return counts


def soak(daemon, seconds):
    process, answers = psutil.Process(daemon.process.pid), defaultdict(set)
    idle_files, until, memory = process.num_fds(), time.monotonic() + seconds, []
    with ThreadPoolExecutor(CLIENTS) as pool:
        runs = [pool.submit(run_client, daemon, seed, until, answers) for seed in range(CLIENTS)]
        for _ in range(10):
            time.sleep(seconds / 10)
            memory.append(round(process.memory_info().rss / 1e6))
    counts = sum((run.result() for run in runs), Counter())
    eventually(lambda: not any(daemon.status()["engine"][key] for key in ("running", "queued")), 10)
    daemon.chat("Hello")
    files = process.num_fds()
    print(
        f"Requests: {dict(counts)}\nMemory, MB: {memory}\nDescriptors: {idle_files}, then {files}"
    )
    return {
        "only 200s": set(counts) <= {200, "hung up"},
        "equal requests got equal answers": all(len(seen) == 1 for seen in answers.values()),
        "memory is flat": memory[-1] <= memory[4] + SPARE_MB,
        "descriptors are flat": files < idle_files + CLIENTS / 2,
        "no error was logged": "[error" not in daemon.log,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--model", default="smollm2-135m")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    settings = {"model.name": arguments.model, "model.threads": arguments.threads}
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder) / "home", settings) as daemon:
        checks = soak(daemon, arguments.seconds)
    for name, held in checks.items():
        print("ok  " if held else "FAIL", name)
    return not all(checks.values())


if __name__ == "__main__":
    sys.exit(main())
