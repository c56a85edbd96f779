"""Subclasses and patches that fix the py-libp2p bugs that matter to a long-running daemon.

What overrides the library's internals is here. Its version is pinned: recheck all on an upgrade.
Sockets, redialling and discovery are replaced outright: see tcp.py, dialer.py and discovery.py.
"""

import logging
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from struct import pack
from typing import Any

import structlog
import trio
from libp2p.abc import IMuxedStream, INetConn, INetStream, ISecureConn
from libp2p.crypto import x25519
from libp2p.crypto.keys import KeyPair
from libp2p.custom_types import TProtocol
from libp2p.exceptions import ValidationError
from libp2p.host.basic_host import BasicHost
from libp2p.identity.identify.identify import ID as IDENTIFY
from libp2p.io.abc import Reader
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.protocol_muxer import multiselect_communicator
from libp2p.pubsub import gossipsub
from libp2p.pubsub.pb import rpc_pb2
from libp2p.pubsub.pubsub import Pubsub
from libp2p.relay.circuit_v2.protocol import CircuitV2Protocol
from libp2p.security.noise import transport as noise
from libp2p.stream_muxer.exceptions import MuxedConnUnavailable
from libp2p.stream_muxer.yamux import yamux
from libp2p.transport.upgrader import TransportUpgrader
from libp2p.utils.varint import read_varint_prefixed_bytes_limited

from gnusnode.base.limits import RateLimiter
from gnusnode.swarm.protocol.network import MAX_GOSSIP_BYTES

log = structlog.get_logger()
# Upstream, a peer can fill the log, and a plain goodbye is logged as an error.
logging.getLogger("libp2p").addHandler(logging.NullHandler())

MAX_PROTOCOL_ID_BYTES = 1024
MAX_STREAMS = 128  # on one connection
STRANGER_UNREAD_BYTES = 1 << 20
MEMBER_UNREAD_BYTES = 16 << 20
STALL_S = 20.0
KEEPALIVE_S = 240.0  # under the five minutes after which mobile NATs forget a connection
MAX_RPC_BYTES = 2 * MAX_GOSSIP_BYTES
MAX_QUEUED_RPCS = 256
MAX_TOPIC_LENGTH = 256
GOSSIP_KB_PER_MINUTE = 6000  # of new messages from one neighbour, each counted as 1 KB or more
MESH_DEGREE = 4


async def _read_protocol_id(reader: Reader) -> bytes:
    """Upstream, a stranger's length prefix is believed, and that much is buffered."""
    line = await read_varint_prefixed_bytes_limited(reader, MAX_PROTOCOL_ID_BYTES)
    return line.removesuffix(b"\n")


async def _release_window(stream: yamux.YamuxStream, *, bytes_read: int = 0) -> None:
    """Upstream, every read sends a packet, even of one byte, and the window grows to 16 MB."""
    stream._pending_recv_release += bytes_read
    if (released := stream._pending_recv_release) >= yamux.DEFAULT_WINDOW_SIZE // 4:
        stream._pending_recv_release = 0
        stream.recv_window += released
        await stream.send_window_update(released)


# The library offers no way to pass these two in.
vars(multiselect_communicator)["read_delim"] = _read_protocol_id
yamux.YamuxStream._auto_tune_and_send_window_update = _release_window  # type: ignore[method-assign,assignment]


