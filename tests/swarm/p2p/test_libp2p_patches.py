"""Bugs of py-libp2p as it ships. The misbehaving peer is always one of our own hosts."""

from contextlib import suppress
from struct import pack

import pytest
import trio
import trio.lowlevel
from libp2p.pubsub.gossipsub import PROTOCOL_ID_V11
from libp2p.pubsub.pb import rpc_pb2
from libp2p.stream_muxer.yamux import yamux
from libp2p.utils.varint import encode_uvarint, encode_varint_prefixed

from gnusnode.swarm.membership.roster import PROFILES
from gnusnode.swarm.p2p import discovery, libp2p_patches
from gnusnode.swarm.p2p.host import SPARE_CONNECTIONS, Host
from gnusnode.swarm.protocol.address import Address
from gnusnode.swarm.protocol.network import GossipTopic, StreamProtocol, Unreachable
from tests.support.hosts import hosts_in, neighbours, peer_id, swarm_of, until
from tests.support.peer_messages import ALICE

ECHO = StreamProtocol("echo/1", max_bytes=2_000_000, per_minute=1000)
NOTES = GossipTopic("notes/1", str, max_bytes=100, per_minute=100)
MULTISTREAM = encode_varint_prefixed(b"/multistream/1.0.0\n")


async def echo(stream):
    await stream.send(await stream.receive(bytes))


async def leave(_):
    pass


async def linger(_):
    await trio.sleep_forever()


def serve_echo(index, swarm):
    swarm.network.serve(ECHO, echo)


async def echoes(client, server, data=b"ping"):
    async with client.network.open(peer_id(server), ECHO) as stream:
        await stream.send(data)
        return await stream.receive(bytes) == data


def link(client, server):
    return client.transport.host.neighbours[peer_id(server)]


async def answer_to(swarm, data):
    """What a bare socket gets for these bytes, up to a refusal or the end."""
    address, answer = Address.parse(swarm.addresses[0]), b""
    async with await trio.open_tcp_stream(address.host, address.port) as socket:
        await socket.send_all(data)
        with trio.fail_after(8), suppress(trio.BrokenResourceError):
            while not answer.endswith(b"na\n") and (more := await socket.receive_some()):
                answer += more
    return answer


async def test_plaintext_is_refused_and_a_huge_protocol_id_is_not_awaited(tmp_path):
    async with swarm_of(tmp_path, 1) as (node,):
        for protocol in b"/plaintext/2.0.0\n", b"/secio/1.0.0\n":
            answer = await answer_to(node, MULTISTREAM + encode_varint_prefixed(protocol))
            assert answer.endswith(b"na\n")
        assert await answer_to(node, MULTISTREAM + encode_uvarint(2**40)) == MULTISTREAM


