"""Circuit relay v2. The two ends run Noise through the circuit, so a relay reads nothing."""

from libp2p.abc import INetStream
from libp2p.connection_types import ConnectionType
from libp2p.network.connection.raw_connection import RawConnection
from libp2p.peer.id import ID
from libp2p.relay.circuit_v2.pb.circuit_pb2 import HopMessage, PeerId
from libp2p.relay.circuit_v2.protocol import PROTOCOL_ID as HOP
from libp2p.relay.circuit_v2.protocol import STOP_PROTOCOL_ID as STOP
from libp2p.relay.circuit_v2.protocol_buffer import StatusCode
from libp2p.relay.circuit_v2.resources import RelayLimits
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited

from gnusnode.swarm.p2p.connection import PeerConnection, StreamPipe, as_unreachable
from gnusnode.swarm.p2p.host import Host
from gnusnode.swarm.p2p.libp2p_patches import PatchedRelay
from gnusnode.swarm.protocol.frames import peer_timeout
from gnusnode.swarm.protocol.network import Unreachable

MAX_CIRCUITS = 32  # to one peer
MAX_BYTES = 4096
TIMEOUT_S = 15
# A reservation lasts as long as its connection. An expiry would hang on the relay's wall clock.
FOR_EVER_S = 2**40


def install(host: Host, relays: bool, max_reservations: int) -> PatchedRelay:
    limits = RelayLimits(0, 0, MAX_CIRCUITS, max_reservations, reservation_ttl=FOR_EVER_S)
    circuits = PatchedRelay(host, limits, allow_hop=relays)
    host.set_stream_handler(STOP, circuits.stop)
    if relays:
        host.set_stream_handler(HOP, circuits.hop)
    return circuits


async def reserve(relay: PeerConnection) -> None:
    async with relay.open(HOP) as pipe:
        await _ask(pipe.stream, HopMessage(type=HopMessage.RESERVE))


async def dial_through(host: Host, relay: PeerConnection, peer_id: str) -> PeerConnection:
    stream = await relay.new_stream(HOP)
    try:
        peer = PeerId(id=ID.from_base58(peer_id).to_bytes())
        await _ask(stream, HopMessage(type=HopMessage.CONNECT, peer=peer))
    except BaseException:
        await StreamPipe(stream).end(reset=True)
        raise
    return await host.upgrade(RawConnection(stream, True, ConnectionType.RELAYED, []), peer_id)


async def _ask(stream: INetStream, request: HopMessage) -> None:
    with as_unreachable(), peer_timeout(TIMEOUT_S):
        await stream.write(encode_varint_prefixed(request.SerializeToString()))
        reply = HopMessage.FromString(await read_varint_prefixed_bytes_limited(stream, MAX_BYTES))
        if (status := StatusCode(reply.status)) != StatusCode.OK:
            raise Unreachable(f"its relay answered {status.name}")