class PatchedYamux(yamux.Yamux):
    max_unread = STRANGER_UNREAD_BYTES
    latency_ms: float | None = None
    heard_at = 0.0  # unlike `_received_at`, not moved by a ping that is never answered
    _received_at = 0.0

    async def _write_frame(self, data: bytes) -> None:
        """Upstream, a cancelled write skips a Noise nonce, which breaks every other stream."""
        if data[1] == yamux.TYPE_PING:  # an answer to the peer's, or one that it must answer
            self._received_at = trio.current_time()
            if data[3] & yamux.FLAG_ACK:
                self.heard_at = self._received_at
        with trio.move_on_after(STALL_S, shield=True):
            await super()._write_frame(data)
            return
        with trio.move_on_after(1, shield=True):
            await self.secured_conn.close()

    async def _read_data_body(self, length: int) -> bytes:
        """Upstream, a peer that ignores the window is buffered without limit."""
        self.heard_at = self._received_at = trio.current_time()
        if length + sum(map(len, self.stream_buffers.values())) > self.max_unread:
            raise trio.TooSlowError  # the one error on which the caller closes the connection
        return await super()._read_data_body(length)

    async def accept_stream(self) -> IMuxedStream:
        """Upstream, a peer may open any number."""
        stream = await super().accept_stream()
        if len(self.streams) > MAX_STREAMS:
            raise MuxedConnUnavailable("too many streams")
        return stream

    async def _measure_rtt_loop(self) -> None:
        """Upstream, pings cost 40 MB a month for each peer, and no answer has no consequence."""
        with suppress(Exception):
            while await self._ping():
                quiet_s = KEEPALIVE_S + (0 if self.is_initiator else STALL_S)
                await self._until_quiet_for(quiet_s)
        await self.secured_conn.close()

    async def _until_quiet_for(self, seconds: float) -> None:
        received_at = None
        while received_at != self._received_at:
            received_at = self._received_at
            await trio.sleep_until(received_at + seconds)

    async def _ping(self) -> bool:
        self._ping_event = trio.Event()
        sent_at = trio.current_time()
        with trio.move_on_after(STALL_S):
            header = pack(yamux.YAMUX_HEADER_FORMAT, 0, yamux.TYPE_PING, yamux.FLAG_SYN, 0, 0)
            await self._write_frame(header)
            await self._ping_event.wait()
            self.heard_at = trio.current_time()
            self.latency_ms = (trio.current_time() - sent_at) * 1000
        return self._ping_event.is_set()

    def discard_unread(self, stream: Any) -> None:
        """Upstream, a closed stream with unread bytes is held for a minute or more."""
        self.stream_buffers.get(stream.muxed_stream.stream_id, bytearray()).clear()


class Upgrader(TransportUpgrader):
    """Noise and yamux alone. Upstream, plaintext is accepted too."""

    def __init__(self, key_pair: KeyPair) -> None:
        security = noise.Transport(key_pair, noise_privkey=x25519.create_new_key_pair().private_key)
        super().__init__(
            {noise.PROTOCOL_ID: security}, {TProtocol(yamux.PROTOCOL_ID): PatchedYamux}
        )

    async def upgrade_connection(self, conn: ISecureConn, peer_id: ID) -> PatchedYamux:
        """Upstream, the class that is given for yamux is ignored."""
        await self.muxer_multistream.select_transport(conn)
        return PatchedYamux(conn, peer_id)


class PatchedSwarm(Swarm):
    """Upstream, it dials any address that it learns, and closes connections of its own choice."""

    def _schedule_auto_connect(self) -> None:
        pass

    def _schedule_prune(self) -> None:
        pass

    async def notify_disconnected(self, conn: INetConn) -> None:
        pass  # upstream, every peer id that ever connected is remembered


class GuardedHost(BasicHost):
    def __init__(self, switch: PatchedSwarm) -> None:
        super().__init__(switch, disable_identify_address_discovery=True)
        # Identify is answered, as other implementations need it, and never asked or pushed.
        for protocol in set(self.multiselect.handlers) - {IDENTIFY}:
            self.multiselect.handlers.pop(protocol)

    async def _swarm_stream_handler(self, net_stream: INetStream) -> None:
        """Upstream, a handler that raises ends the process, or wedges the connection."""
        try:
            await super()._swarm_stream_handler(net_stream)
        except Exception as error:
            log.debug("stream failed", protocol=net_stream.get_protocol(), cause=repr(error)[:200])
            with suppress(Exception):
                await net_stream.reset()


class PatchedGossipSub(gossipsub.GossipSub):
    def __init__(
        self, max_connections: int, recipients: Callable[[str, list[ID]], list[ID]]
    ) -> None:
        """`recipients` chooses who gets a message, given its topic and the mesh's peers."""
        super().__init__(
            [gossipsub.PROTOCOL_ID_V11],
            degree=MESH_DEGREE,
            degree_low=MESH_DEGREE,
            degree_high=max_connections,  # a leaf that a hub prunes has nobody else
            heartbeat_interval=1,  # upstream: 120 s, and adaptive gossip stretches it
            adaptive_gossip_enabled=False,
            spam_protection_enabled=False,  # it drops all beyond 10 a second, whoever signed
            eclipse_protection_enabled=False,  # it grafts for ever where peers share an address
        )
        # Scores also silence a penalised forwarder's valid messages. Reputation does this job.
        self.scorer = None
        self._recipients = recipients

    def _get_peers_to_send(self, topic_ids: Iterable[str], *args: Any, **named: Any) -> list[ID]:
        (topic,) = topic_ids
        return self._recipients(topic, list(super()._get_peers_to_send([topic], *args, **named)))

    async def handle_rpc(self, rpc: rpc_pb2.RPC, sender_peer_id: ID) -> None:
        """Upstream, any made-up topic is remembered, and addresses in a PRUNE are dialled."""
        control = rpc.control
        known = rpc_pb2.ControlMessage(
            ihave=[each for each in control.ihave if each.topicID in self.mesh],
            iwant=control.iwant,
            graft=[each for each in control.graft if each.topicID in self.mesh],
            prune=[
                rpc_pb2.ControlPrune(topicID=each.topicID)
                for each in control.prune
                if each.topicID in self.mesh
            ],
        )
        await super().handle_rpc(rpc_pb2.RPC(control=known), sender_peer_id)

    def remove_peer(self, peer_id: ID) -> None:
        super().remove_peer(peer_id)
        for backed_off in self.back_off.values():
            backed_off.pop(peer_id, None)

    def _periodic_security_cleanup(self) -> None:
        """Upstream, the time of every message is kept for ever, and the last 1,000 whole."""
        super()._periodic_security_cleanup()
        self.recent_message_deliveries.clear()
        self.equivocation_detection.clear()


