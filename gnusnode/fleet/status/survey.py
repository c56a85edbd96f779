"""One round of `fleet status`: a breadth-first walk over the swarm's connections.

Each reply names the device's neighbours, and those that have not been asked are then asked through
it. So each device is asked about once, nobody is dialled, and an idle fleet sends nothing.
"""

import math
import secrets
from collections import defaultdict, deque
from collections.abc import Container
from dataclasses import dataclass, field

import trio

from gnusnode.fleet.status.messages import MAX_HOPS, NONCE_BYTES, Query, Reply
from gnusnode.fleet.status.streams import StatusStreams
from gnusnode.limits import MAX_PEERS
from gnusnode.swarm.protocol.wire import Envelope
from gnusnode.wakeup import Wakeup

RETRY_S = 1.2  # until a silent device is asked again, by another route if there is one
QUIET_S = 3.0  # with no new reply, after which the rest are taken to be offline
MAX_S = 30.0
MAX_QUERIES = 24  # at once
MAX_ROUTES = 3  # kept for one device

Route = tuple[bytes, ...]


@dataclass
class _Pending:
    routes: deque[Route] = field(default_factory=deque)
    asking: set[Route] = field(default_factory=set)
    due: float = -math.inf


class Survey:
    """The replies so far, by public key, and the devices that are yet to answer."""

    def __init__(self, streams: StatusStreams, me: bytes, known: Container[bytes]) -> None:
        """`known` devices are asked however many others a reply has made up."""
        self.replies: dict[bytes, Reply] = {}
        self.routes: dict[bytes, Route] = {}  # that each reply came by. One ends with its device
        self._streams, self._me, self._known = streams, me, known
        self._nonce = secrets.token_bytes(NONCE_BYTES)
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
        async def take(envelope: Envelope, reply: Reply) -> None:
            if self._pending.pop(envelope.key, None):
                self._take(envelope.key, reply, (*route, envelope.key))

        async with self._queries:
            if unanswered := tuple(key for key in devices if key in self._pending):
                await self._streams.fetch(Query(self._nonce, unanswered, route), take)
        for key in self._pending.keys() & devices:
            self._pending[key].asking.discard(route)

    def _take(self, key: bytes, reply: Reply, route: Route) -> None:
        self.replies[key], self.routes[key] = reply, route
        for neighbour in reply.neighbours if len(route) <= MAX_HOPS else ():
            if neighbour not in self.replies and self._has_room_for(neighbour):
                routes = self._pending.setdefault(neighbour, _Pending()).routes
                if len(routes) < MAX_ROUTES:
                    routes.append(route)
        self._replied_at = trio.current_time()
        self._replied.set()

    def _has_room_for(self, key: bytes) -> bool:
        return len(self.replies) + len(self._pending) < MAX_PEERS or key in self._known
