"""What this node verified itself: learning, decay and eviction. No I/O, and no locks.

Time is counted in answers learned. So a wrong clock can neither age the graph nor freeze it, and
a device that was switched off for a month has lost nothing.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.vtg.edges import (
    COMMON,
    EDGE,
    Edges,
    conversation_bits,
    decay,
    decayed,
    expected_savings,
)
from gnusnode.inference.vtg.states import BoundLevel, family_tag
from gnusnode.inference.vtg.table import BLOCKS, EdgeTable, Visit
from gnusnode.inference.vtg.types import EdgeKind, VerifiedAnswer

# Eviction leaves a block this full, so that it runs seldom.
LOW_WATER = 0.9
_STATE_AND_TOKEN = 12


class TableKey(NamedTuple):
    """What separates one edge table from another. An old model's or key's edges age out."""

    tenant: str
    key: bytes  # a short hash of the tenant's salt
    model: bytes  # a short hash of the model's fingerprint
    shared: bool = False  # the table is never drafted from, and is all that peers may get


class Observation(NamedTuple):
    """A token that the model chose freely, and the states before it."""

    states: list[bytes]
    token: int


class LocalEdges:
    """The edge tables of every tenant and model, under one budget."""

    def __init__(self, half_life: int) -> None:
        self.half_life = half_life
        self.now = 0
        self.tables: dict[TableKey, EdgeTable] = {}
        self.unsaved: dict[TableKey, dict[bytes, bytes]] = {}  # edges changed since the last flush
        self._next_block = 0

    def __len__(self) -> int:
        return sum(map(len, list(self.tables.values())))

    def table(self, key: TableKey) -> EdgeTable:
        if key in self.tables:
            return self.tables[key]
        return self.tables.setdefault(key, EdgeTable())  # lookups call this with no lock

    def learn(
        self,
        key: TableKey,
        verified: VerifiedAnswer,
        levels: list[BoundLevel],
        observations: list[Observation],
    ) -> None:
        """The caller has counted the answer in `now`."""
        table, visit = self.table(key), self._visit(key, verified)
        unsaved = self.unsaved.setdefault(key, {})
        # A retry that failed again is no correction.
        skipped = None if verified.shareable else EdgeKind.VERIFIER_CORRECTION
        shapes = [(int(level.kind), level.depth) for level in levels]
        counted: set[tuple[bytes, int]] = set()  # once an answer, even if it loops
        for states, token in observations:
            grow = verified.promotion >= 1 or _promoted(table, states, token, verified.promotion)
            for state, (kind, depth) in zip(states, shapes, strict=True):
                if kind != skipped and (state, token) not in counted and (grow or table.get(state)):
                    counted.add((state, token))
                    edge = table.count(state, token, kind, depth, visit)
                    unsaved[edge[:_STATE_AND_TOKEN]] = edge

    def note(
        self, key: TableKey, verified: VerifiedAnswer, state: bytes, token: int, kind: EdgeKind
    ) -> None:
        edge = self.table(key).count(state, token, kind, 0, self._visit(key, verified))
        self.unsaved.setdefault(key, {})[edge[:_STATE_AND_TOKEN]] = edge

    def export(self, key: TableKey) -> Edges:
        """A table's edges, with an age in place of `verified`, since each node has its own time."""
        edges = self.table(key).edges()
        edges["verified"] = self.now - edges["verified"]
        return edges

    def import_(self, key: TableKey, edges: Edges) -> None:
        """Add what `export` gave on any node."""
        when = self.now - edges["verified"].astype(np.int64)
        for count in ("accepts", "rejects"):  # an age beyond this node's clock decays at once
            edges[count] *= np.exp2(np.minimum(when, 0) / self.half_life)
        edges["verified"] = np.maximum(when, 0)
        self.table(key).merge(edges)

    def forget(self, tenant: str) -> int:
        keys = [key for key in list(self.tables) if key.tenant == tenant]
        erased = sum(len(self.tables[key]) for key in keys if not key.shared)
        for key in keys:
            self.unsaved.pop(key, None)
            del self.tables[key]
        return erased

    def evict(self, budget_bytes: float) -> None:
        """Hashes spread edges evenly, so trimming one block at a time keeps each pause short."""
        for _ in range(BLOCKS):
            if len(self) * EDGE.size <= budget_bytes:
                return
            self._trim(self._next_block, int(LOW_WATER * budget_bytes / EDGE.size / BLOCKS))
            self._next_block = (self._next_block + 1) % BLOCKS

    def _visit(self, key: TableKey, verified: VerifiedAnswer) -> Visit:
        conversations = conversation_bits(verified.conversation) if key.shared else 0
        family = family_tag(verified.topic.shared_family) if key.shared else COMMON
        return Visit(self.now, self.half_life, conversations, family)

    def _trim(self, block: int, room: int) -> None:
        tables = list(self.tables.values())
        parts = [table.block(block) for table in tables]
        edges = np.concatenate(parts)
        if len(edges) <= room:
            return
        keep = np.zeros(len(edges), bool)
        keep[np.argsort(-self._priority(decayed(edges, self.half_life)))[:room]] = True
        masks = np.split(keep, np.cumsum([len(part) for part in parts])[:-1])
        for table, part, mask in zip(tables, parts, masks, strict=True):
            table.replace(block, part[mask])

    def _priority(self, edges: Edges) -> NDArray[np.float64]:
        """Expected savings, decayed with the median age as half-life, so old workloads go first."""
        turnover = self.now - float(np.median(edges["verified"]))
        half_life = min(max(turnover, 1), self.half_life)
        return np.asarray(expected_savings(edges) * decay(edges, self.now, half_life))


def _promoted(table: EdgeTable, states: list[bytes], token: int, share: float) -> bool:
    """Whether a position gets new states: the graph predicted it, or it is in a fixed sample."""
    if states[0][-1] < 256 * share:
        return True
    known = next(filter(None, map(table.get, states)), None)
    return known is not None and max(known, key=itemgetter(2))[1] == token
