"""Bodies that ask for much work, to every route: `python -m tests.stress.costly_bodies 0 300`.

It passes if no body holds `/health` for a second, outlives its deadline or its client, adds 200 MB
or gets a 500. The arguments are the range of seeds. Run it on a quiet machine.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil

from tests.support.costly_bodies import costly_body
from tests.support.daemons import Daemon

DEADLINE_S = 1.0
HANG_UP_S = 0.5
LIMITS = {"health_s": 1.0, "late_s": 1.0, "overrun_s": 1.0, "added_mb": 200}
KILL_MB, KILL_S = 1000, 8  # past these, the drill ends the daemon and starts another
SETTINGS = {"api.embedding_model": "all-minilm", "tenants.default.keep_feedback": "true"}
TICK_S = 0.05


@dataclass
class Cost:
    """What one body did to the daemon."""

    status: int | str = "killed"
    health_s: float = 0.0
    late_s: float = 0.0  # of the response, after the deadline
    overrun_s: float = 0.0  # of CPU time, after the deadline or the hang-up
    added_mb: float = 0.0

    def faults(self):
        over = [name for name, limit in LIMITS.items() if getattr(self, name) >= limit]
        return over + ["status"] * (self.status in (500, "killed"))


def send(daemon, route, body, patience):
    transport = httpx2.HTTPTransport(uds=str(daemon.socket))
    with httpx2.Client(transport=transport, base_url="http://node", timeout=patience) as http:
        until = time.monotonic() + patience
        with (
            suppress(httpx2.TimeoutException),
            http.stream("POST", route, content=body) as response,
        ):
            if all(time.monotonic() < until for _ in response.iter_raw()):
                return response.status_code
    return "hung up"


def health_wait(daemon):
    started = time.monotonic()
    daemon.http.get("/health")
    return time.monotonic() - started


def measure(daemon, route, body, *, hang_up):
    """Watches until the response has come and the daemon has been idle for a few ticks."""
    process, cost = psutil.Process(daemon.process.pid), Cost()
    before, started = process.memory_info().rss, time.monotonic()
    allowed, idle = HANG_UP_S if hang_up else DEADLINE_S, 0
    with ThreadPoolExecutor(2) as pool:
        sent = pool.submit(send, daemon, route, body, HANG_UP_S if hang_up else 2 * KILL_S)
        health = pool.submit(health_wait, daemon)
        while idle < 5:
            used = sum(process.cpu_times()[:2])
            time.sleep(TICK_S)
            used = sum(process.cpu_times()[:2]) - used
            idle = idle + 1 if sent.done() and used < TICK_S / 4 else 0
            if (late_s := time.monotonic() - started - allowed) > 0:
                cost.overrun_s += used
                cost.late_s = cost.late_s if sent.done() else late_s
            cost.added_mb = max(cost.added_mb, (process.memory_info().rss - before) / 1e6)
            if cost.added_mb > KILL_MB or late_s > KILL_S or daemon.process.poll():
                daemon.kill()
                return cost
            if health.done():
                cost.health_s = max(cost.health_s, health.result())
                health = pool.submit(health_wait, daemon)
        cost.status, cost.health_s = sent.result(), max(cost.health_s, health.result())
    return cost


def warm(daemon):
    """What any traffic would add is not the fault of a body: the KV cache and the checker."""
    daemon.chat("sea " * 1900, max_tokens=1)
    daemon.chat("Hello", response_format={"type": "json_object"}, max_tokens=4)
    daemon.http.post("/v1/embeddings", json={"input": "sea " * 250}).raise_for_status()


def drill(daemon, seeds):
    warm(daemon)
    for seed in seeds:
        hang_up = seed % 4 == 0
        label, route, body = costly_body(seed, {} if hang_up else {"deadline_s": DEADLINE_S})
        cost = measure(daemon, route, body, hang_up=hang_up)
        if cost.faults():
            print(f"FAIL seed {seed}: {route}, {label}: {cost}", flush=True)
        if cost.status == "killed":
            warm(daemon.start())
        yield cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    parser.add_argument("--model", default="smollm2-135m")
    arguments = parser.parse_args()
    settings = SETTINGS | {"model.name": arguments.model}
    with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder) / "home", settings) as daemon:
        costs = list(drill(daemon, range(arguments.first, arguments.end)))
    print("Statuses:", dict(Counter(cost.status for cost in costs)))
    for name, limit in LIMITS.items():
        print(f"Worst {name}: {max(getattr(cost, name) for cost in costs):.2f}, limit {limit}")
    return any(cost.faults() for cost in costs)


if __name__ == "__main__":
    sys.exit(main())
