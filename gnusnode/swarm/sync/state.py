"""The logic of sync. No I/O; the clock and the random source are arguments.

A node pulls: it asks a peer what is new since it last asked, and fetches what it would keep.
A peer that has asked is a follower, and gets a notice when there are new fragments of its model.
So a fragment spreads from neighbour to neighbour, and only as far as nodes want it. For nodes whose
neighbours lack their model there are also gossip announcements, at a rate that does not grow with
the swarm.
"""

import hashlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random

from gnusnode.base.limits import HOUR_S, LruDict, RetryQueue, TokenBucket
from gnusnode.inference.vtg.peers.fragment import Fragment, FragmentLabel
from gnusnode.inference.vtg.peers.fragment_store import FragmentStore
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.sync.messages import (
    MAX_BATCH,
    Delivery,
    Listing,
    ListingRequest,
    Notice,
    Want,
    open_fragment,
)

# Rounds of notices. The first go out at once; a steady flow is batched.
ROUNDS_PER_MINUTE = 16
ROUNDS_PER_HOUR = 240
SAME_ROUND_S = 0.1
ANNOUNCE_S = 60.0  # about one announcement this often in the whole swarm, for a tenant and model
ANNOUNCE_WITHIN_S = 300.0  # of publishing, or not at all
RESPONDERS = 4  # about this many well-connected nodes answer an announcement, to heal partitions
GRACE_S = 3.0  # for the same fragments to arrive through neighbours first


@dataclass
class Follower:
    """A peer that has pulled from this node."""

    model: bytes
    position: int  # up to which it has had a listing or a notice


