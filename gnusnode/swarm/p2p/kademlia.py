"""Finding members with Kademlia's FIND_NODE, in libp2p's own messages and distance.

The library's DHT also stores any peer's values, and a lookup leaves it connected to everyone it
asked. Here the address book is the routing table, and a lookup advances as the dialer connects.
"""

from contextlib import suppress

from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.kad_dht.common import BUCKET_SIZE
from libp2p.kad_dht.pb.kademlia_pb2 import Message
from libp2p.kad_dht.utils import sort_peer_ids_by_distance
from libp2p.peer.id import ID
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited
from multiaddr import Multiaddr

from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.p2p.connection import PeerConnection, StreamPipe, as_unreachable
from gnusnode.swarm.protocol.address import MAX_ADDRESSES, Address, from_peer
from gnusnode.swarm.protocol.frames import peer_timeout
from gnusnode.swarm.protocol.identity import public_key_of

PROTOCOL = TProtocol("/gnus/kad/1.0.0")
MAX_BYTES = 65_536
TIMEOUT_S = 10


async def find_nodes(link: PeerConnection, key: bytes) -> dict[str, tuple[Address, ...]]:
    """The members nearest to the key that this neighbour knows."""
    async with link.open(PROTOCOL) as pipe:
        await _write(pipe, Message(type=Message.MessageType.FIND_NODE, key=key))
        reply = await _read(pipe)
    found = {}
    for peer in reply.closerPeers[:BUCKET_SIZE]:
        with suppress(Exception):  # an id or an address of a kind that is of no use here
            peer_id = str(ID(peer.id[:64]))
            public_key_of(peer_id)
            found[peer_id] = from_peer(str(Multiaddr(raw)) for raw in peer.addrs[:MAX_ADDRESSES])
    return found


async def answer(address_book: AddressBook, stream: INetStream) -> None:
    async with StreamPipe(stream) as pipe:
        request = await _read(pipe)
        if request.type != Message.MessageType.FIND_NODE:
            return
        asker = str(stream.muxed_conn.peer_id)
        present = [
            ID.from_base58(peer_id)
            for peer_id, addresses in address_book.members.items()
            if addresses and peer_id != asker and peer_id not in address_book.dial_failures
        ]
        reply = Message(type=Message.MessageType.FIND_NODE)
        for peer in sort_peer_ids_by_distance(request.key, present)[:BUCKET_SIZE]:
            reply.closerPeers.add(
                id=peer.to_bytes(), addrs=_packed(address_book.members[str(peer)])
            )
        await _write(pipe, reply)


def _packed(addresses: tuple[Address, ...]) -> list[bytes]:
    packed = []
    for address in addresses:
        with suppress(ValueError):  # a name that resolves and is not IDNA, such as `my_hub`
            packed.append(Multiaddr(str(address)).to_bytes())
    return packed


async def _read(pipe: StreamPipe) -> Message:
    with as_unreachable(), peer_timeout(TIMEOUT_S):
        data = await read_varint_prefixed_bytes_limited(pipe.stream, MAX_BYTES)
        return Message.FromString(data)


async def _write(pipe: StreamPipe, message: Message) -> None:
    with peer_timeout(TIMEOUT_S):
        await pipe.write(encode_varint_prefixed(message.SerializeToString()))
