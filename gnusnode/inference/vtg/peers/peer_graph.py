"""The part of the graph that comes from peers. No I/O."""

import json
import threading
from collections.abc import Iterable, Mapping

from gnusnode.base.limits import LruDict
from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.peers.accuracy import AccuracyChange
from gnusnode.inference.vtg.peers.fragment import SLOT_BYTES, Fragment
from gnusnode.inference.vtg.peers.fragment_store import FetchPreferences, FragmentStore
from gnusnode.inference.vtg.peers.peer_edges import PeerEdges
from gnusnode.inference.vtg.states import short_hash

RECENT_FAMILIES = 64
_NO_EDGES = PeerEdges()


class PeerGraph:
    """Each tenant's fragments, the peer edges built from them, and their origins' accuracy.

    `Graph` holds `lock` around every call that changes anything.
    """

    def __init__(
        self, tenants: Iterable[Tenant], model: bytes | None, budget: int, lock: threading.RLock
    ) -> None:
        self.recent_families: LruDict[int, None] = LruDict(RECENT_FAMILIES)
        self.preferences = FetchPreferences(model, families=self.recent_families)
        self._keys = {
            each.name: short_hash(each.salt) for each in tenants if each.scope != "private"
        }
        share = budget // max(len(self._keys), 1)
        self.stores = {name: FragmentStore(self.preferences, share, lock) for name in self._keys}
        self.prunings = 0  # that made room
        self._peer_edges: dict[str, PeerEdges] = {}
        self._built_from: dict[str, int | None] = {}  # a hash of the labels and weights

    @property
    def size(self) -> int:
        return sum(store.size for store in self.stores.values())

    def peer_edges(self, tenant: str) -> PeerEdges:
        return self._peer_edges.get(tenant, _NO_EDGES)

    def peer_fragments(self, tenant: str) -> list[Fragment]:
        """Those that other nodes signed."""
        origin = self.preferences.origin
        return [each for each in self.stores.get(tenant, ()) if each.label.origin != origin]

    def edge_count(self, tenant: str) -> int:
        """A node with no model builds no peer edges, so it counts those in the fragments."""
        if self.preferences.model is not None:
            return len(self.peer_edges(tenant))
        return sum(each.label.length for each in self.peer_fragments(tenant))

    def stale(self) -> dict[str, tuple[list[Fragment], int]]:
        """The tenants whose peer edges need rebuilding, with their fragments and `inputs`."""
        stale, weight = {}, self.preferences.accuracy.weight
        for tenant in self.stores:
            fragments = self.peer_fragments(tenant)
            inputs = hash(tuple((each.label, weight(each.label.origin)) for each in fragments))
            if self.preferences.model is not None and self._built_from.get(tenant) != inputs:
                stale[tenant] = fragments, inputs
        return stale

    def set_peer_edges(self, tenant: str, peer_edges: PeerEdges, inputs: int) -> None:
        if tenant in self.stores:
            self._peer_edges[tenant], self._built_from[tenant] = peer_edges, inputs

    def audit(
        self, tenant: str, states: list[list[bytes]], tokens: list[int], now: int
    ) -> list[tuple[bytes, AccuracyChange]]:
        """Score each origin's edges against an answer, and return what that changes."""
        accuracy, peer_edges = self.preferences.accuracy, self.peer_edges(tenant)
        changes = [
            (origin, change)
            for origin, score in peer_edges.audit(states, tokens).items()
            if origin not in accuracy.suspended and (change := accuracy.record(origin, *score, now))
        ]
        if any(change in ("suspected", "suspended") for _, change in changes):
            # Rebuilding takes a while, and the next request must not be misled meanwhile.
            self._peer_edges[tenant], self._built_from[tenant] = peer_edges.audit_only(), None
            self.prune()
        return changes

    def prune(self) -> None:
        before = self.size
        for store in self.stores.values():
            store.prune()
        self.prunings += self.size < before

    def close(self, tenant: str) -> None:
        """Drop a tenant's fragments, and neither take nor give any more."""
        if tenant in self.stores:
            self.stores.pop(tenant).close()
        self._peer_edges.pop(tenant, None)

    def dump(self) -> dict[bytes, bytes]:
        accuracy = self.preferences.accuracy
        origins = {
            "origin": self.preferences.origin.hex(),
            "proven": [origin.hex() for origin in accuracy.proven],
            "quarantined": {origin.hex(): until for origin, until in accuracy.suspended.items()},
        }
        return {b"credit": json.dumps(origins).encode()} | {
            self._keys[tenant] + each.data[:SLOT_BYTES]: each.data
            for tenant, store in self.stores.items()
            for each in store
        }

    def restore(self, dumped: Mapping[bytes, bytes]) -> None:
        if b"credit" in dumped:
            origins, accuracy = json.loads(dumped[b"credit"]), self.preferences.accuracy
            self.preferences.origin = bytes.fromhex(origins["origin"])
            accuracy.proven.update((bytes.fromhex(origin), None) for origin in origins["proven"])
            for origin, until in origins["quarantined"].items():
                accuracy.suspended[bytes.fromhex(origin)] = until
        for tenant, store in self.stores.items():
            key = self._keys[tenant]
            store.merge(Fragment.unpack(dumped[name]) for name in dumped if name.startswith(key))
