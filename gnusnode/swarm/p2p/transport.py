"""The libp2p host and its gossip, and each connection's life from handshake to close."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

import structlog
import trio
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.peer.id import ID
from libp2p.tools.anyio_service import background_trio_service

from gnusnode.base.limits import LruDict, RateLimiter
from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.membership.handshake import (
    CLONE,
    HELLO,
    Handshake,
    HandshakeRefused,
    Introduction,
    ask_for_proof,
)
from gnusnode.swarm.membership.roster import PROFILES, Neighbour
from gnusnode.swarm.p2p import discovery, tcp
from gnusnode.swarm.p2p.connection import FULL, PeerConnection, StreamPipe, as_unreachable
from gnusnode.swarm.p2p.dialer import LAST_FULL_RETRY_S, Dialer
from gnusnode.swarm.p2p.host import SPARE_CONNECTIONS, Host, install_relay, reserve_circuit
from gnusnode.swarm.p2p.libp2p_patches import PatchedGossipSub, PatchedPubsub
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.presence import Presence
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import Frames, Pipe, StreamProtocol, Unreachable, peer_timeout
from gnusnode.swarm.protocol.wire import BadPeer
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.swarm.traffic_meter import TrafficMeter

log = structlog.get_logger()

HELLO_S = 20
CROSSED_S = 10  # two peers that dial each other within this long did so at once
LINGER_S = 1  # a closing connection drops unread bytes, and those tell a refused peer why
REFUSED_RETRY_S = 60
CROWDED_STAY_S = 10
COPIES_PER_MINUTE = 3000  # of announcements, that a node passes on to those who only dial out
MAX_RELAYS = 2
LOOKUPS_PER_MINUTE = 20
REFUSALS_LOGGED_PER_MINUTE = 10
TWO_DEVICES = "two devices have its identity"


def protocol_of(service: StreamProtocol) -> TProtocol:
    return TProtocol(f"/gnus/{service.name}")


def _crossed(link: PeerConnection, existing: PeerConnection) -> bool:
    return link.outbound != existing.outbound and link.opened_at < existing.opened_at + CROSSED_S


class Libp2pTransport:
    """What carries a `PeerNetwork`. A new one is made each time the node goes online."""

    def __init__(
        self,
        settings: SwarmSettings,
        network: PeerNetwork,
        meter: TrafficMeter,
        address_book: AddressBook,
        presence: Presence,
        handshake: Handshake,
        instance: bytes,
    ) -> None:
        self._settings = settings
        self._network = network
        self._address_book = address_book
        self._presence = presence
        self._handshake = handshake
        self._instance = instance
        self._lookups = RateLimiter(LOOKUPS_PER_MINUTE)
        self._refusals = RateLimiter(REFUSALS_LOGGED_PER_MINUTE)
        self._introductions: dict[PeerConnection, Introduction | None] = {}
        self._copies = RateLimiter(COPIES_PER_MINUTE)
        self._turned_away: LruDict[str, float] = LruDict()  # when, last
        self._capacity = tcp.make_room(settings.max_connections)
        self.host = Host(network.identity, meter, self._capacity, self._run_connection)
        self.dialer = Dialer(self.host, network, address_book, settings.neighbours)
        self.router = PatchedGossipSub(self._capacity + SPARE_CONNECTIONS, self._recipients)
        self.gossip = PatchedPubsub(
            self.host, self.router, network.on_gossip, self.host.neighbours.__contains__
        )
        self._circuits = install_relay(self.host, settings.relay, self._capacity)
        self.host.set_open_handler(protocol_of(HELLO), self._accept_handshake)
        self.host.set_stream_handler(discovery.KADEMLIA, self._answer_lookup)

    async def run(
        self,
        listeners: Sequence[trio.SocketListener],
        local: Sequence[Address],
        ready: Callable[[], None],
    ) -> None:
        try:
            async with (
                background_trio_service(self.gossip),
                background_trio_service(self.router),
                self.host.running() as self._nursery,
            ):
                with self._network.attached_to(self):
                    for listener in listeners:
                        self._nursery.start_soon(self.host.accept, listener)
                    if self._settings.mdns and local:
                        name = self._settings.name
                        self._nursery.start_soon(
                            discovery.browse_mdns, name, local, self.dialer.suggest
                        )
                    ready()
                    await self.dialer.run()
        finally:
            self.gossip.seen_messages.stop()

    def faults(self) -> Iterator[str]:
        since = time.monotonic() - 2 * LAST_FULL_RETRY_S
        waiting = sum(at > since for at in self._turned_away.values())
        if waiting and self._staying() >= self._capacity:
            short_of_files = self._capacity < self._settings.max_connections
            limit = "its limit of open files" if short_of_files else "swarm.max_connections"
            yield (
                f"This node is full: it holds {self._capacity} peers, and turns {waiting} away. "
                f"Raise {limit}, or add a hub."
            )
        if self.dialer.full and not self._staying():
            hub = next(reversed(self.dialer.full))
            yield (
                f"This device is off its swarm, since {self._network.roster.name(hub) or hub} was "
                "full. Raise swarm.max_connections there, or add a hub."
            )

    # What `PeerNetwork` calls

    def listen_for(self, domain: str) -> None:
        self._nursery.start_soon(self.gossip.subscribe, domain)

    def offer(self, service: StreamProtocol) -> None:
        self.host.set_stream_handler(protocol_of(service), partial(self._answer, service))

    async def publish(self, domain: str, data: bytes) -> None:
        await self.gossip.publish(domain, data)

    @asynccontextmanager
    async def open(self, peer_id: str, service: StreamProtocol) -> AsyncIterator[Pipe]:
        try:
            link = await self.dialer.reach(peer_id)
        except Unreachable:
            if self._address_book.addresses(peer_id):
                self._network.roster.leave(peer_id)  # until it announces itself again
            raise
        async with link.open(protocol_of(service)) as pipe:
            yield pipe

    def latency_ms(self, peer_id: str) -> float | None:
        link = self.host.neighbours.get(peer_id)
        return link.latency_ms if link else None

    def hang_up(self, peer_id: str) -> None:
        if link := self.host.neighbours.get(peer_id):
            link.hang_up("this node blocks it")

    async def _answer(self, service: StreamProtocol, stream: INetStream) -> None:
        async with StreamPipe(stream) as pipe:
            await self._network.answer(service, str(stream.muxed_conn.peer_id), pipe)

    async def _answer_lookup(self, stream: INetStream) -> None:
        allowed = self._lookups.allows(stream.muxed_conn.peer_id, time.monotonic())
        if allowed:
            await discovery.answer_lookup(self._network, self._address_book, stream)
        else:
            await stream.reset()

    def _recipients(self, topic: str, peers: list[ID]) -> list[ID]:
        """When all of a hub's devices announce themselves at once, copies grow as their square.

        So those who only dial out then miss some. They pass nothing on, and a handshake or
        `fleet status` tells them what they need.
        """
        if topic != self._network.domain(PROFILES):
            return peers
        if self._copies.allows(None, time.monotonic(), len(peers)):
            return peers
        addresses = self._network.roster.addresses
        return [peer for peer in peers if any(not each.relay for each in addresses(str(peer)))]

    # The life of a connection

    async def _run_connection(self, link: PeerConnection) -> None:
        try:
            with trio.move_on_after(HELLO_S):
                if link.outbound:
                    async with link.open(protocol_of(HELLO)) as pipe:
                        await self._shake_hands(link, pipe)
                await link.settled.wait()
            if not link.admitted:
                raise Unreachable("it did not finish the handshake")
            await self._serve_member(link)
        finally:
            self._introductions.pop(link, None)
            if link.admitted:
                self._on_disconnect(link)

    async def _accept_handshake(self, stream: INetStream) -> None:
        link = self.host.link_of(stream)
        async with StreamPipe(stream) as pipe:
            if not (link.outbound or link in self._introductions or link.life.cancel_called):
                await self._shake_hands(link, pipe)

    async def _shake_hands(self, link: PeerConnection, pipe: Pipe) -> None:
        self._introductions[link] = None
        try:
            if self._network.reputation.quarantined(link.peer_id, time.monotonic()):
                raise HandshakeRefused("it is in quarantine")
            introduce = partial(self._introduce, link.peer_id)
            theirs = await self._handshake.exchange(Frames(pipe, HELLO), link.peer_id, introduce)
            await self._admit(link, theirs)
        except (HandshakeRefused, BadPeer) as error:
            link.hang_up(str(error), after_s=LINGER_S)
            connected = link.peer_id in self.host.neighbours
            if self._address_book.addresses(link.peer_id) and not connected:
                self._address_book.missed(
                    link.peer_id, str(error), time.monotonic(), REFUSED_RETRY_S
                )
            if self._refusals.allows(None, time.monotonic()):
                log.warning("peer refused", peer=link.peer_id, cause=str(error))
        except Unreachable as error:
            link.hang_up(str(error))

    def _staying(self, but: str = "") -> int:
        return sum(link.staying for peer, link in self.host.neighbours.items() if peer != but)

    def _introduce(self, peer_id: str) -> Introduction:
        return Introduction(
            self._presence.sign(),
            self._network.keys.proofs(self._network.identity.peer_id, peer_id),
            self._network.roster.present_count,
            relays=self._settings.relay,
            crowded=self._staying(but=peer_id) >= self._capacity,
            protocols=self._network.protocols,
            instance=self._instance,
        )

    async def _admit(self, link: PeerConnection, theirs: Introduction) -> None:
        """A peer has one link. A new one means that the old is dead, unless the two crossed."""
        me, peer_id = self._network.identity.peer_id, link.peer_id
        key = self._network.keys.swarm_key
        announcement = self._presence.check(theirs.announcement, peer_id)
        while existing := self.host.neighbours.get(peer_id):
            await self._refuse_clone(link, existing, theirs.instance)
            if _crossed(link, existing) and existing.alive and existing.outbound == (me < peer_id):
                raise Unreachable("it is connected already")
            existing.hang_up("it connected again")
            await existing.gone.wait()
        if link.life.cancel_called or key != self._network.keys.swarm_key:
            raise Unreachable("it hung up")
        self._check_room(link, theirs)
        tenants = self._network.keys.proved(theirs.tenants, peer_id, me)
        self._presence.meet(peer_id, Neighbour(tenants, theirs, link.quiet_s), announcement)
        self._introductions[link] = theirs
        self.host.neighbours[peer_id] = link
        link.admit()

    def _check_room(self, link: PeerConnection, theirs: Introduction) -> None:
        if theirs.crowded and link.outbound:
            link.hang_up(FULL, after_s=CROWDED_STAY_S)
        elif self._staying() >= self._capacity:
            link.hang_up("this node is full", after_s=CROWDED_STAY_S)
            self._turned_away[link.peer_id] = time.monotonic()
        else:
            self._turned_away.pop(link.peer_id, None)
            self.dialer.full.pop(link.peer_id, None)

    async def _refuse_clone(
        self, link: PeerConnection, existing: PeerConnection, instance: bytes
    ) -> None:
        """If the peer's first link still answers, from another run, the newcomer is a clone."""
        neighbour = self._network.roster.neighbours.get(link.peer_id)
        if neighbour is None or neighbour.introduction.instance == instance:
            return
        try:
            with peer_timeout(CLONE.timeout_s):
                async with existing.open(protocol_of(CLONE)) as pipe:
                    claim = await ask_for_proof(Frames(pipe, CLONE), link.peer_id, instance)
        except Unreachable:
            return
        # A bootstrap node must keep its identity, and the one at its address is the real one.
        addresses = self._address_book.bootstrap.get(link.peer_id)
        if addresses and existing.dialled not in addresses:
            existing.hang_up(TWO_DEVICES)
        else:
            async with link.open(protocol_of(CLONE)) as pipe:
                await Frames(pipe, CLONE).send(claim)
        raise HandshakeRefused(TWO_DEVICES)

    async def _serve_member(self, link: PeerConnection) -> None:
        theirs = self._introductions[link]
        assert theirs
        log.info("peer joined", peer=link.peer_id)
        if not link.relayed:  # the relay gossips with both ends, and would carry every copy twice
            with as_unreachable():
                await self.gossip.greet(ID.from_base58(link.peer_id))
        self._network.welcome(link.peer_id, theirs.announcement.sequence)
        await self.dialer.explore(link)
        if theirs.relays and link.staying and not self._presence.direct:
            await self._reserve(link)
        await trio.sleep_forever()

    async def _reserve(self, link: PeerConnection) -> None:
        direct = [each for each in self._address_book.addresses(link.peer_id) if not each.relay]
        if direct and len(self._presence.circuits) < MAX_RELAYS:
            with suppress(Unreachable):
                await reserve_circuit(link)
                circuit = replace(direct[0], relay=link.peer_id, peer=None)
                self._presence.circuits[link.peer_id] = circuit

    def _on_disconnect(self, link: PeerConnection) -> None:
        log.info("peer left", peer=link.peer_id, cause=link.cause)
        del self.host.neighbours[link.peer_id]
        self._presence.part(link.peer_id)
        self.gossip.part(ID.from_base58(link.peer_id))
        self._circuits.release(ID.from_base58(link.peer_id))
        self.dialer.disconnected(link)
