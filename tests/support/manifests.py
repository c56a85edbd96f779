"""Signed manifests, and a simulated fleet that spreads them with the real `Ledger`."""

import heapq
import itertools
import math
from random import Random

from gnusnode.fleet.manifest import changes
from gnusnode.fleet.manifest.document import Authority, Entry
from gnusnode.fleet.manifest.exchange import MANIFEST, ROUNDS, Ledger, Update
from gnusnode.swarm.membership.operators import Operators, lasting_half
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.wire import decode, encode, sign

OPERATOR = Identity(bytes(range(32)))
AUTHORITY = Authority("gnus", Operators(lasting_half(OPERATOR.public_key)))


def signed(manifest, by=OPERATOR, authority=AUTHORITY):
    return sign(by, authority.domain(), manifest, manifest.number)


def after(*heads, slots=2):
    """The manifest that `fleet set engine.slots=SLOTS` makes on a node with these heads."""
    return changes.amend(heads, [Entry("engine.slots", text=str(slots))], f"slots {slots}", 0)


class SimulatedFleet:
    """Nodes with 8 neighbours or more. A lost frame costs a timeout, and ends its conversation."""

    def __init__(self, size, seed, loss):
        self.now, self.random, self.loss, self.sent = 0.0, Random(seed), loss, 0
        self.ledgers = {str(node): Ledger(AUTHORITY, lambda: self.now) for node in range(size)}
        self.links = {}  # of the nodes that are on
        self._events, self._order, self._alarms = [], itertools.count(), {}
        for node in self.ledgers:
            self.switch_on(node)

    def switch_on(self, node):
        """All that it remembers is its heads."""
        stored = [each.envelope for each in self.ledgers[node].heads]
        self.ledgers[node] = Ledger(AUTHORITY, lambda: self.now)
        self.ledgers[node].add(stored)
        self.links[node] = set()
        self._dial(node)

    def switch_off(self, node):
        left = sorted(self.links.pop(node))
        for peer in left:
            self.links[peer].remove(node)
        for peer in left:
            self._dial(peer)

    def submit(self, node, slots):
        heads = [each.manifest for each in self.ledgers[node].heads]
        self.ledgers[node].add([signed(after(*heads, slots=slots))])
        self._changed(node)

    def at(self, delay_s, action, *arguments):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action, arguments))

    def run(self):
        """Until nobody has anything left to say. Returns when the last node learned something."""
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self._changed_at

    def _dial(self, node):
        if (lacking := 8 - len(self.links[node])) > 0:
            others = sorted(self.links.keys() - self.links[node] - {node})
            for peer in self.random.sample(others, min(lacking, len(others))):
                for one, other in (node, peer), (peer, node):
                    self.links[one].add(other)
                    self.ledgers[one].meet(other)
                    self.at(0, self._call_due, one)

    def _changed(self, node):
        self._changed_at = self.now
        for peer in sorted(self.links[node]):
            self.ledgers[node].due.add(peer)
        self.at(0, self._call_due, node)

    def _call_due(self, node):
        while peer := self.ledgers[node].next_call():
            self._send(node, peer, 0, None)
        if (next_at := self.ledgers[node].due.next_at) not in (math.inf, self._alarms.get(node)):
            self._alarms[node] = next_at
            self.at(next_at - self.now + 1e-6, self._call_due, node)

    def _send(self, caller, server, frame, answering):
        sender = server if frame % 2 else caller
        data = encode(self.ledgers[sender].update(answering))
        self.sent += len(data)
        if self.random.random() < self.loss:
            self.at(MANIFEST.timeout_s, self._failed, caller, server)
        else:
            self.at(self.random.uniform(0.02, 0.2), self._receive, caller, server, frame, data)

    def _receive(self, caller, server, frame, data):
        if server not in self.links.get(caller, ()):
            return
        node, peer = (caller, server) if frame % 2 else (server, caller)
        ledger, update = self.ledgers[node], decode(data, Update, MANIFEST.max_bytes)
        if ledger.hear(peer, update):
            self._changed(node)
        if node == caller and (ledger.agrees_with(peer) or frame == 2 * ROUNDS - 1):
            ledger.due.succeeded(peer)
        else:
            self._send(caller, server, frame + 1, update)

    def _failed(self, caller, server):
        if server in self.links.get(caller, ()):
            self.ledgers[caller].due.failed(server)
            self._call_due(caller)


def churning_fleet(size, seed, loss=0.3, churn=0.2):
    """Five changes in ten minutes, the last two at once, while a share of the nodes go off."""
    fleet = SimulatedFleet(size, seed, loss)
    for slots, (node, at_s) in enumerate(
        [("0", 1), ("0", 200), ("1", 400), ("0", 600), ("1", 600)]
    ):
        fleet.at(at_s, fleet.submit, node, slots + 1)
    for node in fleet.random.sample(sorted(fleet.ledgers)[2:], int(size * churn)):
        off_at = fleet.random.uniform(0, 610)
        fleet.at(off_at, fleet.switch_off, node)
        fleet.at(fleet.random.uniform(off_at, 620), fleet.switch_on, node)
    return fleet
