"""Peers send signed, wrong fragments. Answers must not change, and speed must be 0.95x a lone
node's when half the peers lie.

    python -m tests.stress.bad_fragments --warm extract.warm.jsonl --ask extract.test.jsonl

The liars hold the key and know the very requests that will be asked, so they can claim a wrong
token, with high counts, at every state that the node will look up. They cost it part of its first
answer, so ask at least ten requests of each family.
"""

from random import Random

import trio

from gnusnode.base.logs import configure_logs
from gnusnode.inference.vtg.edges import ALL_CONVERSATIONS, COPIED
from gnusnode.swarm.sync.service import SyncService
from tests.support.graph_rig import TENANTS, rig_for, serve, settle, show
from tests.support.hosts import hosts_in


def corrupt(edges):
    """Swap each token for another that the model also uses, so that grammars allow many."""
    tokens = sorted(set(edges["token"].tolist()))
    Random(1).shuffle(tokens)
    wrong = dict(zip(tokens, tokens[1:] + tokens[:1], strict=True))
    edges["token"] = [wrong[token] for token in edges["token"].tolist()]
    edges["accepts"], edges["rejects"], edges["conversations"] = 1000, 0, ALL_CONVERSATIONS


async def visit(rig, node, sources):
    """Peers with copies of these nodes' graphs join, give what they have, and leave."""
    async with hosts_in(rig.folder) as hosts:
        for index, source in enumerate(sources):
            name = f"{node.home.name}-peer{index}"
            swarm = hosts.build(name, tenants=TENANTS, settings={"bootstrap": (node.address,)})
            original, graph = rig.graph(source), rig.graph(name)
            shared = graph._key("default")._replace(shared=True)
            edges = original._local.table(shared).edges()
            edges = edges[edges["token"] != COPIED]
            if source == "knowing":
                corrupt(edges)
            graph._local.table(shared).merge(edges)
            await hosts.nursery.start(SyncService(swarm.network, graph).run)
            await hosts.run(swarm)
        await trio.to_thread.run_sync(settle, [node], 6)


def main():
    configure_logs("error")
    with rig_for(__doc__) as rig:
        with rig.node("honest") as node:
            serve(node, rig.warm)
        with rig.node("lone") as node:
            lone = {False: rig.measure(node)}
        with rig.node("knowing") as node:
            lone[True] = rig.measure(node, learn=True)
        crowds = {"half": ["honest", "knowing"] * 2, "all": ["knowing"] * 4}
        worst = 1.0
        for share, sources in crowds.items():
            for learn, (priced, wall, answers) in lone.items():
                with rig.node(f"{share}-{learn}") as node:
                    trio.run(visit, rig, node, sources)
                    assert node.status()["vtg"]["fragments"] >= len(sources)
                    among, among_wall, said = rig.measure(node, learn)
                    caught = node.status()["vtg"]["quarantined"]
                assert said == answers, "the answers changed"
                speeds = {name: priced[name] / among[name] for name in priced}
                print(f"With {share} of 4 peers lying and learn={learn}, {caught} suspended.")
                show("  Speed against a lone node, modelled", speeds, ".2f")
                show(
                    "  By the clock", {name: wall[name] / among_wall[name] for name in wall}, ".2f"
                )
                if share == "half":
                    worst = min(worst, *speeds.values())
        assert worst >= 0.95, f"with half the peers lying the speed is {worst:.2f}x"


if __name__ == "__main__":
    main()
