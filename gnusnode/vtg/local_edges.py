"""What this node verified itself: learning, decay and eviction. No I/O, and no locks.

Time is counted in answers learned. So a wrong clock can neither age the graph nor freeze it, and
a device that was switched off for a month wakes with what it knew.
"""

from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnusnode.vtg.edges import EDGE, Edges, fading, settled, witness, worth
from gnusnode.vtg.states import BoundLevel, family_tag
from gnusnode.vtg.table import BLOCKS, EdgeTable, Visit
from gnusnode.vtg.types import EdgeKind, VerifiedAnswer

# Eviction leaves a block this full, so that it runs seldom.
LOW_WATER = 0.9
_STATE_AND_TOKEN = 12


class TableKey(NamedTuple):
    """Edges of different spaces never meet. Those of an old model or key age out like any."""

    tenant: str
    key: bytes  # a short hash of the tenant's salt
    model: bytes  # a short hash of the model's fingerprint


class Observation(NamedTuple):
    """A token that the model chose freely, and the states before it."""

    states: list[bytes]
    token: int


class LocalEdges:
    def __init__(self, half_life: int) -> None:
        self.half_life = half_life
        self.now = 0
        self.tables: dict[TableKey, EdgeTable] = {}
        self.unsaved: dict[TableKey, dict[bytes, bytes]] = {}  # edges changed since the last flush
        self._next_block = 0

    def __len__(self) -> int:
        return sum(map(len, list(self.tables.values())))

    def table(self, space: TableKey) -> EdgeTable:
        return (
            self.tables[space]
            if space in self.tables
            else self.tables.setdefault(space, EdgeTable())
        )

    def learn(
        self,
        space: TableKey,
        verified: VerifiedAnswer,
        views: list[BoundLevel],
        sightings: list[Observation],
    ) -> None:
        self.now += 1
        table, visit = self.table(space), self._visit(verified)
        unsaved = self.unsaved.setdefault(space, {})
        # A retry that failed again is no correction.
        skipped = None if verified.shareable else EdgeKind.VERIFIER_CORRECTION
        levels = [(int(view.kind), view.depth) for view in views]
        counted: set[tuple[bytes, int]] = set()  # an answer that loops says nothing more for it
        for states, token in sightings:
            grow = verified.promotion >= 1 or _promoted(table, states, token, verified.promotion)
            for state, (kind, depth) in zip(states, levels, strict=True):
                if kind != skipped and (state, token) not in counted and (grow or table.get(state)):
                    counted.add((state, token))
                    edge = table.count(state, token, kind, depth, visit)
                    unsaved[edge[:_STATE_AND_TOKEN]] = edge

    def note(
        self, space: TableKey, verified: VerifiedAnswer, state: bytes, token: int, kind: EdgeKind
    ) -> None:
        edge = self.table(space).count(state, token, kind, 0, self._visit(verified))
        self.unsaved.setdefault(space, {})[edge[:_STATE_AND_TOKEN]] = edge

    def forget(self, tenant: str) -> int:
        spaces = [space for space in list(self.tables) if space.tenant == tenant]
        for space in spaces:
            self.unsaved.pop(space, None)
        return sum(len(self.tables.pop(space)) for space in spaces)

    def evict(self, budget_bytes: float) -> None:
        """Hashes spread edges evenly, so trimming one block at a time keeps each pause short."""
        for _ in range(BLOCKS):
            if len(self) * EDGE.size <= budget_bytes:
                return
            self._trim(self._next_block, int(LOW_WATER * budget_bytes / EDGE.size / BLOCKS))
            self._next_block = (self._next_block + 1) % BLOCKS

    def _visit(self, verified: VerifiedAnswer) -> Visit:
        witnesses = witness(verified.conversation) if verified.shareable else 0
        return Visit(self.now, self.half_life, witnesses, family_tag(verified.topic.family))

    def _trim(self, block: int, room: int) -> None:
        tables = list(self.tables.values())
        parts = [table.block(block) for table in tables]
        edges = np.concatenate(parts)
        if len(edges) <= room:
            return
        keep = np.zeros(len(edges), bool)
        keep[np.argsort(-self._prospects(settled(edges, self.half_life)))[:room]] = True
        masks = np.split(keep, np.cumsum([len(part) for part in parts])[:-1])
        for table, part, mask in zip(tables, parts, masks, strict=True):
            table.replace(block, part[mask])

    def _prospects(self, edges: Edges) -> NDArray[np.float64]:
        """Worth, faded as fast as the shard turns over, so that an old workload makes way."""
        turnover = self.now - float(np.median(edges["verified"]))
        half_life = min(max(turnover, 1), self.half_life)
        return np.asarray(worth(edges) * fading(edges, self.now, half_life))


def _promoted(table: EdgeTable, states: list[bytes], token: int, share: float) -> bool:
    """Whether a position earns new states: the graph foresaw it, or it is among a fixed share."""
    if states[0][-1] < 256 * share:
        return True
    known = next(filter(None, map(table.get, states)), None)
    return known is not None and max(known, key=itemgetter(2))[1] == token