class SyncState:
    """One tenant's sync: how far it has pulled from each peer, and whom to pull or notify."""

    def __init__(
        self,
        store: FragmentStore,
        tag: bytes,
        intake: TokenBucket,
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self.store, self.tag, self.intake = store, tag, intake
        self.pulls, self.notices = RetryQueue(clock), RetryQueue(clock)
        self.announce_at = math.inf
        self._clock, self._random = clock, random
        self._cursors: LruDict[str, tuple[bytes, int]] = LruDict()
        self._followers: LruDict[str, Follower] = LruDict()
        self._summary = (b"", -1), b""  # a cache: (model, the store's `changes`), and the summary
        self._rounds = [
            TokenBucket(ROUNDS_PER_MINUTE, 60, clock),
            TokenBucket(ROUNDS_PER_HOUR, HOUR_S, clock),
        ]
        self._round_at: float = -math.inf
        self._published_at = -math.inf
        self._announced_at = -math.inf

    @property
    def model(self) -> bytes:
        return self.store.preferences.model or b""

    @property
    def next_send_at(self) -> float:
        return min(self.notices.next_at, self.announce_at)

    def summary(self, model: bytes) -> bytes:
        """Equal on two nodes that hold the same fragments of a model."""
        key = model, self.store.changes  # read first, so that a concurrent merge outdates it
        if self._summary[0] != key:
            labels = b"".join(sorted(self._packed_labels(model, 0)[1]))
            self._summary = key, hashlib.blake2b(labels, digest_size=8).digest()
        return self._summary[1]

    # Pulling from peers.

    def on_join(self, peer: str) -> None:
        self.pulls.drop(peer)
        self.pulls.add(peer)

    def reset_cursors(self) -> None:
        """The node may now want what it skipped, so it asks everyone for everything."""
        for peer in self._cursors:
            self.pulls.add(peer)
        self._cursors.clear()

    def on_notice(self, peer: str, notice: Notice, delay_s: float = 0) -> None:
        if self._shares(notice.model) and notice.summary != self.summary(notice.model):
            self.pulls.add(peer, delay_s)

    def on_announcement(
        self, peer: str, notice: Notice, neighbours: Collection[str], size: int
    ) -> None:
        """An announcement, from anywhere in a swarm of `size` nodes."""
        if not self._shares(notice.model):
            return
        self._announced_at = self._clock()
        if self.announce_at < math.inf:
            stale = self._announced_at > self._published_at + ANNOUNCE_WITHIN_S
            self.announce_at = math.inf if stale else self._next_announcement()
        followers = (self._followers.get(each) for each in neighbours)
        has_source = any(each and each.model in (b"", notice.model) for each in followers)
        if peer not in neighbours and (not has_source or self._random.random() * size < RESPONDERS):
            self.on_notice(peer, notice, GRACE_S * self._random.uniform(has_source, 2))

    def ask(self, peer: str) -> ListingRequest:
        return ListingRequest(
            self.model, self.summary(self.model), *self._cursors.get(peer, (b"", 0))
        )

    def finish(self, peer: str, pull: "Pull") -> None:
        self.pulls.succeeded(peer)
        if pull.deferred_bytes:
            self.pulls.add(peer, max(self.intake.wait_s(pull.deferred_bytes), GRACE_S))
        else:
            self._cursors[peer] = (pull.listing.epoch, pull.listing.position)

    # Serving peers.

    def listing(self, peer: str, ask: ListingRequest) -> Listing:
        since = ask.position if ask.epoch == self.store.epoch else 0
        position, labels = self._packed_labels(ask.model, since)
        self._followers[peer] = Follower(ask.model, position)
        up_to_date = ask.summary == self.summary(ask.model)
        return Listing(self.store.epoch, position, b"" if up_to_date else b"".join(labels))

    def delivery(self, unsent: dict[int, FragmentLabel], want: Want) -> Delivery:
        """`unsent` is the listing by index. A fragment that was replaced since is sent as it is."""
        if len(set(want.places) & unsent.keys()) < len(want.places):
            raise BadPeer("a request for a fragment that was not listed, or was already sent")
        held = [self.store.get(unsent.pop(index).slot) for index in want.places]
        return Delivery(tuple(each.data for each in held if each))

    def queue_notices(self, neighbours: Collection[str]) -> None:
        """Queue a notice for each follower whose model has new fragments."""
        position, labels = self.store.list_since(0)
        latest = {label.model: at for at, label in labels.items()}
        latest[b""] = max(latest.values(), default=0)
        for peer in neighbours:
            follower = self._followers.get(peer)
            if follower and latest.get(follower.model, 0) > follower.position:
                follower.position = position
                self.notices.add(peer, self._next_round() - self._clock())

    def notice(self, peer: str) -> Notice:
        model = self._followers[peer].model if peer in self._followers else self.model
        return Notice(model, self.summary(model))

    def on_publish(self) -> None:
        self._published_at = self._clock()
        self.announce_at = min(self.announce_at, self._next_announcement())

    def announcement(self) -> Notice | None:
        if self._clock() < self.announce_at:
            return None
        self._announced_at, self.announce_at = self._clock(), math.inf
        return Notice(self.model, self.summary(self.model))

    def _next_round(self) -> float:
        if self._clock() > self._round_at + SAME_ROUND_S:
            self._round_at = self._clock() + max(each.wait_s(1) for each in self._rounds)
            for each in self._rounds:
                each.spend(1)
        return self._round_at

    def _next_announcement(self) -> float:
        """A random time, spread widely so that one node's announcement postpones the others'."""
        if self._clock() > self._announced_at + 2 * ANNOUNCE_S:
            return self._clock() + GRACE_S * math.pow(self._random.random(), 0.25)
        return self._clock() + ANNOUNCE_S * (0.5 + math.sqrt(self._random.random()))

    def _shares(self, model: bytes) -> bool:
        return not self.model or model in (b"", self.model)

    def _packed_labels(self, model: bytes, since: int) -> tuple[int, list[bytes]]:
        position, labels = self.store.list_since(since)
        return position, [each.pack() for each in labels.values() if model in (b"", each.model)]


class Pull:
    """One pull, from the listing on: `want`, then `take`, until nothing is wanted."""

    def __init__(self, state: SyncState, listing: Listing) -> None:
        self.listing = listing
        self.deferred_bytes = 0  # wanted, but over the intake limit
        self._state = state
        self._asked: list[FragmentLabel] = []
        state.intake.spend(len(listing.labels))
        try:
            labels = FragmentLabel.unpack_all(listing.labels)
        except ValueError as error:
            raise BadPeer(str(error)) from None
        self._indices = {label: index for index, label in enumerate(labels)}

    def want(self) -> Want:
        wanted = self._state.store.wanted(self._indices)
        self._indices = {label: self._indices[label] for label in wanted}
        self._asked, room = [], self._state.intake.left
        for label in wanted[:MAX_BATCH]:
            if room > 0:
                self._asked.append(label)
                room -= label.size
        self.deferred_bytes = sum(label.size for label in wanted)
        return Want(tuple(self._indices.pop(label) for label in self._asked))

    def take(self, delivery: Delivery) -> list[Fragment]:
        """The fragments that were kept."""
        state = self._state
        state.intake.spend(sum(map(len, delivery.fragments)))
        fragments = [open_fragment(data, state.tag) for data in delivery.fragments]
        if not {each.label.slot for each in fragments} <= {label.slot for label in self._asked}:
            raise BadPeer("a fragment that was not asked for")
        return state.store.merge(fragments)
