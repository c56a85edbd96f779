"""The logic of sync for one tenant. No I/O; the clock and chance are arguments.

A node pulls: it asks a peer what is new since it last asked, and fetches what it would keep.
Whoever has asked is a follower, and gets a notice when there is news for its model. So a fragment
spreads from neighbour to neighbour, and only as far as nodes want it. Gossip announces as well,
at a rate that does not grow with the swarm, for nodes whose neighbours cannot help them.
"""

import hashlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from random import Random

from gnusnode.limits import HOUR_S, TokenBucket
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.sync.messages import MAX_BATCH, Ask, Delivery, Listing, Notice, Want
from gnusnode.swarm.sync.retry_queue import RetryQueue, remember
from gnusnode.swarm.sync.signing import open_fragment
from gnusnode.vtg.peers.fragment import Fragment, FragmentLabel
from gnusnode.vtg.peers.fragment_store import FragmentStore

# Rounds of notices in a period. News goes out at once, and is batched the longer it keeps coming.
ROUNDS = {60: 16, HOUR_S: 240}
SAME_ROUND_S = 0.1
ANNOUNCE_S = 60.0  # about one announcement this often in the whole swarm, for a tenant and model
STALE_NEWS_S = 300.0  # news that has waited this long for its turn is not announced
STRANGERS = 4  # about this many nodes that have good neighbours answer one, which joins islands
GRACE_S = 3.0  # for the same news to arrive through neighbours first


@dataclass
class Follower:
    model: bytes
    position: int  # what it has been told of


