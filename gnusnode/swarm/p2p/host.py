"""A libp2p host with Noise and yamux alone, whose protocols are open to members only.

It connects directly, or by circuit relay v2. The two ends run Noise through a circuit, so a relay
reads nothing.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import cast
from weakref import WeakSet

import trio
from libp2p.abc import INetStream, IRawConnection
from libp2p.connection_types import ConnectionType
from libp2p.crypto import ed25519
from libp2p.custom_types import TProtocol
from libp2p.network.config import ConnectionConfig
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.network.connection.swarm_connection import SwarmConn
from libp2p.network.exceptions import SwarmException
from libp2p.network.stream.net_stream import NetStream
from libp2p.peer.id import ID
from libp2p.peer.peerstore import PeerStore
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId
from libp2p.relay.circuit_v2.protocol import PROTOCOL_ID as HOP
from libp2p.relay.circuit_v2.protocol import STOP_PROTOCOL_ID as STOP
from libp2p.relay.circuit_v2.protocol_buffer import StatusCode
from libp2p.relay.circuit_v2.resources import RelayLimits
from libp2p.tools.anyio_service import background_trio_service
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited
from multiaddr import Multiaddr

from gnusnode.swarm.p2p import tcp
from gnusnode.swarm.p2p.connection import PeerConnection, StreamPipe, as_unreachable
from gnusnode.swarm.p2p.libp2p_patches import (
    GuardedHost,
    PatchedRelay,
    PatchedSwarm,
    PatchedYamux,
    Upgrader,
)
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.network import Unreachable, peer_timeout
from gnusnode.swarm.traffic_meter import TrafficMeter

CONNECT_S = 5
UPGRADE_S = 15
MAX_STRANGERS = 64  # inbound sockets that have yet to finish the handshake
SPARE_CONNECTIONS = 32  # for strangers, and for newcomers to a node that is full
MAX_CIRCUITS = 32  # to one peer
MAX_HOP_BYTES = 4096
HOP_S = 15  # for a relay to answer
# A reservation lasts as long as its connection. An expiry would hang on the relay's wall clock.
FOR_EVER_S = 2**40

StreamHandler = Callable[[INetStream], Awaitable[None]]


def make_switch(identity: Identity, max_connections: int) -> PatchedSwarm:
    pair = ed25519.create_new_key_pair(identity.seed)
    peer_id = ID.from_base58(identity.peer_id)
    peerstore = PeerStore()
    peerstore.add_key_pair(peer_id, pair)
    config = ConnectionConfig(
        max_connections=max_connections, min_connections=0, low_watermark=0, high_watermark=0
    )
    return PatchedSwarm(peer_id, peerstore, Upgrader(pair), transports=[], connection_config=config)


class Host(GuardedHost):
    """The libp2p host. Each connection is closed when its `run_connection` returns."""

    def __init__(
        self,
        identity: Identity,
        meter: TrafficMeter,
        max_connections: int,
        run_connection: Callable[[PeerConnection], Awaitable[None]],
    ) -> None:
        self.switch = make_switch(identity, max_connections + SPARE_CONNECTIONS)
        super().__init__(self.switch)
        self.neighbours: dict[str, PeerConnection] = {}
        self._meter = meter
        self._run_connection = run_connection
        self._links: dict[SwarmConn, PeerConnection] = {}
        self._sockets: WeakSet[tcp.Socket] = WeakSet()
        self._strangers = trio.CapacityLimiter(MAX_STRANGERS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[trio.Nursery]:
        # The library's listeners would greet every stranger with identify and gossip.
        self.switch.notifees.clear()
        async with background_trio_service(self.switch), trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._close_sockets_at_exit)
            yield self._nursery
            self._nursery.cancel_scope.cancel()

    def set_stream_handler(self, protocol_id: TProtocol, stream_handler: StreamHandler) -> None:
        async def for_members(stream: INetStream) -> None:
            link = self.link_of(stream)
            await link.settled.wait()  # the other side may finish the handshake first
            await (stream_handler(stream) if link.alive else stream.reset())

        super().set_stream_handler(protocol_id, for_members)

    def set_open_handler(self, protocol_id: TProtocol, stream_handler: StreamHandler) -> None:
        super().set_stream_handler(protocol_id, stream_handler)

    async def new_stream(self, peer_id: ID, protocol_ids: Sequence[TProtocol]) -> INetStream:
        """For the library's own protocols, which must neither dial nor talk to strangers."""
        try:
            return await self.neighbours[str(peer_id)].new_stream(protocol_ids[0])
        except (KeyError, Unreachable) as error:
            raise SwarmException(f"no stream to {peer_id}") from error

    def link_of(self, stream: INetStream) -> PeerConnection:
        return self._link_for(cast(SwarmConn, cast(NetStream, stream).swarm_conn))

    def hang_up_on_all(self, cause: str) -> None:
        for link in self.neighbours.values():
            link.hang_up(cause)

    async def accept(self, listener: trio.SocketListener) -> None:
        await trio.serve_listeners(self._serve_socket, [listener])

    async def dial(self, address: Address) -> PeerConnection:
        assert address.peer
        with peer_timeout(CONNECT_S):
            socket = await tcp.connect(address, self._meter)
        self._sockets.add(socket)
        link = await self.upgrade(RawConnection(socket, initiator=True), address.peer)
        link.dialled = address
        return link

    async def upgrade(self, raw: IRawConnection, peer_id: str) -> PeerConnection:
        try:
            with peer_timeout(UPGRADE_S):
                connection = await self.switch.upgrade_outbound_raw_conn(
                    raw, ID.from_base58(peer_id)
                )
            return self._link_for(connection)
        except BaseException as error:
            with trio.move_on_after(1, shield=True), suppress(Exception):
                await raw.close()
            if isinstance(error, Unreachable) or not isinstance(error, Exception):
                raise
            raise Unreachable(_why_no_upgrade(error)) from error

    async def upgrade_inbound_connection(
        self, raw_conn: IRawConnection, maddr: Multiaddr
    ) -> PatchedYamux:
        muxer = cast(PatchedYamux, await self.switch.upgrade_inbound_raw_conn(raw_conn, maddr))
        self._link_over(muxer)
        return muxer

    async def _serve_socket(self, stream: trio.SocketStream) -> None:
        self._meter.count(received=tcp.OPEN_AND_CLOSE_BYTES)
        with suppress(Exception):  # whatever a stranger's bytes cause
            socket = tcp.Socket(stream, self._meter)
            self._sockets.add(socket)
            self._strangers.acquire_nowait()
            try:
                raw = RawConnection(socket, initiator=False)
                muxer = await self.upgrade_inbound_connection(raw, Multiaddr(""))
                await self._link_over(muxer).settled.wait()
            finally:
                self._strangers.release()
            await muxer.event_closed.wait()

    def _link_over(self, muxer: PatchedYamux) -> PeerConnection:
        for connection in self.switch.get_connections(muxer.peer_id):
            if connection.muxed_conn is muxer:
                return self._link_for(cast(SwarmConn, connection))
        raise Unreachable("it hung up")

    def _link_for(self, connection: SwarmConn) -> PeerConnection:
        if connection.is_closed:
            raise Unreachable("it hung up")
        if connection not in self._links:
            self._links[connection] = PeerConnection(connection)
            self._nursery.start_soon(self._supervise, self._links[connection])
        return self._links[connection]

    async def _supervise(self, link: PeerConnection) -> None:
        try:
            with link.life:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._run_then_close, link)
                    await link.broken()
                    link.life.cancel()
            link.settled.set()
            with trio.move_on_after(UPGRADE_S), suppress(Exception):
                await link.connection.close()
        finally:
            del self._links[link.connection]
            link.settled.set()
            link.gone.set()

    async def _run_then_close(self, link: PeerConnection) -> None:
        try:
            await self._run_connection(link)
        except (Unreachable, SwarmException) as error:
            link.hang_up(str(error))
        link.life.cancel()

    async def _close_sockets_at_exit(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            for socket in self._sockets:
                socket.abort()


def _why_no_upgrade(error: BaseException | None) -> str:
    while error:
        if "mismatch" in f"{error!r}".lower():
            return "a node with another peer id answers at that address"
        error = error.__cause__
    return "it is full, or it is no libp2p node that speaks Noise and yamux"


def install_relay(host: Host, relays: bool, max_reservations: int) -> PatchedRelay:
    limits = RelayLimits(0, 0, MAX_CIRCUITS, max_reservations, reservation_ttl=FOR_EVER_S)
    circuits = PatchedRelay(host, limits, allow_hop=relays)

    async def hop(stream: INetStream) -> None:
        await (circuits.hop(stream) if host.link_of(stream).staying else stream.reset())

    host.set_stream_handler(STOP, circuits.stop)
    if relays:
        host.set_stream_handler(HOP, hop)
    return circuits


async def reserve_circuit(relay: PeerConnection) -> None:
    async with relay.open(HOP) as pipe:
        await _ask_relay(pipe.stream, HopMessage(type=HopMessage.RESERVE))


async def dial_through(host: Host, relay: PeerConnection, peer_id: str) -> PeerConnection:
    stream = await relay.new_stream(HOP)
    try:
        peer = PeerId(id=ID.from_base58(peer_id).to_bytes())
        await _ask_relay(stream, HopMessage(type=HopMessage.CONNECT, peer=peer))
    except BaseException:
        await StreamPipe(stream).end(reset=True)
        raise
    return await host.upgrade(RawConnection(stream, True, ConnectionType.RELAYED, []), peer_id)


async def _ask_relay(stream: INetStream, request: HopMessage) -> None:
    with as_unreachable(), peer_timeout(HOP_S):
        await stream.write(encode_varint_prefixed(request.SerializeToString()))
        reply = HopMessage.FromString(
            await read_varint_prefixed_bytes_limited(stream, MAX_HOP_BYTES)
        )
        if (status := StatusCode(reply.status)) != StatusCode.OK:
            raise Unreachable(f"its relay answered {status.name}")
