"""Finding members, in libp2p's own formats: by Kademlia's FIND_NODE, and by mDNS.

The library's DHT also stores any peer's values, and a lookup leaves it connected to everyone it
asked. Here the address book is the routing table, and a lookup advances as the dialer connects.
The library's mDNS blocks trio's thread, and writes to the peer store from another.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog
import trio
from libp2p.abc import INetStream
from libp2p.custom_types import TProtocol
from libp2p.kad_dht.common import BUCKET_SIZE
from libp2p.kad_dht.pb.kademlia_pb2 import Message
from libp2p.kad_dht.utils import sort_peer_ids_by_distance
from libp2p.peer.id import ID
from libp2p.utils.varint import encode_varint_prefixed, read_varint_prefixed_bytes_limited
from multiaddr import Multiaddr
from zeroconf import Error, ServiceBrowser, ServiceInfo, ServiceStateChange, Zeroconf

from gnusnode.swarm.membership.address_book import AddressBook
from gnusnode.swarm.p2p.connection import PeerConnection, StreamPipe, as_unreachable
from gnusnode.swarm.peer_network import PeerNetwork
from gnusnode.swarm.protocol.address import MAX_ADDRESSES, Address, from_peer
from gnusnode.swarm.protocol.identity import public_key_of
from gnusnode.swarm.protocol.network import peer_timeout

log = structlog.get_logger()

KADEMLIA = TProtocol("/gnus/kad/1.0.0")
MAX_BYTES = 65_536
TIMEOUT_S = 10
MDNS_SERVICE = "_p2p._udp.local."
MDNS_RETRY_S = 30


async def find_nodes(link: PeerConnection, key: bytes) -> dict[str, tuple[Address, ...]]:
    """The members nearest to the key that this neighbour knows."""
    async with link.open(KADEMLIA) as pipe:
        await _write(pipe, Message(type=Message.MessageType.FIND_NODE, key=key))
        reply = await _read(pipe)
    found = {}
    for peer in reply.closerPeers[:BUCKET_SIZE]:
        with suppress(Exception):  # an id or an address of a kind that is of no use here
            peer_id = str(ID(peer.id[:64]))
            public_key_of(peer_id)
            found[peer_id] = from_peer(str(Multiaddr(raw)) for raw in peer.addrs[:MAX_ADDRESSES])
    return found


async def answer_lookup(
    network: PeerNetwork, address_book: AddressBook, stream: INetStream
) -> None:
    async with StreamPipe(stream) as pipe:
        request = await _read(pipe)
        if request.type != Message.MessageType.FIND_NODE:
            return
        away = {str(stream.muxed_conn.peer_id), *address_book.dial_failures}  # and the asker
        present = [
            ID.from_base58(peer_id)
            for peer_id, member in network.roster.members.items()
            if member.addresses and peer_id not in away and not network.blocks(peer_id)
        ]
        reply = Message(type=Message.MessageType.FIND_NODE)
        for peer in sort_peer_ids_by_distance(request.key, present)[:BUCKET_SIZE]:
            reply.closerPeers.add(
                id=peer.to_bytes(), addrs=_packed(network.roster.addresses(str(peer)))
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


async def browse_mdns(
    swarm: str, addresses: Sequence[Address], found: Callable[[Address], None]
) -> None:
    """Advertise on the interfaces of these addresses, and report the same swarm's nodes."""
    token = trio.lowlevel.current_trio_token()

    def changed(
        zeroconf: Zeroconf, service_type: str, name: str, state_change: ServiceStateChange
    ) -> None:
        with suppress(Error, trio.RunFinishedError):
            info = None
            if state_change is not ServiceStateChange.Removed:
                info = zeroconf.get_service_info(service_type, name)
            texts = info.decoded_properties if info else {}
            if texts.get("gnus") == swarm:
                listed = [text or "" for key, text in texts.items() if key.startswith("dnsaddr")]
                for address in from_peer(listed):
                    token.run_sync_soon(found, address)

    while True:
        try:
            zeroconf = await trio.to_thread.run_sync(_advertise, swarm, addresses)
            break
        except (Error, OSError, RuntimeError) as error:
            log.warning("mDNS cannot start", cause=str(error))
            await trio.sleep(MDNS_RETRY_S)
    try:
        ServiceBrowser(zeroconf, MDNS_SERVICE, handlers=[changed])
        await trio.sleep_forever()
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(zeroconf.close)


def _advertise(swarm: str, addresses: Sequence[Address]) -> Zeroconf:
    hosts = [each.host for each in addresses]
    name = secrets.token_hex(16)
    texts = {f"dnsaddr{index or ''}": str(each) for index, each in enumerate(addresses)}
    info = ServiceInfo(
        MDNS_SERVICE,
        f"{name}.{MDNS_SERVICE}",
        port=addresses[0].port,
        properties=texts | {"gnus": swarm},
        server=f"{name}.local.",
        parsed_addresses=hosts,
    )
    zeroconf = Zeroconf(interfaces=hosts)
    try:
        zeroconf.register_service(info, cooperating_responders=True)
    except BaseException:
        zeroconf.close()
        raise
    return zeroconf
