"""Both ends of `status/1` and `roster/1`: a breadth-first walk over the swarm's connections.

Each reply names the device's neighbours, and those that have not been asked are then asked through
it. So each device is asked about once, nobody is dialled, and an idle fleet sends nothing.
"""

import math
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace

import trio

from gnusnode.base.limits import MAX_PEERS
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.status import messages
from gnusnode.fleet.status.messages import (
    ROSTER,
    STATUS,
    Query,
    Record,
    Records,
    Report,
    StatusReply,
)
from gnusnode.swarm.membership.roster import PROFILES, Announcement
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.identity import peer_id_of, public_key_of
from gnusnode.swarm.protocol.network import Stream, Unreachable
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, sign, verify

Deliver = Callable[[Envelope, StatusReply], Awaitable[None]]

# Streams are opened this many at a time, or a slow hub would finish none until it had finished all.
BURST, BURST_GAP_S = 16, 0.1

RETRY_S = 1.2  # until a silent device is asked again, by another route if there is one
QUIET_S = 3.0  # with no new reply, after which the rest are taken to be offline
MAX_S = 30.0
MAX_QUERIES = 24  # at once
MAX_ROUTES = 3  # kept for one device

Route = tuple[bytes, ...]


class StatusStreams:
    """Answers queries, and passes them on to neighbours. It never dials, and keeps no state."""

    def __init__(self, network: PeerNetwork, report: Callable[[], Report]) -> None:
        self._network, self._roster, self._report = network, network.roster, report
        network.serve(STATUS, self._answer)
        network.serve(ROSTER, self._list_members)

    def reply(self, nonce: bytes) -> StatusReply:
        roster, neighbours = self._roster, self._roster.neighbours
        lost = sorted(
            (silent_s, public_key_of(peer))
            for peer in roster.members.keys() - neighbours.keys()
            if (silent_s := roster.silent_s(peer)) is not None
        )
        return StatusReply(
            nonce,
            self._report(),
            tuple(public_key_of(peer) for peer in neighbours if self._can_ask(peer)),
            tuple((key, silent_s) for silent_s, key in lost[: messages.MAX_LOST]),
        )

    async def fetch(self, query: Query, deliver: Deliver) -> None:
        """Deliver the replies that come. A device that does not answer holds up no other."""
        if query.route:
            await self._ask(query.route[0], replace(query, route=query.route[1:]), deliver)
            return
        identity = self._network.identity
        if identity.public_key in query.devices:
            reply = self.reply(query.nonce)
            await deliver(sign(identity, messages.DOMAIN, reply), reply)
        neighbours = self._roster.neighbours
        keys = [key for key in dict.fromkeys(query.devices) if peer_id_of(key) in neighbours]
        async with trio.open_nursery() as nursery:
            for number, key in enumerate(keys, 1):
                nursery.start_soon(self._ask, key, Query(query.nonce, (key,)), deliver)
                if number % BURST == 0:
                    await trio.sleep(BURST_GAP_S)

    async def recall(self, peer_id: str, present: Collection[bytes]) -> None:
        """Add to the roster what a neighbour knows of the members that did not answer."""
        with suppress(Unreachable, BadPeer):
            async with self._network.open(peer_id, ROSTER) as stream:
                await stream.send(messages.RosterQuery(tuple(present)[:MAX_PEERS]))
                for _ in range(MAX_PEERS // messages.MAX_RECORDS):
                    if not (records := (await stream.receive(Records)).records):
                        return
                    for record in records:
                        if self._roster.admits(record.announcement.signer):
                            self._adopt(record)

    def _can_ask(self, peer_id: str) -> bool:
        neighbour = self._roster.neighbours.get(peer_id)
        return neighbour is not None and STATUS.name in neighbour.protocols

    async def _ask(self, key: bytes, query: Query, deliver: Deliver) -> None:
        if not self._can_ask(peer_id_of(key)):
            return
        with suppress(Unreachable, BadPeer):
            async with self._network.open(peer_id_of(key), STATUS) as stream:
                await stream.send(query)
                for _ in query.devices:
                    envelope = await stream.receive(Envelope)
                    await deliver(envelope, messages.open_reply(envelope, query))

    async def _answer(self, stream: Stream) -> None:
        sending = trio.Lock()

        async def pass_back(envelope: Envelope, _: StatusReply) -> None:
            async with sending:
                await stream.send(envelope)

        await self.fetch(await stream.receive(Query), pass_back)

    async def _list_members(self, stream: Stream) -> None:
        present, roster = set((await stream.receive(messages.RosterQuery)).present), self._roster
        records = [
            Record(each.envelope, roster.silent_s(peer))
            for peer, each in roster.members.items()
            if each.envelope and each.envelope.key not in present
        ]
        for first in range(0, len(records), messages.MAX_RECORDS):
            await stream.send(Records(tuple(records[first : first + messages.MAX_RECORDS])))
        await stream.send(Records())

    def _adopt(self, record: Record) -> None:
        envelope, held = record.announcement, self._roster.members.get(record.announcement.signer)
        if not (held and held.envelope and held.envelope.sequence >= envelope.sequence):
            domain = self._network.domain(PROFILES)
            announcement = verify(envelope, domain, Announcement, PROFILES.max_bytes)
            self._roster.announce(announcement, envelope)
        if record.silent_s is not None:
            self._roster.hear(envelope.signer, record.silent_s)


@dataclass
class _Pending:
    routes: deque[Route] = field(default_factory=deque)
    asking: set[Route] = field(default_factory=set)
    due: float = -math.inf


class Survey:
    """The replies so far, by public key, and the devices that are yet to answer."""

    def __init__(self, streams: StatusStreams, me: bytes, known: Container[bytes]) -> None:
        """`known` devices are asked however many others a reply has made up."""
        self.replies: dict[bytes, StatusReply] = {}
        self.routes: dict[bytes, Route] = {}  # that each reply came by. One ends with its device
        self._streams, self._me, self._known = streams, me, known
        self._nonce = secrets.token_bytes(messages.NONCE_BYTES)
        self._pending: dict[bytes, _Pending] = {}
        self._queries = trio.CapacityLimiter(MAX_QUERIES)
        self._replied = Wakeup()
        self._replied_at = 0.0

    @property
    def silent(self) -> set[bytes]:
        """Devices that are somebody's neighbour, and did not answer."""
        return set(self._pending)

    async def run(self) -> None:
        self._take(self._me, self._streams.reply(self._nonce), ())
        with trio.move_on_after(MAX_S) as scope:
            async with trio.open_nursery() as nursery:
                while self._pending and trio.current_time() < self._replied_at + QUIET_S:
                    for route, devices in self._due().items():
                        nursery.start_soon(self._ask, route, devices)
                    due = min(each.due for each in self._pending.values())
                    await self._replied.wait_until(min(due, self._replied_at + QUIET_S))
                scope.cancel()

    def _due(self) -> dict[Route, list[bytes]]:
        by_route, now = defaultdict[Route, list[bytes]](list), trio.current_time()
        for key, pending in self._pending.items():
            if pending.due <= now:
                if (route := pending.routes[0]) not in pending.asking:
                    by_route[route].append(key)
                    pending.asking.add(route)
                pending.routes.rotate(-1)
                pending.due = now + RETRY_S
        return by_route

    async def _ask(self, route: Route, devices: list[bytes]) -> None:
        async def take(envelope: Envelope, reply: StatusReply) -> None:
            if self._pending.pop(envelope.key, None):
                self._take(envelope.key, reply, (*route, envelope.key))

        async with self._queries:
            if unanswered := tuple(key for key in devices if key in self._pending):
                await self._streams.fetch(Query(self._nonce, unanswered, route), take)
        for key in self._pending.keys() & devices:
            self._pending[key].asking.discard(route)

    def _take(self, key: bytes, reply: StatusReply, route: Route) -> None:
        self.replies[key], self.routes[key] = reply, route
        for neighbour in reply.neighbours if len(route) <= messages.MAX_HOPS else ():
            if neighbour not in self.replies and self._has_room_for(neighbour):
                routes = self._pending.setdefault(neighbour, _Pending()).routes
                if len(routes) < MAX_ROUTES:
                    routes.append(route)
        self._replied_at = trio.current_time()
        self._replied.set()

    def _has_room_for(self, key: bytes) -> bool:
        return len(self.replies) + len(self._pending) < MAX_PEERS or key in self._known
