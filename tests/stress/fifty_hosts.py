"""Fifty real hosts join through one address. It is killed, and a new fragment must reach all."""

import sys
import tempfile
from contextlib import ExitStack

from tests.support.fleet import Worker, everyone_knows, seconds_until, verdict

PROCESSES, HOSTS_EACH = 2, 25
HOSTS = PROCESSES * HOSTS_EACH


def main():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        bootstrap, *workers = (
            stack.enter_context(Worker(f"{folder}/{index}")) for index in range(PROCESSES + 1)
        )
        address = bootstrap.start(1)
        for worker in workers:
            worker.start(HOSTS_EACH, bootstrap=address)

        def degrees():
            return [count for worker in workers for count in worker("neighbours")]

        joined_s = seconds_until(lambda: min(degrees()) >= 8)
        print(f"every host has 8 neighbours or more {joined_s:.1f} s after the last started")
        bootstrap.kill()
        workers[-1]("teach", 1)
        spread_s = seconds_until(everyone_knows(workers, HOSTS, 1))
        print(f"neighbours: {min(degrees())} to {max(degrees())}")
        return verdict(f"a new fragment reaches all {HOSTS}", spread_s, 15, "s")


if __name__ == "__main__":
    sys.exit(not main())
