"""Both ends of `status/1` and `roster/1`: a breadth-first walk over the swarm's connections.

Each reply names the device's neighbours, and those that have not been asked are then asked through
it. So each device is asked about once, nobody is dialled, and an idle fleet sends nothing.

A program may poll without end, so a device with a traffic cap books what each poll costs it, and
says when that will be paid off. Polls leave it alone until then, and never pass through it.
"""

import math
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Container
from contextlib import suppress
from dataclasses import dataclass, field, replace

import trio

from gnusnode.base.constants import MB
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
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, encode, sign, verify
from gnusnode.swarm.traffic_meter import MONTH_S, on_the_wire

Deliver = Callable[[Envelope, StatusReply], Awaitable[None]]

# Streams are opened this many at a time, or a slow hub would finish none until it had finished all.
BURST, BURST_GAP_S, BUSY_GAP_S = 16, 0.1, 0.8

RETRY_S = 1.2  # until a silent device is asked again, by another route if there is one
QUIET_S = 2.0  # with no new reply, after which the rest get a last call
MAX_S = 30.0
MAX_QUERIES = 24  # at once
MAX_ROUTES = 3  # kept for one device

POLL_SHARE = 0.05  # of a device's monthly cap, for the polls of all members together
STREAM_BYTES = 2000  # what a query costs beside its reply, with packet headers

Route = tuple[bytes, ...]
_DIRECT: Route = ()


class StatusStreams:
    """Answers queries, and passes them on to neighbours. It never dials."""

    def __init__(
        self, network: PeerNetwork, report: Callable[[], Report], cap_mb: float | None
    ) -> None:
        self._poll_bytes_per_s = None if cap_mb is None else POLL_SHARE * cap_mb * MB / MONTH_S
        self._paid_at = -math.inf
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
            reply = replace(reply, pause_s=self._book(reply, polled=query.polled))
            await deliver(sign(identity, messages.DOMAIN, reply), reply)
        neighbours = self._roster.neighbours
        keys = [key for key in dict.fromkeys(query.devices) if peer_id_of(key) in neighbours]
        async with trio.open_nursery() as nursery:
            for number, key in enumerate(keys, 1):
                nursery.start_soon(self._ask, key, replace(query, devices=(key,)), deliver)
                if number % BURST == 0:
                    await _let_work_drain()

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

    def _book(self, reply: StatusReply, *, polled: bool) -> int:
        """The seconds until this reply and the earlier polls are paid off."""
        if self._poll_bytes_per_s is None:
            return 0
        now, cost = trio.current_time(), STREAM_BYTES + on_the_wire(len(encode(reply)))
        paid_at = max(now, self._paid_at) + cost / self._poll_bytes_per_s
        if polled:
            self._paid_at = paid_at
        return math.ceil(paid_at - now)

    def _can_ask(self, peer_id: str) -> bool:
        neighbour = self._roster.neighbours.get(peer_id)
        return neighbour is not None and STATUS.name in neighbour.introduction.protocols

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


async def _let_work_drain() -> None:
    """Sleep, and again while this node is too busy to wake on time."""
    with trio.move_on_after(BUSY_GAP_S):
        late = True
        while late:
            began = trio.current_time()
            await trio.sleep(BURST_GAP_S)
            late = trio.current_time() > began + 1.2 * BURST_GAP_S


@dataclass
class _Pending:
    routes: deque[Route] = field(default_factory=deque)
    asking: set[Route] = field(default_factory=set)
    due: float = -math.inf


