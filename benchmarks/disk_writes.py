"""A day of one request every 10 s, replayed into the shard with the default settings. The bytes
that the process writes must stay under `vtg.daily_write_mb`, and by default under 150 MB.

    python -m benchmarks.disk_writes [TOKENS_AN_ANSWER] [DAILY_WRITE_MB]

No answer resembles another, which is the worst case, and the shard starts full.
"""

import sys
import tempfile
from pathlib import Path
from random import Random

import numpy as np

from gnusnode.base.constants import MB
from gnusnode.base.limits import DAY_S
from gnusnode.inference.vtg.edges import EDGE, EDGES
from gnusnode.inference.vtg.graph import Graph
from gnusnode.inference.vtg.settings import VtgSettings
from tests.support.graphs import FINGERPRINT, TENANTS, noise, verified

GAP_S = 10
USUAL_TOKENS, TARGET_MB = 60, 150


def written():
    """By the kernel's count."""
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["wchar"])


def fill(graph):
    edges = np.zeros(int(graph.stats().budget_bytes * 0.6) // EDGE.size, EDGES)
    edges["state"] = np.random.default_rng(1).integers(2**64, size=len(edges), dtype=np.uint64)
    edges["accepts"] = 1
    graph.add_edges("default", edges)
    graph.flush()


def main(tokens=USUAL_TOKENS, daily_write_mb=VtgSettings().daily_write_mb):  # noqa: B008
    settings, random, now = VtgSettings(daily_write_mb=daily_write_mb), Random(1), 0
    with tempfile.TemporaryDirectory(prefix="gnus-") as folder:
        graph = Graph(Path(folder), settings, FINGERPRINT, TENANTS, clock=lambda: now)
        fill(graph)
        before, counted, put_off = written(), graph.stats().written_bytes, 0
        for now in range(0, DAY_S, GAP_S):
            graph.learn(verified(noise(random, tokens), now))
            if now % settings.flush_s == 0:
                graph.flush()
                put_off += graph.stats().fault is not None
        total, stats = written() - before, graph.stats()
    print(
        f"{DAY_S // GAP_S} answers of {tokens} tokens wrote {total / MB:.0f} MB (the node counted "
        f"{(stats.written_bytes - counted) / MB:.0f}) under a cap of {daily_write_mb:g}. The cap "
        f"put off {put_off} flushes. The file is {stats.bytes / MB:.1f} MB."
    )
    assert total <= daily_write_mb * MB and stats.bytes <= stats.budget_bytes
    assert total <= TARGET_MB * MB or tokens > USUAL_TOKENS


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
