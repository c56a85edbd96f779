"""`kill -9` at random moments of starting, learning, sync and promotion.

    python -m tests.stress.crash_recovery [KILLS] [SEED]

The node must start every time, with its identity, its policy, and all but `vtg.flush_s` of what it
had learned. 200 kills take about 25 minutes.
"""

import re
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import httpx2

from gnusnode.inference.policy import store
from gnusnode.inference.policy.weights import Policy
from tests.support.daemons import LOOPBACK, Daemon
from tests.support.traffic import new_key, prompt

FLUSH_S = 0.5
WRITE_S = 0.25  # for a flush that has begun to end
LONGEST_START_S, LONGEST_LIFE_S = 3, 8
SETTINGS = {
    "vtg.flush_s": FLUSH_S,
    "vtg.budget_mb": 1,  # so that checkpoints and eviction come soon
    "vtg.share_after": 1,
    "policy.start": "fixed",
    "policy.generation_s": 1,
    "policy.cpu_share": 1,
}


def work_until_killed(node, peer, random):
    """Each status that it gave, with how long before the kill."""
    life_s, began, seen = random.uniform(0, LONGEST_LIFE_S), time.monotonic(), []
    killer = threading.Timer(life_s, node.kill)
    killer.start()
    with suppress(httpx2.TransportError):
        while True:
            (peer if random.random() < 0.2 else node).chat(prompt(random), max_tokens=12)
            seen.append((node.status(), began + life_s - time.monotonic()))
            time.sleep(0.1)  # It syncs and promotes only while idle.
    killer.join()
    assert node.process.returncode == -9, f"it died by itself:\n{node.log}"
    return seen


def restart(node, peer_id, answers):
    policy = store.load(node.home, Policy.of("fixed"))[0].active.hash
    status = node.start().status()
    assert not list(node.home.rglob("*.damaged")), node.log
    assert (status["peer_id"], status["policy"]["hash"]) == (peer_id, policy)
    assert status["vtg"]["answers"] >= answers, f"{status['vtg']['answers']} of {answers} answers"
    return status


def torment(node, peer, kills, random):
    status, counts = node.status(), Counter()
    for _ in range(kills):
        seen = work_until_killed(node, peer, random)
        due = [status, *(each for each, ago_s in seen if ago_s > FLUSH_S + WRITE_S)][-1]
        counts["lives that synced"] += any(
            each["vtg"]["heard_edges"] != status["vtg"]["heard_edges"] for each, _ in seen
        )
        if random.random() < 0.2:
            node.start(wait=False)
            time.sleep(random.uniform(0, LONGEST_START_S))
            node.kill()
            counts["more kills while starting"] += 1
        status = restart(node, status["peer_id"], due["vtg"]["answers"])
    counts["promotions"] = node.log.count("policy promoted")
    counts["answers kept"] = status["vtg"]["answers"]
    return counts


def bugs(daemon):
    """Each error that it logged, with the lines of its traceback."""
    return "".join(re.findall(r"(?m)^\S+ \[error.*\n(?:\D.*\n)*", daemon.log))


def main(kills=200, seed=0):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        settings = SETTINGS | {"swarm.key_file": new_key(folder)}
        with (
            Daemon(folder / "peer", settings, "--listen", LOOPBACK) as peer,
            Daemon(folder / "node", settings, "--bootstrap", peer.address) as node,
        ):
            try:
                counts = torment(node, peer, kills, Random(seed))
                assert not (bugs(node) or bugs(peer))
            except AssertionError as failure:
                failure.add_note(f"The node logged:\n{bugs(node)}\nIts peer:\n{bugs(peer)}")
                raise
    print(f"It outlived {kills} kills, with seed {seed}: {dict(counts)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
