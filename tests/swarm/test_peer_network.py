"""Gossip, streams and reputation, on real hosts."""

from dataclasses import replace

import pytest
import trio

from gnusnode.swarm.membership.reputation import NEWCOMER
from gnusnode.swarm.protocol.network import GossipTopic, StreamProtocol, Unreachable
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, encode
from tests.support.hosts import hosts_in, neighbours, peer_id, swarm_of, until

NOTES = GossipTopic("notes/1", str, max_bytes=100, per_minute=500)
TALK = StreamProtocol("talk/1", max_bytes=100, max_streams=1)


class Ear:
    def __init__(self, swarm):
        self.received = []
        swarm.network.subscribe(NOTES, self)

    def __call__(self, received):
        if received.message == "lie":
            raise BadPeer("a lie")
        if received.message == "bug":
            raise ZeroDivisionError
        self.received.append((received.message, received.signer, received.via))


async def line_of_three(hosts):
    """The ends accept no connections, so whatever passes between them passes the middle."""
    middle = hosts.build("middle")
    ears = [Ear(middle)]
    await hosts.run(middle)
    ends = [hosts.build(name, middle, settings={"listen": ()}) for name in ("near", "far")]
    ears += map(Ear, ends)
    for end in ends:
        await hosts.run(end)
    return ends[0], middle, ends[1], ears[2]


async def test_gossip_sent_with_no_pause_crosses_a_line_of_three(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        near, middle, far, ear = await line_of_three(hosts)
        await near.network.publish(NOTES, "first")
        await until(lambda: ear.received)
        assert ear.received == [("first", peer_id(near), peer_id(middle))]

        for number in range(100):  # the library's queues hold 32, and it allows 10 a second
            await near.network.publish(NOTES, str(number))
        await until(lambda: len(ear.received) == 101 and len(far.network.members()) == 2)
        assert neighbours(far) == {peer_id(middle)}


async def test_bad_gossip_is_not_forwarded_and_ends_in_quarantine(tmp_path, failed):
    async with hosts_in(tmp_path) as hosts:
        near, middle, far, ear = await line_of_three(hosts)
        dropped = []
        middle.network.on_quarantine(dropped.append)
        first = await near.network.publish(NOTES, "first")
        await until(lambda: ear.received)

        async def send(data):
            await near.transport.publish(near.network.domain(NOTES), data)

        await send(encode(first))
        await near.network.publish(NOTES, "bug")
        await near.network.publish(NOTES, "second")
        await until(lambda: len(ear.received) == 2)
        assert middle.network.standing(peer_id(near)) == NEWCOMER

        await near.network.publish(NOTES, "lie")
        await send(encode(replace(first, sequence=first.sequence + 100)))
        for junk in b"", b"junk", bytes(1000):
            await send(junk)
        await until(lambda: dropped and not neighbours(near))
        assert dropped == list(middle.status()["swarm"]["quarantined"]) == [peer_id(near)]
        assert [each.peer_id for each in middle.network.members()] == [peer_id(far)]
        assert [message for message, *_ in ear.received] == ["first", "second"]
        assert far.network.standing(peer_id(middle)) == NEWCOMER


async def test_load_is_announced_only_by_a_node_that_serves_others(tmp_path):
    load = 0

    def profile(index):
        return Profile(serves_others=index == 1, load=load, context=load * (index == 2))

    async with swarm_of(tmp_path, 3, profile=profile) as (watcher, server, shy):
        load = 3
        await until(lambda: watcher.network.member(peer_id(server)).profile.load == 3)
        await until(lambda: watcher.network.member(peer_id(shy)).profile.context == 3)
        assert watcher.network.member(peer_id(shy)).profile.load == 0


async def test_a_stream_survives_every_way_that_another_can_end(tmp_path, failed):
    hung_up = trio.Event()

    async def answer(stream):
        match await stream.receive(str):
            case "echo":
                await stream.send(stream.member.peer_id)
            case "crash":
                raise ZeroDivisionError
            case "wait":
                await stream.send("waiting")
                with pytest.raises(Unreachable):
                    await stream.receive(str)
                hung_up.set()

    async with swarm_of(tmp_path, 2) as (client, server):
        server.network.serve(TALK, answer)

        async def ask(request, kind=str, service=TALK):
            async with client.network.open(peer_id(server), service) as stream:
                await stream.send(request)
                return await stream.receive(kind)

        for request in "crash", "close":
            with pytest.raises(Unreachable, match="hung up"):
                await ask(request)
        with pytest.raises(Unreachable, match="does not speak /gnus/talk/2"):
            await ask("echo", service=replace(TALK, name="talk/2"))

        async with client.network.open(peer_id(server), TALK) as stream:
            await stream.send("wait")
            assert await stream.receive(str) == "waiting"
            with pytest.raises(Unreachable):
                await ask("echo")  # one stream too many
            with pytest.raises(Unreachable, match=r"no answer in 0\.05 s"):
                await stream.receive(str, timeout_s=0.05)
        await hung_up.wait()
        assert server.network.standing(peer_id(client)) == NEWCOMER

        with pytest.raises(Unreachable):
            await ask("x" * 200, service=replace(TALK, max_bytes=1000))
        assert server.network.standing(peer_id(client)) < NEWCOMER
        with pytest.raises(BadPeer):
            await ask("echo", kind=int)
        assert client.network.standing(peer_id(server)) < NEWCOMER

        assert await ask("echo") == peer_id(client)


async def test_a_node_that_is_offline_publishes_to_nobody_and_opens_nothing(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        network = hosts.build("idle").network
        assert (await network.publish(NOTES, "note")).signer == network.identity.peer_id
        with pytest.raises(Unreachable, match="offline"):
            async with network.open("anyone", TALK):
                pass
