"""A 10 MB shard is fed ten times its budget, then a new workload. It must never exceed its budget
on disk, and must recover 90% of a fresh shard's gain.

    python -m benchmarks.small_shard --warm extract.warm.jsonl --ask extract.test.jsonl

The old workload is made up, since the model would take hours to write it. Half of it recurs, so
that the shard is full of edges that eviction values.
"""

from random import Random

from gnusnode.base.constants import MB
from gnusnode.inference.vtg.edges import EDGE
from tests.support.graph_rig import ask, rig_for, share_of_gain, show
from tests.support.graphs import noise, verified


def flood(graph, budget_bytes):
    """Returns the largest that the file became."""
    random, fed, largest = Random(1), 0, 0
    phrases = [noise(random, 20) for _ in range(budget_bytes // 4000)]
    while fed < 10 * budget_bytes:
        for _ in range(10):
            answer = [
                token for _ in range(5) for token in random.choice(phrases) + noise(random, 20)
            ]
            graph.learn(verified(answer, graph.stats().answers))
        fed += sum(map(len, graph._local.unsaved.values())) * EDGE.size
        graph.flush()
        assert graph.stats().fault is None, graph.stats().fault
        largest = max(largest, graph.stats().bytes)
    graph.close()
    return largest


def main():
    with rig_for(__doc__, budget_mb=10) as rig:
        budget_mb, priced = rig.options.budget_mb, {}
        largest = flood(rig.graph("full", budget_mb=budget_mb, daily_write_mb=1e6), budget_mb * MB)
        with rig.node("cold") as node:
            cold = rig.measure(node)[0]
        for name in ("fresh", "full"):
            with rig.node(name, vtg_budget_mb=budget_mb, vtg_flush_s=1) as node:
                for case in rig.warm:
                    ask(node, case)
                    largest = max(largest, node.status()["vtg"]["bytes"])
                priced[name] = rig.measure(node)[0]
        shares = share_of_gain(cold, priced["fresh"], priced["full"])
        print(f"The file was at most {largest / MB:.2f} of {budget_mb} MB.")
        show(
            "A fresh shard's gain", {name: 1 - priced["fresh"][name] / cold[name] for name in cold}
        )
        show("The full shard's share of it", shares)
        assert largest <= budget_mb * MB and min(shares.values()) >= 0.9


if __name__ == "__main__":
    main()