class SyncState:
    def __init__(
        self,
        holdings: FragmentStore,
        tag: bytes,
        intake: TokenBucket,
        clock: Callable[[], float],
        random: Random,
    ) -> None:
        self.holdings, self.tag, self.intake = holdings, tag, intake
        self.pulls, self.notices = RetryQueue(clock), RetryQueue(clock)
        self.announce_at = math.inf
        self._clock, self._random = clock, random
        self._cursors: dict[str, tuple[bytes, int]] = {}
        self._followers: dict[str, Follower] = {}
        self._summaries: dict[bytes, tuple[int, bytes]] = {}
        self._rounds = [TokenBucket(most, period_s, clock) for period_s, most in ROUNDS.items()]
        self._round_at: float = -math.inf
        self._issued_at = -math.inf
        self._announced = -math.inf

    @property
    def model(self) -> bytes:
        return self.holdings.interest.model or b""

    def summary(self, model: bytes) -> bytes:
        """Equal on two nodes that hold the same fragments of a model."""
        changes, summary = self._summaries.get(model, (-1, b""))
        if changes != self.holdings.changes:
            labels = sorted(label.pack() for label in self._labels(model, 0))
            summary = hashlib.blake2b(b"".join(labels), digest_size=8).digest()
            self._summaries = {model: (self.holdings.changes, summary)}
        return summary

    # As the one who pulls.

    def meet(self, peer: str) -> None:
        self.pulls.drop(peer)
        self.pulls.add(peer)

    def reconsider(self) -> None:
        """The node may now want what it passed over, so it asks everyone for everything."""
        for peer in self._cursors:
            self.pulls.add(peer)
        self._cursors.clear()

    def noticed(self, peer: str, notice: Notice, delay_s: float = 0) -> None:
        if self._shares(notice.model) and notice.summary != self.summary(notice.model):
            self.pulls.add(peer, delay_s)

    def overheard(self, peer: str, notice: Notice, neighbours: Collection[str], size: int) -> None:
        """An announcement, from anywhere in a swarm of `size` nodes."""
        if not self._shares(notice.model):
            return
        self._announced = self._clock()
        if self.announce_at < math.inf:
            stale = self._announced > self._issued_at + STALE_NEWS_S
            self.announce_at = math.inf if stale else self._next_turn()
        followers = (self._followers.get(each) for each in neighbours)
        helped = any(each and each.model in (b"", notice.model) for each in followers)
        if peer not in neighbours and (not helped or self._random.random() * size < STRANGERS):
            self.noticed(peer, notice, GRACE_S * self._random.uniform(helped, 2))

    def ask(self, peer: str) -> Ask:
        return Ask(self.model, self.summary(self.model), *self._cursors.get(peer, (b"", 0)))

    def finish(self, peer: str, pull: "Pull") -> None:
        self.pulls.succeeded(peer)
        if pull.lacking:
            self.pulls.add(peer, max(self.intake.wait_s(pull.lacking), GRACE_S))
        else:
            remember(self._cursors, peer, (pull.listing.epoch, pull.listing.position))

    # As the one who is pulled from.

    def listing(self, peer: str, ask: Ask) -> Listing:
        holdings = self.holdings
        remember(self._followers, peer, Follower(ask.model, holdings.position))
        since = ask.position if ask.epoch == holdings.epoch else 0
        labels = [] if ask.summary == self.summary(ask.model) else self._labels(ask.model, since)
        return Listing(holdings.epoch, holdings.position, b"".join(map(FragmentLabel.pack, labels)))

    def delivery(self, unsent: dict[int, FragmentLabel], want: Want) -> Delivery:
        """`unsent` is the listing by place. A fragment that was replaced since is sent as it is."""
        if len(set(want.places) & unsent.keys()) < len(want.places):
            raise BadPeer("a request for a fragment that was not listed, or was already sent")
        held = [self.holdings.get(unsent.pop(place).slot) for place in want.places]
        return Delivery(tuple(each.data for each in held if each))

    def tell(self, neighbours: Collection[str]) -> None:
        """Put on the agenda the followers for whom there is news."""
        latest = {label.model: at for at, label in self.holdings.since(0)}
        latest[b""] = max(latest.values(), default=0)
        for peer in neighbours:
            follower = self._followers.get(peer)
            if follower and latest.get(follower.model, 0) > follower.position:
                follower.position = self.holdings.position
                self.notices.add(peer, self._next_round() - self._clock())

    def notice(self, peer: str) -> Notice:
        model = self._followers[peer].model if peer in self._followers else self.model
        return Notice(model, self.summary(model))

    def issued(self) -> None:
        """This node has made new fragments of its own."""
        self._issued_at = self._clock()
        self.announce_at = min(self.announce_at, self._next_turn())

    def announcement(self) -> Notice | None:
        if self._clock() < self.announce_at:
            return None
        self._announced, self.announce_at = self._clock(), math.inf
        return Notice(self.model, self.summary(self.model))

    def _next_round(self) -> float:
        if self._clock() > self._round_at + SAME_ROUND_S:
            self._round_at = self._clock() + max(each.wait_s(1) for each in self._rounds)
            for each in self._rounds:
                each.spend(1)
        return self._round_at

    def _next_turn(self) -> float:
        """Turns are spread widely, so that whoever goes first is heard before the next would go."""
        if self._clock() > self._announced + 2 * ANNOUNCE_S:
            return self._clock() + GRACE_S * math.pow(self._random.random(), 0.25)
        return self._clock() + ANNOUNCE_S * (0.5 + math.sqrt(self._random.random()))

    def _shares(self, model: bytes) -> bool:
        return not self.model or model in (b"", self.model)

    def _labels(self, model: bytes, since: int) -> list[FragmentLabel]:
        return [label for _, label in self.holdings.since(since) if model in (b"", label.model)]


class Pull:
    """One conversation, from the listing on: `want`, then `take`, until nothing is wanted."""

    def __init__(self, exchange: SyncState, listing: Listing) -> None:
        self.listing = listing
        self.lacking = 0  # bytes that are wanted and that the intake limit put off
        self._exchange = exchange
        self._asked: list[FragmentLabel] = []
        exchange.intake.spend(len(listing.labels))
        try:
            labels = FragmentLabel.unpack_all(listing.labels)
        except ValueError as error:
            raise BadPeer(str(error)) from None
        self._places = {label: place for place, label in enumerate(labels)}

    def want(self) -> Want:
        wanted = self._exchange.holdings.wanted(self._places)
        self._places = {label: self._places[label] for label in wanted}
        self._asked, room = [], self._exchange.intake.left
        for label in wanted[:MAX_BATCH]:
            if room > 0:
                self._asked.append(label)
                room -= label.size
        self.lacking = sum(label.size for label in wanted)
        return Want(tuple(self._places.pop(label) for label in self._asked))

    def take(self, delivery: Delivery) -> list[Fragment]:
        """The fragments that were kept."""
        exchange = self._exchange
        exchange.intake.spend(sum(map(len, delivery.fragments)))
        fragments = [open_fragment(data, exchange.tag) for data in delivery.fragments]
        if not {each.label.slot for each in fragments} <= {label.slot for label in self._asked}:
            raise BadPeer("a fragment that was not asked for")
        return exchange.holdings.merge(fragments)
