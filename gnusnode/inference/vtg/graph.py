"""The graph's interface to the rest of the node."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
import trio

from gnusnode.base import failures
from gnusnode.base.constants import MB
from gnusnode.base.errors import StorageError, explained
from gnusnode.base.tenants import Tenant
from gnusnode.inference.vtg.edges import COPIED, Edges, decayed, seen_in
from gnusnode.inference.vtg.forgotten import ForgottenTenants
from gnusnode.inference.vtg.local_edges import LocalEdges, Observation, TableKey
from gnusnode.inference.vtg.lookup import GraphLookup
from gnusnode.inference.vtg.peers.accuracy import AccuracyChange
from gnusnode.inference.vtg.peers.fragment import Fragment, FragmentLabel
from gnusnode.inference.vtg.peers.fragment_store import FragmentStore
from gnusnode.inference.vtg.peers.peer_edges import PeerEdges
from gnusnode.inference.vtg.peers.peer_graph import PeerGraph
from gnusnode.inference.vtg.persistence import CONTENT_SHARE, ShardStore
from gnusnode.inference.vtg.publish import as_local_edges, new_fragments
from gnusnode.inference.vtg.settings import VtgSettings
from gnusnode.inference.vtg.states import (
    BROAD_DEPTH,
    HomeStates,
    SharedStates,
    anchor_state,
    family_tag,
    short_hash,
)
from gnusnode.inference.vtg.stats import GraphStats, collect_stats
from gnusnode.inference.vtg.table import BLOCKS
from gnusnode.inference.vtg.types import Anchor, GraphScope, VerifiedAnswer

FRAGMENT_SHARE = 0.25  # of the budget; what fragments leave of it goes to this node's own edges
MAX_LEARNED_TOKENS = 2048  # tokens learned from one answer

States = TypeVar("States", HomeStates, SharedStates)


class Graph:
    """The verified transition graph: local edges, peers' fragments, and the shard that saves both.

    Any thread may call it. With no fingerprint there is no model, and it only relays fragments.
    """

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
        self._lock = threading.RLock()  # guards `_local` and `_peers`; lookups need none
        self._local = LocalEdges(settings.half_life)
        fragment_bytes = int(FRAGMENT_SHARE * settings.budget_mb * MB)
        self._peers = PeerGraph(tenants.values(), self.model, fragment_bytes, self._lock)
        self.preferences = self._peers.preferences
        self.proposed = Counter[int]()  # by kind of edge
        self.on_learned: list[Callable[[], None]] = []
        self.on_accuracy_change: list[Callable[[bytes, AccuracyChange], None]] = []  # of an origin
        self._disk = threading.Lock()
        self._rebuilding = threading.Lock()
        self._forgotten = ForgottenTenants(folder)
        for tenant in self.forgotten:
            self._peers.close(tenant)
        self._shard = ShardStore(folder, settings, (self._local, self._peers), self._lock, clock)
        self._shard.load()
        with failures.contain("the graph"):
            self.rebuild_peer_edges()

    # Drafting and learning.

    def reader(self, topic: GraphScope, start: int) -> GraphLookup:
        """For one answer, which begins after `start` tokens."""
        peer_edges = self._peers.peer_edges(topic.tenant)
        peers = (self._states(SharedStates, topic, start), peer_edges) if len(peer_edges) else None
        states = self._states(HomeStates, topic, start)
        return GraphLookup(states, self._local, self._key(topic.tenant), peers)

    def learn(self, verified: VerifiedAnswer) -> None:
        """All of the answer is learned for this node. For peers, what it did not copy."""
        topic, tokens = verified.topic, verified.tokens
        key, states = self._key(topic.tenant), self._states(HomeStates, topic, verified.start)
        at_home = [Observation([*states.before(tokens, at)], tokens[at]) for at in _free(verified)]
        shared = self._observe_shared(verified, keep=self._may_share(verified))
        with self._lock:
            self._peers.recent_families[family_tag(topic.shared_family)] = None
            self.preferences.accuracy.end_suspensions(self._local.now)
            self._local.now += 1
            self._local.learn(key, verified, states.levels, at_home)
            if self._may_share(verified):
                self._local.learn(key._replace(shared=True), verified, states.levels, shared)
            self._evict()
        self._announce_learning()

    def audit(self, verified: VerifiedAnswer) -> None:
        """Score peer edges against an answer, and keep nothing of it. `learn` does this too."""
        self._observe_shared(verified, keep=False)

    def note(
        self, verified: VerifiedAnswer, anchor: Anchor, token: int, quotes: range = range(0)
    ) -> None:
        """Count a token under an anchor, in the answer's family: an accept for it, and a reject
        for the others there. `quotes` are the positions that the label and the token come from.
        """
        topic, key = verified.topic, self._key(verified.topic.tenant)
        families = {key: topic.family}
        if self._may_share(verified) and not any(map(verified.is_private, quotes)):
            families[key._replace(shared=True)] = topic.shared_family
        with self._lock:
            for table, family in families.items():
                state = self._anchor_state(topic.tenant, family, anchor)
                self._local.note(table, verified, state, token, anchor.kind)

    def recall(self, topic: GraphScope, anchor: Anchor) -> list[tuple[int, float, float]]:
        """What was noted under an anchor, here or else by peers: (token, accepts, rejects), best
        first. A peer's token may be any 32-bit number.
        """
        key, state = self._key(topic.tenant), self._anchor_state(topic.tenant, topic.family, anchor)
        if rows := self._local.table(key).get(state):
            visits, followers = rows[0][2] + rows[0][3], [(row[1], row[2]) for row in rows]
        else:
            state = self._anchor_state(topic.tenant, topic.shared_family, anchor)
            visits, followers = self._peers.peer_edges(topic.tenant).get(state)
        self.proposed[anchor.kind] += bool(followers)
        counts = [(token, accepts, max(visits - accepts, 0)) for token, accepts in followers]
        return sorted(counts, key=lambda count: -count[1])

    # Sync.

    def shares(self, tenant: str) -> bool:
        """Whether the node exchanges this tenant's data: it is neither private nor forgotten."""
        return tenant in self._peers.stores

    def fragments(self, tenant: str) -> FragmentStore:
        """Of a tenant that it `shares`. `list_since`, `wanted` and `merge` take the lock."""
        return self._peers.stores[tenant]

    def publish(
        self, tenant: str, sign: Callable[[FragmentLabel], bytes], floor: int
    ) -> list[Fragment]:
        """Put newly shareable edges into fragments, numbered from `floor` on. It is slow."""
        if (store := self._peers.stores.get(tenant)) is None or self.model is None:
            return []
        table, settings = self._local.table(self._key(tenant)._replace(shared=True)), self.settings
        blocks = (decayed(table.block(block), settings.half_life) for block in range(BLOCKS))
        edges = np.concatenate([part[seen_in(part, settings.share_after)] for part in blocks])
        # A placeholder's edge only counts the visits on which none of the others was right.
        return store.merge(new_fragments(edges[edges["token"] != COPIED], store, sign, floor))

    def restore(self, tenant: str, fragments: Iterable[Fragment]) -> None:
        """Take back the edges of this node's own fragments, as after the loss of its shard."""
        author = (self.preferences.origin, self.model)
        own = [each for each in fragments if each.label[:2] == author]
        if not own:
            return
        parts = [as_local_edges(each, self._local.now) for each in own]
        with self._lock:
            if not self.shares(tenant):
                return
            store, key = self.fragments(tenant), self._key(tenant)._replace(shared=True)
            standing = [not store.withdraws(each.label) for each in own]
            if any(standing):
                self._local.table(key).merge(np.concatenate([*compress(parts, standing)]))
            self.add_edges(tenant, np.concatenate(parts))
        self._announce_learning()

    def rebuild_peer_edges(self) -> None:
        """After fragments change: make room for them, and rebuild stale peer edges. It is slow."""
        with self._rebuilding:
            with self._lock:
                self._evict()
                stale = self._peers.stale()
            for tenant, (fragments, inputs) in stale.items():
                peer_edges = PeerEdges(fragments, self.preferences.accuracy.weight)
                with self._lock:
                    self._peers.set_peer_edges(tenant, peer_edges, inputs)

    def prune(self) -> None:
        """Drop the fragments of origins that are now blocked."""
        with self._lock:
            self._peers.prune()

    @property
    def prunings(self) -> int:
        """How often dropping an origin has made room for other fragments."""
        return self._peers.prunings

    # Operator commands.

    def add_edges(self, tenant: str, edges: Edges) -> None:
        with self._lock:
            self._local.table(self._key(tenant)).merge(edges)
            self._evict()
            self._shard.require_checkpoint()

    def export(self, tenant: str) -> tuple[dict[bytes, Edges], list[Fragment]]:
        """A tenant's local edges by model, shared or not, and its peers' fragments."""
        owner = (tenant, short_hash(self.tenants[tenant].salt))
        with self._lock:
            tables = list(self._local.tables.items())
            keys = [
                key for key, table in tables if key[:2] == owner and not key.shared and len(table)
            ]
            by_model = {key.model: self._local.export(key) for key in keys}
            return by_model, self._peers.peer_fragments(tenant)

    def import_(self, tenant: str, by_model: dict[bytes, Edges], fragments: list[Fragment]) -> None:
        """Add an `export`. The caller has checked the fragments' signatures."""
        with self._lock:
            for model, edges in by_model.items():
                self._local.import_(self._key(tenant, model), edges)
                self._shard.require_checkpoint()
            if self.shares(tenant):
                self.fragments(tenant).merge(fragments)
        self.rebuild_peer_edges()

    @property
    def stored_tenants(self) -> set[str]:
        return {key.tenant for key in list(self._local.tables)} | set(self.forgotten)

    @property
    def forgotten(self) -> list[str]:
        """Tenants for which the node exchanges no fragments."""
        return self._forgotten.read()

    def forget(self, tenant: str, *, refill: bool = False) -> int:
        """Erase a tenant from memory and disk, and return how many edges it had.

        With `refill`, peers may refill it after the next start. Raises `StorageError`.
        """
        with self._disk:
            with self._lock:
                erased = self._local.forget(tenant) + len(self._peers.peer_edges(tenant))
                self._peers.close(tenant)
            try:
                self._shard.erase()
                (self._forgotten.remove if refill else self._forgotten.add)(tenant)
            except OSError as error:
                raise StorageError(f"{tenant} is forgotten in memory only: {error}.") from None
            self._shard.flush()
        return erased

    def allow_refill(self, tenant: str) -> None:
        """From the next start on. Raises `StorageError`."""
        with self._disk, explained(f"Cannot let peers refill {tenant}"):
            self._forgotten.remove(tenant)

    def drop_fragments(self, tenant: str) -> int:
        """How many peers' fragments went. It syncs no more in this run, or they would be back."""
        with self._lock:
            dropped = len(self._peers.peer_fragments(tenant))
            self._peers.close(tenant)
        self.flush()
        return dropped

    def stats(self) -> GraphStats:
        tenants = [(name, short_hash(each.salt)) for name, each in self.tenants.items()]
        return collect_stats(self._local, self._peers, self._shard, tenants, self.proposed)

    # The shard.

    def flush(self) -> None:
        with self._disk:
            self._shard.flush()

    def close(self) -> None:
        """Calling it again does no harm."""
        with failures.contain("the graph"), self._disk:
            self._shard.flush(last=True)
        self.release()

    def release(self) -> None:
        """Close the file without flushing."""
        with self._disk:
            self._shard.close()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Flush every `flush_s`, and close when cancelled."""
        try:
            task_status.started()
            while True:
                due = trio.current_time() + self.settings.flush_s
                for upkeep in self.flush, self.rebuild_peer_edges:
                    with failures.contain("the graph"):
                        await trio.to_thread.run_sync(upkeep)
                await trio.sleep_until(due)
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self.close)

    def _key(self, tenant: str, model: bytes | None = None) -> TableKey:
        model = model or self.model
        assert model is not None, "a graph with no model has no edges of its own"
        return TableKey(tenant, short_hash(self.tenants[tenant].salt), model)

    def _evict(self) -> None:
        self._local.evict(CONTENT_SHARE * self._shard.budget_bytes - self._peers.size)

    def _may_share(self, verified: VerifiedAnswer) -> bool:
        topic = verified.topic
        return self.shares(topic.tenant) and verified.shareable and topic.text is not None

    def _announce_learning(self) -> None:
        for listener in self.on_learned:
            listener()

    def _states(self, kind: type[States], topic: GraphScope, start: int) -> States:
        return kind(self.tenants[topic.tenant].salt, self._key(topic.tenant).model, topic, start)

    def _anchor_state(self, tenant: str, family: str, anchor: Anchor) -> bytes:
        in_family = Anchor(anchor.kind, f"{family} {anchor.label}")
        return anchor_state(self.tenants[tenant].salt, self._key(tenant).model, in_family)

    def _observe_shared(self, verified: VerifiedAnswer, *, keep: bool) -> list[Observation]:
        """Audit peers' edges, if there are any. Returns what they may learn, if asked to `keep`."""
        audits = bool(self._peers.peer_edges(verified.topic.tenant).origins)
        if not (audits or keep):
            return []
        states = self._states(SharedStates, verified.topic, verified.start)
        tokens, copied = verified.tokens, verified.copied
        before = {at: [*states.before(tokens, at, copied)] for at in _free(verified)}
        if audits:
            self._audit(verified, states, before)
        return [Observation(before[at], COPIED if at in copied else tokens[at]) for at in before]

    def _audit(
        self, verified: VerifiedAnswer, states: SharedStates, before: dict[int, list[bytes]]
    ) -> None:
        """Broad states are left out: an honest peer with another job is often wrong about them."""
        first = verified.start + (0 if states.tells_job else BROAD_DEPTH)
        narrow = [level.depth >= BROAD_DEPTH for level in states.levels]
        positions = [at for at in before if at >= first]
        asked = [[*compress(before[at], narrow)] for at in positions]
        tokens = [verified.tokens[at] for at in positions]
        with self._lock:
            changes = self._peers.audit(verified.topic.tenant, asked, tokens, self._local.now)
        for change in changes:
            for listener in self.on_accuracy_change:
                listener(*change)


def _free(verified: VerifiedAnswer) -> list[int]:
    """The positions that are learned: those where the model had a choice."""
    positions = range(verified.start, len(verified.tokens))[:MAX_LEARNED_TOKENS]
    return [at for at in positions if at not in verified.forced]
