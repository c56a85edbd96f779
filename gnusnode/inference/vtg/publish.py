"""Turning this node's own edges into fragments. No I/O.

An edge stays in the bucket where it first went, and new edges fill the first buckets with room.
So new edges change one small fragment, and the others are republished only when stale.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.vtg.edges import ALL_CONVERSATIONS, EDGES, Edges, expected_savings, find
from gnusnode.inference.vtg.peers.fragment import (
    FIRST_SEQUENCE,
    MAX_BUCKETS,
    MAX_EDGES,
    SHARED_EDGES,
    Fragment,
    FragmentLabel,
    digest_of,
)
from gnusnode.inference.vtg.peers.fragment_store import FragmentStore

MAX_FAMILIES = 64
MAX_SHARED_EDGES = 100_000
# Budget for each shared edge, so that a node's own fragments fit their half with room to spare.
_BYTES_PER_EDGE = 80
# A bucket is republished for this many new edges (fewer while it is small), or once this share
# of it is stale: gone, or with counts that have doubled or halved.
NEW_EDGES, STALE_SHARE = 16, 1 / 3
COUNTED_VISITS = 16  # peers cap an origin's visits, so growth beyond this changes nothing

_NONE = np.empty(0, SHARED_EDGES)


def new_fragments(
    edges: Edges, store: FragmentStore, sign: Callable[[FragmentLabel], bytes], floor: int
) -> list[Fragment]:
    """What brings this node's fragments in `store` up to `edges`, numbered from `floor` on."""
    origin, model = store.preferences.origin, store.preferences.model
    assert model is not None, "a node with no model has no edges to publish"
    published: dict[int, dict[int, Fragment]] = defaultdict(dict)
    for each in store:
        if each.label.origin == origin:
            published[each.label.family][each.label.bucket] = each
    fragments, traits = [], store.preferences.traits
    most = min(store.budget_bytes // _BYTES_PER_EDGE, MAX_SHARED_EDGES)
    by_family = _best_by_family(edges, most)
    for family in [*by_family, *(published.keys() - by_family.keys())]:
        before, best = published[family], by_family.get(family, _NONE)
        sequences = [each.label.sequence + 1 for each in before.values()]
        sequence = max([FIRST_SEQUENCE + max(floor, 0), *sequences])
        parts = {at: _NONE for at, each in before.items() if store.withdraws(each.label)}
        if len(best):
            standing = {at: each.edges for at, each in before.items() if at not in parts}
            parts.update(_revise(standing, best))
        for bucket, part in parts.items():
            slot = (origin, model, family, bucket)
            label = FragmentLabel(*slot, sequence, len(part), len(best), traits, digest_of(part))
            fragments.append(Fragment.of(label, sign(label), part))
    return fragments


def _best_by_family(edges: Edges, most: int) -> dict[int, Edges]:
    """At most `most` edges as peers get them, each family's best first."""
    edges = edges[np.argsort(-expected_savings(edges), kind="stable")[:most]]
    families, counts = np.unique(edges["family"], return_counts=True)
    return {
        family: _to_wire(edges[edges["family"] == family][: MAX_BUCKETS * MAX_EDGES])
        for family in families[np.argsort(-counts, kind="stable")[:MAX_FAMILIES]].tolist()
    }


def _revise(published: Mapping[int, Edges], edges: Edges) -> Iterator[tuple[int, Edges]]:
    """The buckets of a family to republish, given what they hold and what they should."""
    rows = find(np.concatenate([_NONE, *published.values()]), edges)
    ends = np.cumsum([len(old) for old in published.values()], dtype=int)
    found = dict(zip(published, np.split(rows, ends)[:-1], strict=True))
    fresh = np.ones(len(edges), bool)
    fresh[rows[rows >= 0]] = False
    unpublished = edges[fresh]
    for bucket in range(MAX_BUCKETS):
        if bucket not in published and not len(unpublished):
            continue
        old, rows = published.get(bucket, _NONE), found.get(bucket, rows[:0])
        kept = edges[rows[rows >= 0]]
        stale = len(old) - len(kept) + np.count_nonzero(_drifted(old[rows >= 0], kept))
        due = stale > STALE_SHARE * len(old)
        # Room that only stale edges would give up is not worth sending the rest again.
        added = unpublished[: MAX_EDGES - len(kept if due else old)]
        if due or len(added) > min(NEW_EDGES - 1, len(old) // 8):
            unpublished = unpublished[len(added) :]
            yield bucket, np.concatenate([kept, added])


def _to_wire(edges: Edges) -> Edges:
    shared = np.empty(len(edges), SHARED_EDGES)
    for name in ("state", "token", "kind"):
        shared[name] = edges[name]
    scale = np.minimum(60_000 / (edges["accepts"] + edges["rejects"] + 1), 1)
    shared["accepts"] = np.maximum(np.rint(edges["accepts"] * scale), 1)
    shared["rejects"] = np.rint(edges["rejects"] * scale)
    return shared


def _drifted(old: Edges, new: Edges) -> NDArray[np.bool_]:
    def capped(edges: Edges) -> NDArray[np.float64]:
        visits = edges["accepts"].astype(float) + edges["rejects"]
        return np.asarray(edges["accepts"] * np.minimum(COUNTED_VISITS / visits, 1))

    ratio = capped(new) / capped(old)
    return np.asarray((ratio >= 2) | (ratio <= 1 / 2))


def as_local_edges(fragment: Fragment, now: int) -> Edges:
    """The edges of a fragment that this node once published."""
    edges = np.zeros(fragment.label.length, EDGES)
    for name in ("state", "token", "accepts", "rejects", "kind"):
        edges[name] = fragment.edges[name]
    edges["verified"], edges["conversations"] = now, ALL_CONVERSATIONS
    edges["family"] = fragment.label.family
    return edges
