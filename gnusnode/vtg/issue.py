"""Turning this node's own edges into fragments. No I/O.

An edge stays in the bucket where it first went, and new edges fill the first buckets with room.
So news changes one small fragment, and the others are issued again only once they are stale.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gnusnode.vtg.edges import Edges, worth
from gnusnode.vtg.fragment import MAX_BUCKETS, MAX_EDGES, SHARED_EDGES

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
