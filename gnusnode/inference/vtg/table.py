"""Edges packed in memory.

A page is an immutable string of edges, replaced whole, so readers need no lock. The edges of a
state lie together, and the latest verified comes first: its counts add up to the state's visits.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.vtg.edges import (
    COMMON,
    EDGE,
    EDGES,
    MAX_FANOUT,
    Edges,
    group_ranks,
    group_starts,
)
from gnusnode.inference.vtg.types import EdgeKind

PAGES = 1 << 14
BLOCKS = 32  # eviction and writing take the table one block of pages at a time
_BLOCK_PAGES = PAGES // BLOCKS

Row = tuple[Any, ...]  # the fields of `EDGES`. A plain tuple is several times quicker to make


class Visit(NamedTuple):
    """What all the edges of one answer have in common."""

    now: int
    half_life: float
    conversations: int
    family: int


class EdgeTable:
    """The local edges of one tenant and model, as a hash table by state."""

    def __init__(self) -> None:
        self._pages: dict[int, bytes] = {}
        self.by_kind = [0] * len(EdgeKind)
        self.confirmed = [0] * len(EdgeKind)  # tokens that an edge had predicted

    def __len__(self) -> int:
        return sum(self.by_kind)

    def get(self, state: bytes) -> list[Row]:
        page = self._pages.get((state[0] | state[1] << 8) % PAGES, b"")
        first, end = _span(page, state)
        return list(EDGE.iter_unpack(page[first:end])) if end else []

    def count(self, state: bytes, token: int, kind: int, depth: int, visit: Visit) -> bytes:
        """Record that a token followed a state, and return its edge as now stored.

        The state's other edges stay as they are: each one's counts are as of its own `verified`.
        """
        now, half_life, conversations, family = visit
        index = (state[0] | state[1] << 8) % PAGES
        page = self._pages.get(index, b"")
        first, end = _span(page, state)
        accepts = visits = 1.0
        replaced = -1
        if end:
            _, _, old_accepts, old_rejects, visited, _, _, _, _ = EDGE.unpack_from(page, first)
            visits += (old_accepts + old_rejects) * 2 ** ((visited - now) / half_life)
            replaced = page.find(state + token.to_bytes(4, "little"), first, end)
        if replaced >= 0:
            _, _, old_accepts, _, verified, bits, old_family, _, _ = EDGE.unpack_from(
                page, replaced
            )
            accepts += old_accepts * 2 ** ((verified - now) / half_life)
            conversations, family = conversations | bits, family if old_family == family else COMMON
            self.confirmed[kind] += 1
        elif end - first >= MAX_FANOUT * EDGE.size:
            replaced = first + _weakest(page[first:end], visit) * EDGE.size
        else:
            self.by_kind[kind] += 1
        rejects = visits - accepts if visits > accepts else 0.0
        edge = EDGE.pack(state, token, accepts, rejects, now, conversations, family, kind, depth)
        rest = page[first:] if replaced < 0 else page[first:replaced] + page[replaced + EDGE.size :]
        self._pages[index] = page[:first] + edge + rest
        return edge

    def block(self, block: int) -> Edges:
        pages = [self._pages.get(index, b"") for index in _pages_of(block)]
        return np.frombuffer(b"".join(pages), EDGES)

    def edges(self) -> Edges:
        return np.concatenate([self.block(block) for block in range(BLOCKS)])

    def replace(self, block: int, edges: Edges) -> None:
        """`edges` must be in the order of `block`, as after filtering it."""
        for sign, counted in ((-1, self.block(block)), (1, edges)):
            for kind, count in enumerate(np.bincount(counted["kind"]).tolist()):
                self.by_kind[kind] += sign * count
        indices, packed = _pages_of(block), edges.tobytes()
        ends = np.searchsorted(_page_of(edges), indices, side="right") * EDGE.size
        first = 0
        for index, end in zip(indices, ends.tolist(), strict=True):
            if end > first:
                self._pages[index] = packed[first:end]
            else:
                self._pages.pop(index, None)
            first = end

    def merge(self, edges: Edges) -> None:
        """Add edges in any order. Of two versions of one edge, the later verified stays."""
        blocks = _page_of(edges) // _BLOCK_PAGES
        for block in np.flatnonzero(np.bincount(blocks)).tolist():
            new = edges.take(np.flatnonzero(blocks == block))
            self.replace(block, _normalized(_joined(self.block(block), new)))


def _span(page: bytes, state: bytes) -> tuple[int, int]:
    first = page.find(state)
    if first < 0 or first % EDGE.size:
        return 0, 0
    end = first + EDGE.size
    while page.startswith(state, end):
        end += EDGE.size
    return first, end


def _weakest(edges: bytes, visit: Visit) -> int:
    now, half_life = visit[:2]
    strengths = [row[2] * 2 ** ((row[4] - now) / half_life) for row in EDGE.iter_unpack(edges)]
    return strengths.index(min(strengths))


def _pages_of(block: int) -> range:
    return range(block * _BLOCK_PAGES, (block + 1) * _BLOCK_PAGES)


def _page_of(edges: Edges) -> NDArray[np.uint16]:
    return np.asarray(edges["state"].astype(np.uint16) % PAGES)


def _joined(*parts: Edges) -> Edges:
    """Here and with `take`, numpy copies whole edges. Its other ways go field by field."""
    return np.frombuffer(b"".join(part.tobytes() for part in parts), EDGES)


def _normalized(edges: Edges) -> Edges:
    """Deduplicated, and sorted by page. Most states have one edge, and skip `_merged`."""
    by_state = np.argsort(edges["state"])
    first = group_starts(edges["state"][by_state])
    alone = first & np.roll(first, -1)
    edges = _joined(edges.take(by_state[alone]), _merged(edges.take(np.sort(by_state[~alone]))))
    return edges.take(np.argsort(_page_of(edges), kind="stable"))


def _merged(edges: Edges) -> Edges:
    age, visits = ~edges["verified"], edges["accepts"] + edges["rejects"]
    edges = edges.take(np.lexsort((-visits, age, edges["state"])))
    by_token = np.lexsort((edges["token"], edges["state"]))  # stable, so the latest stays first
    latest = by_token[group_starts(edges["state"][by_token], edges["token"][by_token])]
    edges = edges.take(np.sort(latest))
    # Beyond the fan-out, keep the latest and the strongest, as learning does.
    first = group_starts(edges["state"])
    by_strength = np.lexsort((-edges["accepts"], ~first, np.cumsum(first)))
    return edges.take(np.sort(by_strength[group_ranks(first) < MAX_FANOUT]))
