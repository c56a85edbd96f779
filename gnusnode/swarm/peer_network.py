"""The swarm, as its services use it. It outlives the libp2p host, which may restart or never start.

Everything here happens on trio's thread. Handlers may be registered before the network runs, or
while it does. A handler that raises `BadPeer` penalizes the peer; no exception ends the node.
"""

import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import structlog
import trio

from gnusnode.base import failures
from gnusnode.base.errors import first_error
from gnusnode.base.limits import RateLimiter
from gnusnode.swarm.membership.reputation import PeerReputation
from gnusnode.swarm.membership.roster import Roster
from gnusnode.swarm.protocol.gossip_validator import GossipValidator
from gnusnode.swarm.protocol.identity import Identity, Sequencer
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.network import (
    MAX_GOSSIP_BYTES,
    GossipMessage,
    GossipTopic,
    Member,
    Pipe,
    Stream,
    StreamProtocol,
    Unreachable,
)
from gnusnode.swarm.protocol.wire import BadPeer, Envelope, encode, sign
from gnusnode.swarm.traffic_meter import TrafficMeter

if TYPE_CHECKING:
    from gnusnode.swarm.p2p.transport import Libp2pTransport

T = TypeVar("T")

log = structlog.get_logger()


@dataclass(frozen=True)
class Subscription(Generic[T]):
    validator: GossipValidator[T]
    handlers: list[Callable[[GossipMessage[T]], None]]


@dataclass(frozen=True)
class StreamRegistration:
    service: StreamProtocol
    handler: Callable[[Stream], Awaitable[None]] | None  # None once it is withdrawn
    rate: RateLimiter
    streams: Counter[str]
    running: set[trio.CancelScope] = field(default_factory=set)