class PatchedPubsub(Pubsub):
    """Pubsub that calls `on_message` directly, so no queue can overflow and drop messages."""

    def __init__(
        self,
        host: BasicHost,
        router: PatchedGossipSub,
        on_message: Callable[[str, bytes, str, str], bool],
        is_member: Callable[[str], bool],
    ) -> None:
        super().__init__(host, router, max_inbound_rpc_size=MAX_RPC_BYTES)
        self._on_message = on_message
        self._is_member = is_member
        self._rate = RateLimiter(GOSSIP_KB_PER_MINUTE)
        # Upstream, it starts at the time in seconds, so peers drop a restarted node's gossip.
        self.counter = secrets.randbits(62)

    async def greet(self, peer_id: ID) -> None:
        await self._handle_new_peer(peer_id)
        if peer_id in self.peer_queues:
            self.peer_queues[peer_id]._queue.max_size = MAX_QUEUED_RPCS  # upstream: 32, then loss
        # Upstream, a peer that spoke first is grafted a heartbeat late, and misses messages.
        for topic in [topic for topic, peers in self.peer_topics.items() if peer_id in peers]:
            await self.router.on_peer_subscribed(peer_id, topic)

    def part(self, peer_id: ID) -> None:
        self._handle_dead_peer(peer_id)

    def handle_subscription(self, origin_id: ID, sub_message: rpc_pb2.RPC.SubOpts) -> None:
        """Upstream, each peer may have a hundred names remembered, each as long as an RPC."""
        if len(sub_message.topicid) <= MAX_TOPIC_LENGTH:
            super().handle_subscription(origin_id, sub_message)

    def _peer_is_connected(self, peer_id: ID) -> bool:
        return self._is_member(str(peer_id))

    async def push_msg(self, msg_forwarder: ID, msg: rpc_pb2.Message) -> None:
        """Upstream, one message with a bad `key` ends the process."""
        if msg_forwarder != self.my_id and not self._is_msg_seen(msg):
            cost = 1 + msg.ByteSize() // 1000
            if not self._rate.allows(msg_forwarder, time.monotonic(), cost):
                return
        try:
            await super().push_msg(msg_forwarder, msg)
        except Exception as error:
            log.debug("gossip dropped", peer=str(msg_forwarder), cause=repr(error)[:200])

    async def validate_msg(self, msg_forwarder: ID, msg: rpc_pb2.Message) -> None:
        """Upstream, verdicts are cached by message id, which the author chooses."""
        if msg_forwarder == self.my_id:
            return
        (topic,) = msg.topicIDs
        if not self._on_message(topic, msg.data, str(ID(msg.from_id)), str(msg_forwarder)):
            raise ValidationError

    def notify_subscriptions(self, publish_message: rpc_pb2.Message) -> None:
        pass

    async def write_msg(self, stream: INetStream, rpc_msg: rpc_pb2.RPC) -> bool:
        """Upstream, every RPC carries a signed peer record, which is bigger than most RPCs."""
        rpc_msg.ClearField("senderRecord")
        return await super().write_msg(stream, rpc_msg)


class PatchedRelay(CircuitV2Protocol):
    async def hop(self, stream: INetStream) -> None:
        await self._handle_hop_stream(stream)

    async def stop(self, stream: INetStream) -> None:
        await self._handle_stop_stream(stream)

    def release(self, peer_id: ID) -> None:
        self.resource_manager._reservations.pop(peer_id, None)
        self._active_relays.pop(peer_id, None)

    async def _relay_data(self, src_stream: INetStream, dst_stream: INetStream, *_: Any) -> None:
        """Upstream, the end of one circuit closes another of the same peer, and not itself."""
        with suppress(Exception):
            while data := await src_stream.read(MAX_GOSSIP_BYTES):
                await dst_stream.write(data)
        await src_stream.reset()
        await dst_stream.reset()
