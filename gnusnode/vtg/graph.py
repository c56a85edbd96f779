"""The verified transition graph, as the rest of the node sees it. Any thread may call it."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import trio

from gnusnode.constants import MB
from gnusnode.errors import StorageError
from gnusnode.home import VersionedJsonFile
from gnusnode.tenants import Tenant
from gnusnode.vtg.edges import Edges
from gnusnode.vtg.local_edges import LocalEdges, Observation, TableKey
from gnusnode.vtg.lookup import GraphLookup
from gnusnode.vtg.peers.accuracy import AccuracyChange
from gnusnode.vtg.peers.peer_edges import PeerEdges
from gnusnode.vtg.peers.peer_graph import PeerGraph
from gnusnode.vtg.persistence import CONTENT_SHARE, ShardStore
from gnusnode.vtg.settings import VtgSettings
from gnusnode.vtg.states import BoundLevel, StateHasher, anchor_state, family_tag, short_hash
from gnusnode.vtg.stats import GraphStats, collect_stats
from gnusnode.vtg.types import Anchor, GraphScope, VerifiedAnswer

FRAGMENT_SHARE = 0.25  # of the budget; what fragments leave of it goes to this node's own edges
MAX_LEARNED_TOKENS = 2048  # tokens learned from one answer


class Graph:
    """A node with no model gives no fingerprint: its graph only holds fragments for others."""

    def __init__(
        self,
        folder: Path,
        settings: VtgSettings,
        fingerprint: bytes | None,
        tenants: Mapping[str, Tenant],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Raises `StorageError` for a shard that is unreadable or from a newer version."""
        self.settings, self.tenants = settings, tenants
        self.model = None if fingerprint is None else short_hash(fingerprint)
        self.lock = threading.RLock()  # guards `own` and `commons`; lookups need none
        self.own = LocalEdges(settings.half_life)
        fragment_bytes = int(FRAGMENT_SHARE * settings.budget_mb * MB)
        self.peer_graph = PeerGraph(tenants.values(), self.model, fragment_bytes)
        self.proposed = Counter[int]()
        self.changed: list[Callable[[], None]] = []  # called when there may be more to share
        self.findings: list[Callable[[bytes, AccuracyChange], None]] = []  # about an origin
        self._disk = threading.Lock()
        self._digesting = threading.Lock()
        self._forgotten = VersionedJsonFile(folder / "forgotten.json", version=1)
        for tenant in self.forgotten:
            self.peer_graph.close(tenant)
        self._keeper = ShardStore(folder, settings, (self.own, self.peer_graph), self.lock, clock)
        self._keeper.load()
        self.evict()
        self.digest()

    def space(self, tenant: str) -> TableKey:
        assert self.model is not None, "a graph with no model has no edges of its own"
        return TableKey(tenant, short_hash(self.tenants[tenant].salt), self.model)

    def reader(self, topic: GraphScope, start: int) -> GraphLookup:
        """For one answer, which begins after `start` tokens."""
        space, peer_edges = self.space(topic.tenant), self.peer_graph.peer_edges(topic.tenant)
        return GraphLookup(self._states(topic, start), self.own, space, peer_edges)

    def learn(self, verified: VerifiedAnswer) -> None:
        views, sightings = self._sightings(verified)
        self._audit(verified.topic.tenant, views, sightings)
        with self.lock:
            self.peer_graph.meet(family_tag(verified.topic.family))
            self.own.learn(self.space(verified.topic.tenant), verified, views, sightings)
            self.evict()
        for listener in self.changed:
            listener()

    def audit(self, verified: VerifiedAnswer) -> None:
        """Judge peers' edges by an answer, and keep nothing of it. `learn` does this too."""
        if self.peer_graph.peer_edges(verified.topic.tenant).origins:
            self._audit(verified.topic.tenant, *self._sightings(verified))

    def note(self, verified: VerifiedAnswer, anchor: Anchor, token: int) -> None:
        """Count one thing that followed an anchor in a lesson. Each rejects the others."""
        space = self.space(verified.topic.tenant)
        state = anchor_state(self.tenants[space.tenant].salt, space.model, anchor)
        with self.lock:
            self.own.note(space, verified, state, token, anchor.kind)

    def recall(self, topic: GraphScope, anchor: Anchor) -> list[tuple[int, float, float]]:
        """What was noted under an anchor, here or else by peers: (token, accepts, rejects), best
        first. A peer's token may be any 32-bit number.
        """
        space = self.space(topic.tenant)
        state = anchor_state(self.tenants[topic.tenant].salt, space.model, anchor)
        if rows := self.own.table(space).get(state):
            visits, followers = rows[0][2] + rows[0][3], [(row[1], row[2]) for row in rows]
        else:
            visits, followers = self.peer_graph.peer_edges(topic.tenant).get(state)
        self.proposed[anchor.kind] += bool(followers)
        counts = [(token, accepts, max(visits - accepts, 0)) for token, accepts in followers]
        return sorted(counts, key=lambda count: -count[1])

    def absorb(self, space: TableKey, edges: Edges) -> None:
        """Take edges as this node's own: an import, or its fragments coming back from peers."""
        with self.lock:
            self.own.table(space).absorb(edges)
            self.evict()
            self._keeper.catch_up()

    def add_edges(self, tenant: str, edges: Edges) -> None:
        self.absorb(self.space(tenant), edges)

    def shares(self, tenant: str) -> bool:
        """Whether the node exchanges this tenant's data: it is neither private nor forgotten."""
        return tenant in self.peer_graph.holdings

    @property
    def stored_tenants(self) -> set[str]:
        return {key.tenant for key in list(self.own.tables)} | set(self.forgotten)

    def evict(self) -> None:
        with self.lock:
            self.own.evict(CONTENT_SHARE * self._keeper.budget_bytes - self.peer_graph.size)

    def digest(self) -> None:
        """Bring hearsay up to date with the fragments held. It may take a while."""
        with self._digesting:
            with self.lock:
                due = self.peer_graph.stale()
            for tenant, fragments in due.items():
                peer_edges = PeerEdges(fragments, self.peer_graph.interest.credit.weight)
                with self.lock:
                    self.peer_graph.believe(tenant, peer_edges)

    @property
    def forgotten(self) -> list[str]:
        """Tenants for which the node exchanges no fragments."""
        return list((self._forgotten.read() or {}).get("tenants", []))

    def forget(self, tenant: str, *, refill: bool = False) -> int:
        """Erase a tenant from memory and disk, and return how many edges it had.

        With `refill`, peers may teach it again after the next start. Raises `StorageError`.
        """
        closed = set(self.forgotten) - {tenant} if refill else {*self.forgotten, tenant}
        with self._disk:
            with self.lock:
                erased = self.own.forget(tenant) + len(self.peer_graph.peer_edges(tenant))
                self.peer_graph.close(tenant)
            self._keeper.erase()
            if not self._forgotten.write({"tenants": sorted(closed)}) or self._keeper.fault:
                cause = self._keeper.fault or f"cannot write {self._forgotten.path}"
                raise StorageError(f"{tenant} is forgotten in memory only: {cause}.")
        return erased

    def stats(self) -> GraphStats:
        spaces = [(name, short_hash(each.salt)) for name, each in self.tenants.items()]
        return collect_stats(self.own, self.peer_graph, self._keeper, spaces, self.proposed)

    def flush(self) -> None:
        with self._disk:
            self._keeper.flush()

    def close(self) -> None:
        """Calling it again does no harm."""
        self.flush()
        self.release()

    def release(self) -> None:
        """Let go of the file, and write nothing."""
        with self._disk:
            self._keeper.close()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Flush every `flush_s`, and close when cancelled."""
        try:
            task_status.started()
            while True:
                due = trio.current_time() + self.settings.flush_s
                await trio.to_thread.run_sync(self.flush)
                await trio.to_thread.run_sync(self.digest)
                await trio.sleep_until(due)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self.close)

    def _states(self, topic: GraphScope, start: int) -> StateHasher:
        return StateHasher(
            self.tenants[topic.tenant].salt, self.space(topic.tenant).model, topic, start
        )

    def _sightings(self, verified: VerifiedAnswer) -> tuple[list[BoundLevel], list[Observation]]:
        states, tokens = self._states(verified.topic, verified.start), verified.tokens
        return states.views, [
            Observation(states.before(tokens, position), tokens[position])
            for position in range(verified.start, len(tokens))[:MAX_LEARNED_TOKENS]
            if position not in verified.forced
        ]

    def _audit(self, tenant: str, views: list[BoundLevel], sightings: list[Observation]) -> None:
        with self.lock:
            findings = self.peer_graph.audit(tenant, views, sightings, self.own.now)
        for finding in findings:
            for listener in self.findings:
                listener(*finding)
