"""Turning this node's own edges into fragments. No I/O.

An edge stays in the bucket where it first went, and new edges fill the first buckets with room.
So news changes one small fragment, and the others are issued again only once they are stale.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gnusnode.vtg.edges import ALL_WITNESSES, EDGES, Edges, settled, witnessed, worth
from gnusnode.vtg.graph import Graph
from gnusnode.vtg.peers.fragment import (
    MAX_BUCKETS,
    MAX_EDGES,
    SHARED_EDGES,
    Fragment,
    FragmentLabel,
    digest_of,
)
from gnusnode.vtg.table import BLOCKS

MAX_FAMILIES = 64
# A bucket is issued again for this many new edges (fewer while it is small), or once this share
# of it is stale: gone, or with counts that have doubled or halved.
NEWS, STALE = 16, 1 / 3
SETTLED = 16  # peers cap what they believe, so counts that grow beyond this are no news

_NONE = np.empty(0, SHARED_EDGES)


def best_by_family(edges: Edges, most: int) -> dict[int, Edges]:
    """At most `most` edges as peers get them, each family's best first."""
    edges = edges[np.argsort(-worth(edges), kind="stable")[:most]]
    families, counts = np.unique(edges["family"], return_counts=True)
    return {
        family: _shared(edges[edges["family"] == family][: MAX_BUCKETS * MAX_EDGES])
        for family in families[np.argsort(-counts, kind="stable")[:MAX_FAMILIES]].tolist()
    }


def revise(issued: Mapping[int, Edges], edges: Edges) -> Iterator[tuple[int, Edges]]:
    """The buckets of a family to issue again, given what they hold and what they should."""
    keys = _keys(edges)
    order = np.argsort(keys)
    found = {bucket: _find(_keys(old), keys, order) for bucket, old in issued.items()}
    fresh = np.ones(len(edges), bool)
    for rows in found.values():
        fresh[rows[rows >= 0]] = False
    news = edges[fresh]
    for bucket in range(MAX_BUCKETS):
        if bucket not in issued and not len(news):
            continue
        old, rows = issued.get(bucket, _NONE), found.get(bucket, order[:0])
        kept = edges[rows[rows >= 0]]
        stale = len(old) - len(kept) + np.count_nonzero(_drifted(old[rows >= 0], kept))
        due = stale > STALE * len(old)
        # Room that only stale edges would give up is not worth sending the rest again.
        added = news[: MAX_EDGES - len(kept if due else old)]
        if due or len(added) > min(NEWS - 1, len(old) // 8):
            news = news[len(added) :]
            yield bucket, np.concatenate([kept, added])


def _shared(edges: Edges) -> Edges:
    shared = np.empty(len(edges), SHARED_EDGES)
    for name in ("state", "token", "kind"):
        shared[name] = edges[name]
    scale = np.minimum(60_000 / (edges["accepts"] + edges["rejects"] + 1), 1)
    shared["accepts"] = np.maximum(np.rint(edges["accepts"] * scale), 1)
    shared["rejects"] = np.rint(edges["rejects"] * scale)
    return shared


def _keys(edges: Edges) -> NDArray[np.uint64]:
    return np.asarray(edges["state"] ^ edges["token"])


def _find(
    wanted: NDArray[np.uint64], keys: NDArray[np.uint64], order: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Where each of `wanted` is in `keys`, or -1."""
    if not len(keys):
        return np.full(len(wanted), -1)
    rows = order[np.searchsorted(keys, wanted, sorter=order) % len(keys)]
    return np.where(keys[rows] == wanted, rows, -1)


def _drifted(old: Edges, new: Edges) -> NDArray[np.bool_]:
    def believed(edges: Edges) -> NDArray[np.float64]:
        visits = edges["accepts"].astype(float) + edges["rejects"]
        return np.asarray(edges["accepts"] * np.minimum(SETTLED / visits, 1))

    ratio = believed(new) / believed(old)
    return np.asarray((ratio >= 2) | (ratio <= 1 / 2))


MAX_SHARED_EDGES = 100_000
# Budget for each shared edge, so that a node's own fragments fit their half with room to spare.
_BYTES_PER_EDGE = 80


def issue(
    graph: Graph, tenant: str, sign: Callable[[FragmentLabel], bytes], floor: int
) -> list[Fragment]:
    """Put what is newly shareable into fragments, numbered `floor` or more. It may take a while."""
    holdings = graph.peer_graph.holdings.get(tenant)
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
            label = FragmentLabel(
                *slot, sequence, len(part), len(best), interest.traits, digest_of(part)
            )
            fragments.append(Fragment.of(label, sign(label), part))
    with graph.lock:
        return holdings.merge(fragments)


def restore(graph: Graph, tenant: str, fragments: Iterable[Fragment]) -> None:
    """A node that lost its shard gets back from peers what it once gave them."""
    origin = graph.peer_graph.interest.origin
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
