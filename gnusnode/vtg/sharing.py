"""Between a graph's own edges and its own fragments."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from gnusnode.vtg.edges import ALL_WITNESSES, EDGES, Edges, settled, witnessed
from gnusnode.vtg.fragment import Fragment, Label, digest_of
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.issue import best_by_family, revise
from gnusnode.vtg.table import BLOCKS

MAX_SHARED_EDGES = 100_000
# Budget for each shared edge, so that a node's own fragments fit their half with room to spare.
_BYTES_PER_EDGE = 80


def issue(graph: Graph, tenant: str, sign: Callable[[Label], bytes], floor: int) -> list[Fragment]:
    """Put what is newly shareable into fragments, numbered `floor` or more. It may take a while."""
    holdings = graph.commons.holdings.get(tenant)
    if holdings is None or graph.model is None:
        return []
    interest, space = holdings.interest, graph.space(tenant)
    table = graph.own.table(space)
    blocks = (settled(table.block(block), graph.own.half_life) for block in range(BLOCKS))
    edges = np.concatenate([part[witnessed(part, graph.settings.share_after)] for part in blocks])
    issued: dict[int, dict[int, Fragment]] = defaultdict(dict)
    for each in holdings:
        if each.label.origin == interest.origin:
            issued[each.label.family][each.label.bucket] = each
    fragments = []
    most = min(holdings.budget_bytes // _BYTES_PER_EDGE, MAX_SHARED_EDGES)
    for family, best in best_by_family(edges, most).items():
        before = issued[family]
        sequence = max([floor, *(each.label.sequence + 1 for each in before.values())])
        for bucket, part in revise({at: each.edges for at, each in before.items()}, best):
            slot = (interest.origin, space.model, family, bucket)
            label = Label(*slot, sequence, len(part), len(best), interest.traits, digest_of(part))
            fragments.append(Fragment.of(label, sign(label), part))
    with graph.lock:
        return holdings.merge(fragments)


def reclaim(graph: Graph, tenant: str, fragments: Iterable[Fragment]) -> None:
    """A node that lost its shard gets back from peers what it once gave them."""
    origin = graph.commons.interest.origin
    mine = [each for each in fragments if each.label[:2] == (origin, graph.model)]
    if mine:
        edges = np.concatenate([_as_own(each, graph.own.now) for each in mine])
        graph.absorb(graph.space(tenant), edges)


def _as_own(fragment: Fragment, now: int) -> Edges:
    edges = np.zeros(fragment.label.length, EDGES)
    for name in ("state", "token", "accepts", "rejects", "kind"):
        edges[name] = fragment.edges[name]
    edges["verified"], edges["witnesses"], edges["family"] = (
        now,
        ALL_WITNESSES,
        fragment.label.family,
    )
    return edges
