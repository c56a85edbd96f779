"""A swarm of any size on the real merge and sync logic, with a virtual clock and a bad network."""

import heapq
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from gnusnode.base.limits import HOUR_S, TokenBucket
from gnusnode.inference.vtg.peers.fragment import FIRST_SEQUENCE, FragmentLabel
from gnusnode.inference.vtg.peers.fragment_store import FetchPreferences, FragmentStore
from gnusnode.swarm.protocol.keys import SEAL_OVERHEAD
from gnusnode.swarm.protocol.wire import encode
from gnusnode.swarm.sync.service import ROUND_S
from gnusnode.swarm.sync.state import Pull, SyncState
from tests.support.graphs import MODEL, TAG, identity, random_fragment

BUDGET_BYTES, INTAKE_BYTES = 16_000_000, 40_000_000
STREAM_BYTES, GOSSIP_COPIES = 1000, 6  # opening a stream; how often a mesh delivers one message


class Lost(Exception):
    """A message was dropped, which ends its conversation."""


@dataclass(eq=False)
class Node:
    number: int
    store: FragmentStore
    state: SyncState | None = None  # None while it is down
    links: list["Node"] = field(default_factory=list)
    wakes_at: float = math.inf

    @property
    def name(self):
        return str(self.number)

    @property
    def neighbours(self):
        return [each.name for each in self.links if each.state]


class Simulation:
    def __init__(self, size, seed, *, loss=0.3, replays=0.1, dials=4):
        self.random, self.loss, self.replays = Random(seed), loss, replays
        self.now = 0.0
        self.traffic = Counter()  # bytes in and out, over all nodes
        self.published = []
        self._queue, self._order, self._past_notices = [], itertools.count(), []
        self._authors = [identity(number) for number in range(size)]
        self.nodes = [
            Node(number, FragmentStore(FetchPreferences(MODEL, author.public_key), BUDGET_BYTES))
            for number, author in enumerate(self._authors)
        ]
        for node in self.nodes:
            for other in self.random.sample(self.nodes, dials):
                if other is not node and other not in node.links:
                    node.links.append(other)
                    other.links.append(node)
            self.at(0, self.start, node)

    def at(self, time, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._order), action, arguments))

    def run(self, until):
        while self._queue and self._queue[0][0] <= until:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
        self.now = until

    def start(self, node):
        """As after a restart: the fragments are still there, and all cursors are void."""
        held, node.store = node.store, FragmentStore(node.store.preferences, BUDGET_BYTES)
        node.store.merge(held)
        intake = TokenBucket(INTAKE_BYTES, HOUR_S, self._clock)
        node.state = SyncState(node.store, TAG, intake, self._clock, self.random)
        for other in node.links:
            if other.state:
                node.state.on_join(other.name)
                other.state.on_join(node.name)
                self._wake(other)
        self._wake(node)

    def stop(self, node):
        node.state = None

    def publish(self, node, family):
        held = node.store.get((node.store.preferences.origin, MODEL, family, 0))
        sequence = held.label.sequence + 1 if held else FIRST_SEQUENCE
        author = self._authors[node.number]
        fragment = random_fragment(self.random, author, family, 0, sequence, length=100)
        self.published.append(fragment)
        node.store.merge([fragment])
        if node.state:
            node.state.on_publish()
            self._wake(node)

    def behind(self):
        """The nodes that lack something of what a node that received everything would hold."""
        ideal = FragmentStore(FetchPreferences(MODEL), BUDGET_BYTES)
        ideal.merge(self.published)
        return [
            node
            for node in self.nodes
            if any(node.store.get(each.label.slot) != each for each in ideal)
        ]

    def _clock(self):
        return self.now

    def _wake(self, node, time=0.0):
        time = max(time, self.now + ROUND_S)
        if time < node.wakes_at:
            node.wakes_at = time
            self.at(time, self._act, node)

    def _act(self, node):
        if self.now != node.wakes_at:
            return
        node.wakes_at = math.inf
        if not (state := node.state):
            return
        while peer := state.pulls.take():
            self._call(self._pull, node, self.nodes[int(peer)], state.pulls)
        if self.published and self.random.random() < self.replays:
            self._replay(node)
        state.queue_notices(node.neighbours)
        while peer := state.notices.take():
            self._call(self._notify, node, self.nodes[int(peer)], state.notices)
        if notice := state.announcement():
            self.at(self.now + 0.3, self._gossip, node, notice)
        self._wake(node, min(state.pulls.next_at, state.next_send_at))

    def _call(self, conversation, node, other, queue):
        if not other.state:
            queue.drop(other.name)
            return
        self.traffic["sync"] += 2 * STREAM_BYTES
        try:
            conversation(node, other)
        except Lost:
            queue.failed(other.name)
            if other not in node.links:
                queue.drop(other.name)

    def _carry(self, message):
        self.traffic["sync"] += 2 * (len(encode(message)) + SEAL_OVERHEAD)
        if self.random.random() < self.loss:
            raise Lost
        return message

    def _pull(self, node, other):
        listing = other.state.listing(node.name, self._carry(node.state.ask(other.name)))
        pull = Pull(node.state, self._carry(listing))
        while listing.labels and (want := pull.want()).places:
            unsent = dict(enumerate(FragmentLabel.unpack_all(listing.labels)))
            pull.take(self._carry(other.state.delivery(unsent, self._carry(want))))
        node.state.finish(other.name, pull)

    def _notify(self, node, other):
        notice = self._carry(node.state.notice(other.name))
        other.state.on_notice(node.name, notice)
        self._past_notices.append(notice)
        self._wake(other)
        self._carry(True)
        node.state.notices.succeeded(other.name)

    def _gossip(self, node, notice):
        size = len(encode(notice)) + SEAL_OVERHEAD + 250  # in its envelope, with gossipsub's header
        for other in self.nodes:
            if other is not node and other.state and self.random.random() >= self.loss:
                self.traffic["announcements"] += 2 * GOSSIP_COPIES * size
                other.state.on_announcement(node.name, notice, other.neighbours, len(self.nodes))
                self._wake(other, other.state.pulls.next_at)

    def _replay(self, node):
        """Deliver an old fragment and an old notice again."""
        fragment = self.random.choice(self.published)
        self.traffic["sync"] += len(fragment.data)
        node.store.merge([fragment])
        if self._past_notices and node.neighbours:
            peer = self.random.choice(node.neighbours)
            node.state.on_notice(peer, self.random.choice(self._past_notices))


def busy_swarm(size, seed, seconds=60.0, families=2, churn=0.2, **network):
    """Every node publishes a fragment and then replaces it, and some go down for a while."""
    simulation = Simulation(size, seed, **network)
    random = simulation.random
    for node in simulation.nodes:
        family = 2 * random.randrange(families) + 1
        for _ in range(2):
            simulation.at(random.uniform(1, seconds), simulation.publish, node, family)
        if random.random() < churn:
            down, up = sorted(random.uniform(1, seconds) for _ in range(2))
            simulation.at(down, simulation.stop, node)
            simulation.at(up, simulation.start, node)
    return simulation


def converge(simulation, busy_s=60.0, limit_s=HOUR_S):
    """Run until all nodes agree. Returns how long after the last change that was, or None."""
    simulation.run(busy_s)
    while simulation.behind():
        if simulation.now > busy_s + limit_s:
            return None
        simulation.run(simulation.now + 5)
    return simulation.now - busy_s