class Survey:
    """The replies so far, by public key, and the devices that are yet to answer."""

    def __init__(
        self,
        streams: StatusStreams,
        me: bytes,
        known: Container[bytes],
        paused: Callable[[bytes], bool] | None = None,
    ) -> None:
        """`known` devices are asked however many others a reply has made up.

        With `paused`, the walk is a poll, and asks no device of which that holds.
        """
        self.replies: dict[bytes, StatusReply] = {}
        self.routes: dict[bytes, Route] = {}  # to each device that was met, with which they end
        # Devices that are somebody's neighbour, and have given no reply:
        self.spared: set[bytes] = set()  # a poll did not ask
        self.silent: set[bytes] = set()  # though the way to them was clear
        self.pending: dict[bytes, _Pending] = {}  # the way may be to blame
        self._streams, self._me, self._known, self._paused = streams, me, known, paused
        self._nonce = secrets.token_bytes(messages.NONCE_BYTES)
        self._queries = trio.CapacityLimiter(MAX_QUERIES)
        self._replied = Wakeup()
        self._replied_at = 0.0

    async def run(self) -> None:
        self._take(self._me, self._streams.reply(self._nonce), _DIRECT)
        patience_s = RETRY_S
        with trio.move_on_after(MAX_S) as scope:
            async with trio.open_nursery() as nursery:
                while self.pending:
                    await self._ask_until_quiet(nursery, QUIET_S)
                    if await self._last_call(nursery, patience_s):
                        break
                    patience_s *= 2
                scope.cancel()

    async def _ask_until_quiet(self, nursery: trio.Nursery, quiet_s: float) -> None:
        self._replied_at = trio.current_time()
        while self.pending and trio.current_time() < self._replied_at + quiet_s:
            for route, devices in self._due().items():
                nursery.start_soon(self._ask, route, devices)
            due = min(each.due for each in self.pending.values())
            await self._replied.wait_until(min(due, self._replied_at + quiet_s))

    async def _last_call(self, nursery: trio.Nursery, patience_s: float) -> bool:
        """A device is silent only if this node keeps up, and so does the one that asks it.

        Returns whether waiting any longer is of no use.
        """
        began, replies, clear = trio.current_time(), len(self.replies), {_DIRECT}
        slow = {route for each in self.pending.values() for route in each.routes} - clear

        async def probe(route: Route) -> None:
            async def take(*_: object) -> None:
                clear.add(route)

            with trio.move_on_after(patience_s / 2):
                await self._streams.fetch(self._query(route[-1:], route[:-1]), take)
                slow.remove(route)

        for route in slow:
            nursery.start_soon(probe, route)
        for pending in self.pending.values():
            pending.due = began
        await self._ask_until_quiet(nursery, patience_s)
        if len(self.replies) > replies or trio.current_time() > began + 1.5 * patience_s:
            return False
        for key in [key for key, each in self.pending.items() if clear & set(each.routes)]:
            self.silent.add(key)
            del self.pending[key]
        return not slow

    def _query(self, devices: tuple[bytes, ...], route: Route) -> Query:
        return Query(self._nonce, devices, route, polled=self._paused is not None)

    def _due(self) -> dict[Route, list[bytes]]:
        by_route, now = defaultdict[Route, list[bytes]](list), trio.current_time()
        for key, pending in self.pending.items():
            if pending.due <= now:
                if (route := pending.routes[0]) not in pending.asking:
                    by_route[route].append(key)
                    pending.asking.add(route)
                pending.routes.rotate(-1)
                pending.due = now + RETRY_S
        return by_route

    async def _ask(self, route: Route, devices: list[bytes]) -> None:
        async def take(envelope: Envelope, reply: StatusReply) -> None:
            if self.pending.pop(envelope.key, None):
                self._take(envelope.key, reply, (*route, envelope.key))

        async with self._queries:
            if unanswered := tuple(key for key in devices if key in self.pending):
                await self._streams.fetch(self._query(unanswered, route), take)
        for key in self.pending.keys() & devices:
            self.pending[key].asking.discard(route)

    def _take(self, key: bytes, reply: StatusReply, route: Route) -> None:
        self.replies[key], self.routes[key] = reply, route
        for neighbour in reply.neighbours if len(route) <= messages.MAX_HOPS else ():
            settled = neighbour in self.replies or neighbour in self.silent
            if settled or not (len(self.routes) < MAX_PEERS or neighbour in self._known):
                continue
            self.routes.setdefault(neighbour, (*route, neighbour))
            if self._paused and (reply.pause_s or self._paused(neighbour)):
                self.spared.add(neighbour)
                continue
            routes = self.pending.setdefault(neighbour, _Pending()).routes
            if len(routes) < MAX_ROUTES:
                routes.append(route)
        self._replied_at = trio.current_time()
        self._replied.set()
