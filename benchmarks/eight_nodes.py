"""Eight nodes each serve an eighth of the warm requests. Each must have 80% of the gain of one
node that served them all.

    python -m benchmarks.eight_nodes --warm extract.warm.jsonl --ask extract.test.jsonl
"""

from contextlib import ExitStack

from gnusnode.teaching.examples.example import by_family
from tests.support.graph_rig import rig_for, serve, settle, share_of_gain, show


def main():
    with rig_for(__doc__, nodes=8) as rig, ExitStack() as running:
        with rig.node("all") as alone:
            cold, cold_wall, answers = rig.measure(alone)
        with rig.node("all") as alone:
            serve(alone, rig.warm)
            full, full_wall, _ = rig.measure(alone)
        show("One node's gain, modelled", {name: 1 - full[name] / cold[name] for name in cold})
        show("By the clock", {name: 1 - full_wall[name] / cold_wall[name] for name in cold})
        count, nodes = rig.options.nodes, []
        for index in range(count):
            first = [node.address for node in nodes[:1]]
            nodes.append(running.enter_context(rig.node(f"node{index}", *first)))
        for index, node in enumerate(nodes):
            for cases in by_family(rig.warm).values():
                serve(node, cases[index::count])
        settle(nodes, quiet_s=25)
        worst = 1.0
        for index, node in enumerate(nodes):
            priced, _, said = rig.measure(node)
            assert said == answers, f"node {index} answers differently"
            shares = share_of_gain(cold, full, priced)
            show(f"Node {index}'s share of that gain", shares)
            worst = min(worst, *shares.values())
        assert worst >= 0.8, f"a node has only {worst:.0%} of the gain"


if __name__ == "__main__":
    main()