async def test_connections_that_have_closed_leave_room_for_more(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        node = await hosts.start("node", settings={"max_connections": 1})
        stranger = Host(ALICE, node.meter, 100, leave)
        async with stranger.running():
            for _ in range(SPARE_CONNECTIONS + 5):
                visit = await stranger.dial(Address.parse(node.addresses[0]))
                await visit.settled.wait()
                await until(lambda: not node.transport.host.switch.connections)
        member = await hosts.start("member", node)
        await until(lambda: neighbours(member))


async def test_a_stranger_gets_no_gossip_no_lookup_and_no_service(tmp_path, monkeypatch):
    monkeypatch.setattr("gnusnode.swarm.p2p.transport.HELLO_S", 1)
    async with swarm_of(tmp_path, 2, prepare=serve_echo) as (node, _):
        stranger = Host(ALICE, node.meter, 1, linger)
        async with stranger.running():
            visit = await stranger.dial(Address.parse(node.addresses[0]))
            with suppress(Unreachable):
                async with visit.open(PROTOCOL_ID_V11) as pipe:
                    wish = rpc_pb2.RPC.SubOpts(
                        subscribe=True, topicid=node.network.domain(PROFILES)
                    )
                    await pipe.write(
                        encode_varint_prefixed(
                            rpc_pb2.RPC(subscriptions=[wish]).SerializeToString()
                        )
                    )
            with pytest.raises(Unreachable):
                await discovery.find_nodes(visit, b"key")
            assert ALICE.peer_id not in str(node.transport.gossip.peer_topics)
            await visit.gone.wait()


async def test_broken_gossip_neither_ends_the_node_nor_stays_in_memory(tmp_path):
    received = []

    def prepare(index, swarm):
        serve_echo(index, swarm)
        swarm.network.subscribe(NOTES, received.append)

    async with swarm_of(tmp_path, 2, prepare=prepare) as (peer, node):
        session, topic = node.transport, node.network.domain(NOTES)
        bad_key = rpc_pb2.Message(
            from_id=b"x", seqno=b"1", topicIDs=[topic], key=b"\xff", signature=b"s"
        )
        made_up = rpc_pb2.ControlMessage(prune=[rpc_pb2.ControlPrune(topicID="made up")])
        long = rpc_pb2.RPC.SubOpts(subscribe=True, topicid="x" * 100_000)
        for data in [
            rpc_pb2.RPC(subscriptions=[long]).SerializeToString(),
            rpc_pb2.RPC(publish=[bad_key], control=made_up).SerializeToString(),
            b"\xff\xff not protobuf",
        ]:
            async with link(peer, node).open(PROTOCOL_ID_V11) as pipe:
                await pipe.write(encode_varint_prefixed(data))
                if data.startswith(b"\xff"):
                    with pytest.raises(Unreachable):
                        await pipe.read(1)
        assert await echoes(peer, node)
        await peer.network.publish(NOTES, "still here")
        await until(lambda: received)
        await until(lambda: not session.router.recent_message_deliveries)
        assert node.transport is session and "made up" not in session.router.back_off
        assert long.topicid not in session.gossip.peer_topics


async def test_gossip_from_a_node_that_restarts_at_once_is_not_taken_for_a_repeat(tmp_path):
    received = []
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        hub.network.subscribe(NOTES, received.append)
        for life in range(1, 4):
            leaf = await hosts.start("leaf", hub)
            for _ in range(10):
                await leaf.network.publish(NOTES, "note")
            await until(lambda life=life: len(received) == 10 * life)
            await hosts.stop(leaf)


async def test_a_hub_gossips_to_every_leaf(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        for index in range(14):
            await hosts.start(f"leaf{index}", hub, settings={"listen": ()})
        mesh = hub.transport.router.mesh
        await until(lambda: len(mesh.get(hub.network.domain(PROFILES), ())) == 14)
        assert not hub.transport.router.mesh_heartbeat()[1]


async def test_a_cancelled_write_does_not_break_the_connection(tmp_path):
    async with swarm_of(tmp_path, 2, prepare=serve_echo) as (client, server):
        before = link(client, server)
        ping = pack(yamux.YAMUX_HEADER_FORMAT, 0, yamux.TYPE_PING, yamux.FLAG_SYN, 0, 0)
        for ticks in range(8):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(before.connection.muxed_conn._write_frame, ping)
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
        assert await echoes(client, server) and link(client, server) is before


async def test_streams_are_cheap_and_leave_nothing_behind(tmp_path):
    async with swarm_of(tmp_path, 2, prepare=serve_echo) as (client, server):
        assert await echoes(client, server, bytes(1_500_000))
        sent = client.meter.sent
        for _ in range(20):
            assert await echoes(client, server)
        assert client.meter.sent - sent < 20 * 1200
        muxers = [
            link(*pair).connection.muxed_conn for pair in [(client, server), (server, client)]
        ]
        await until(lambda: all(len(muxer.streams) == 2 for muxer in muxers))  # gossip, each way


@pytest.mark.parametrize("flood", ["bytes", "streams"])
async def test_a_peer_that_floods_the_muxer_is_cut_off(tmp_path, flood):
    async with swarm_of(tmp_path, 2) as (peer, node):
        node.network.serve(ECHO, linger)
        victim, muxer = link(node, peer), link(peer, node).connection.muxed_conn
        victim.connection.muxed_conn.max_unread = libp2p_patches.STRANGER_UNREAD_BYTES
        with suppress(Exception):
            if flood == "streams":
                for _ in range(libp2p_patches.MAX_STREAMS + 1):
                    await muxer.open_stream()
            else:
                stream = await link(peer, node).new_stream("/gnus/echo/1")
                stream.muxed_stream.send_window = 2**30
                await stream.write(bytes(2 * libp2p_patches.STRANGER_UNREAD_BYTES))
        await until(victim.gone.is_set, timeout_s=8)


async def test_a_peer_that_falls_silent_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(libp2p_patches, "KEEPALIVE_S", 0.2)
    async with swarm_of(tmp_path, 2) as (first, second):
        dialled, deaf = link(second, first), link(first, second)
        monkeypatch.setattr(libp2p_patches, "STALL_S", 0.5)

        async def say_nothing(frame):
            await trio.lowlevel.checkpoint()

        deaf.connection.muxed_conn._write_frame = say_nothing
        await until(dialled.gone.is_set)