class PeerNetwork:
    """Gossip, streams, members and reputation, over whichever transport is attached."""

    def __init__(
        self,
        name: str,
        identity: Identity,
        keys: Keys,
        roster: Roster,
        sequencer: Sequencer,
        meter: TrafficMeter,
    ) -> None:
        self.name = name
        self.identity = identity
        self.keys = keys
        self.roster = roster
        self.reputation = PeerReputation()
        self.banned: frozenset[str] = frozenset()
        self._sequencer = sequencer
        self._meter = meter
        self._transport: Libp2pTransport | None = None
        self._subscriptions: dict[str, Subscription[Any]] = {}
        self._registrations: dict[str, StreamRegistration] = {}
        self._join_listeners: list[Callable[[Member], None]] = []
        self._quarantine_listeners: list[Callable[[str], None]] = []

    @property
    def size(self) -> int:
        """About how many members there are, this one included. Stretch intervals by it."""
        return self.roster.size

    @property
    def near_cap(self) -> bool:
        """Whether traffic is running ahead of the monthly cap. Put off what can wait."""
        return self._meter.near_cap

    @contextmanager
    def attached_to(self, transport: "Libp2pTransport") -> Iterator[None]:
        for domain in self._subscriptions:
            transport.listen_for(domain)
        for registration in self._registrations.values():
            transport.offer(registration.service)
        self._transport = transport
        try:
            yield
        finally:
            self._transport = None

    @contextmanager
    def temporary_handlers(self) -> Iterator[None]:
        """Handlers and listeners that are added in the block end with it, and connections do not.

        Their topics are still passed on, and handshakes still list their protocols.
        """
        lists: list[list[Any]] = [self._join_listeners, self._quarantine_listeners]
        lengths = [len(each) for each in lists]
        handlers = {domain: len(each.handlers) for domain, each in self._subscriptions.items()}
        registrations = dict(self._registrations)
        try:
            yield
        finally:
            for listeners, length in zip(lists, lengths, strict=True):
                del listeners[length:]
            for domain, subscription in self._subscriptions.items():
                del subscription.handlers[handlers.get(domain, 0) :]
            for name, registration in self._registrations.items():
                if registration is not registrations.get(name):
                    self._registrations[name] = replace(registration, handler=None)
                    if not registration.service.outlasts_reload:
                        for scope in registration.running:
                            scope.cancel()

    # Gossip

    def domain(self, topic: GossipTopic[T]) -> str:
        return f"/gnus/{self.name}/{topic.name}"

    def subscribe(self, topic: GossipTopic[T], handler: Callable[[GossipMessage[T]], None]) -> None:
        """The handler must be quick. It runs before forwarding, which `BadPeer` prevents."""
        domain = self.domain(topic)
        if domain not in self._subscriptions:
            self._subscriptions[domain] = Subscription(GossipValidator(topic, domain), [])
            if self._transport:
                self._transport.listen_for(domain)
        self._subscriptions[domain].handlers.append(handler)

    def sign(self, topic: GossipTopic[T], message: T) -> Envelope:
        envelope = sign(self.identity, self.domain(topic), message, self._sequencer.next())
        if len(envelope.body) > min(topic.max_bytes, MAX_GOSSIP_BYTES):
            raise ValueError(f"{len(envelope.body)} bytes do not fit in a message of {topic.name}")
        return envelope

    async def publish(self, topic: GossipTopic[T], message: T) -> Envelope:
        """Best effort: it never fails for want of peers, and this node does not receive it."""
        envelope = self.sign(topic, message)
        if self._transport:
            await self._transport.publish(self.domain(topic), encode(envelope))
        return envelope

    def on_gossip(self, domain: str, data: bytes, author: str, via: str) -> bool:
        """Validates and handles a gossip message. Returns whether to forward it."""
        with self._guard(via):
            return self.consider(
                domain, self._subscriptions[domain].validator.unwrap(data, author), via
            )
        return False

    def consider(self, domain: str, envelope: Envelope, via: str) -> bool:
        """Whether it was used. Raises BadPeer if `via` should not have passed it on."""
        subscription = self._subscriptions[domain]
        if envelope.signer == self.identity.peer_id or self.blocks(envelope.signer):
            return False
        message = subscription.validator.admit(envelope, time.monotonic())
        if message is None:
            return False
        # A handler may know what the forwarder could not, so it penalizes the signer.
        with self._guard(envelope.signer):
            for handler in subscription.handlers:
                handler(GossipMessage(message, envelope, via))
            return True
        return False

    # Streams

    def serve(self, service: StreamProtocol, handler: Callable[[Stream], Awaitable[None]]) -> None:
        """Only members get through. The stream closes when the handler returns."""
        self._registrations[service.name] = StreamRegistration(
            service, handler, RateLimiter(service.per_minute), Counter()
        )
        if self._transport:
            self._transport.offer(service)

    @property
    def protocols(self) -> tuple[str, ...]:
        return tuple(self._registrations)

    async def answer(self, service: StreamProtocol, peer_id: str, pipe: Pipe) -> None:
        registration = self._registrations[service.name]
        if registration.handler is None:
            raise Unreachable(f"{service.name} is not served now")
        busy = registration.streams[peer_id] >= service.max_streams
        if busy or not registration.rate.allows(peer_id, time.monotonic()):
            raise Unreachable(f"too many streams of {service.name}")
        registration.streams[peer_id] += 1
        registration.running.add(scope := trio.CancelScope())
        try:
            with scope, self._guard(peer_id):
                await registration.handler(Stream(pipe, service, self.member(peer_id)))
        finally:
            registration.running.remove(scope)
            registration.streams.subtract([peer_id])
            if not registration.streams[peer_id]:
                del registration.streams[peer_id]

    @asynccontextmanager
    async def open(self, peer_id: str, service: StreamProtocol) -> AsyncIterator[Stream]:
        """Raises `Unreachable`. A `BadPeer` that leaves the block is reported, then raised."""
        if self._transport is None:
            raise Unreachable("this node is offline")
        try:
            async with self._transport.open(peer_id, service) as pipe:
                yield Stream(pipe, service, self.member(peer_id))
        except BadPeer as error:
            self.penalize(peer_id, str(error))
            raise

    # Members

    def members(self) -> Sequence[Member]:
        """The other members, bar those in quarantine and those whose profile has expired."""
        return [self.member(peer) for peer in self.roster.present() if not self.blocks(peer)]

    def member(self, peer_id: str) -> Member:
        known = self.roster.members.get(peer_id)
        if not (known and known.announcement and self.roster.is_present(peer_id)):
            raise Unreachable("it has left")
        neighbour = self.roster.neighbours.get(peer_id)
        return Member(
            peer_id,
            known.announcement.profile,
            connected=neighbour is not None,
            tenants=neighbour.tenants if neighbour else frozenset(),
            latency_ms=self._transport.latency_ms(peer_id) if self._transport else None,
            standing=self.standing(peer_id),
            protocols=neighbour.introduction.protocols if neighbour else (),
        )

    def on_join(self, listener: Callable[[Member], None]) -> None:
        """Called when a member becomes a neighbour, or does again."""
        self._join_listeners.append(listener)

    def welcome(self, peer_id: str, sequence: int) -> None:
        for subscription in self._subscriptions.values():
            subscription.validator.rewind(peer_id, sequence)
        for listener in self._join_listeners:
            with self._guard(peer_id):
                listener(self.member(peer_id))

    # Reputation

    def on_quarantine(self, listener: Callable[[str], None]) -> None:
        self._quarantine_listeners.append(listener)

    def blocks(self, peer_id: str) -> bool:
        return peer_id in self.banned or self.reputation.quarantined(peer_id, time.monotonic())

    def standing(self, peer_id: str) -> float:
        """A peer's reputation with this node: 0 in quarantine, 0.2 if new, at most 1."""
        return 0.0 if peer_id in self.banned else self.reputation.of(peer_id, time.monotonic())

    def reward(self, peer_id: str, weight: float = 1) -> None:
        self.reputation.reward(peer_id, weight, time.monotonic())

    def penalize(self, peer_id: str, cause: str, weight: float = 1) -> None:
        """A net weight of 5 puts a newcomer in quarantine."""
        log.debug("peer penalized", peer=peer_id, cause=cause)
        if self.reputation.penalize(peer_id, cause, weight, time.monotonic()):
            log.warning("peer quarantined", peer=peer_id, cause=cause)
            self.expel(peer_id)

    def expel(self, peer_id: str) -> None:
        self.roster.leave(peer_id)
        if self._transport:
            self._transport.hang_up(peer_id)
        for listener in self._quarantine_listeners:
            with self._guard(peer_id):
                listener(peer_id)

    @contextmanager
    def _guard(self, peer_id: str) -> Iterator[None]:
        """Contains a handler's exceptions, and penalizes the peer for a `BadPeer`."""
        try:
            yield
        except* BadPeer as errors:
            self.penalize(peer_id, str(first_error(errors)))
        except* Unreachable:
            pass
        except* Exception as error:
            failures.record("the swarm", error)
