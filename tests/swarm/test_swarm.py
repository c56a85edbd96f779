"""Joining, on real hosts."""

import socket
import subprocess
import sys
import time

import pytest
import trio

from gnusnode.base.errors import SettingError
from gnusnode.swarm.gossip_catchup import BACKLOG, Missed, Wanted
from gnusnode.swarm.membership import handshake
from gnusnode.swarm.protocol.network import StreamProtocol, Unreachable
from gnusnode.swarm.protocol.profile import Profile
from tests.support.hosts import KEY, LOOPBACK, gossips, hosts_in, neighbours, peer_id, until
from tests.support.peer_messages import ALICE

DIAL_ONLY = {"listen": ()}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"/ip4/127.0.0.1/tcp/{probe.getsockname()[1]}"


def problems(swarm):
    return " ".join(swarm.status()["swarm"]["unreachable"].values())


async def test_nodes_find_each_other_and_rejoin_after_the_bootstrap_has_died(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        by_name = {"bootstrap": (hub.addresses[0].replace("ip4/127.0.0.1", "dns4/localhost"),)}
        first = await hosts.start("first", settings=by_name, profile=lambda: Profile(model="m"))
        await until(lambda: neighbours(first))
        second = await hosts.start("second", settings=by_name | DIAL_ONLY)
        await until(lambda: len(neighbours(second)) == 2)

        await hosts.stop(hub)
        await until(lambda: neighbours(second) == {peer_id(first)})
        await hosts.stop(second)
        second = await hosts.start("second", settings=by_name | DIAL_ONLY)
        await until(
            lambda: [peer["latency_ms"] is not None for peer in second.status()["peers"]] == [True]
        )
        (peer,) = second.status()["peers"]
        assert (peer["profile"]["model"], peer["tenants"]) == ("m", ["default"])


async def test_a_bootstrap_node_that_starts_late_or_restarts_is_joined(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        fixed = {"listen": (free_address(),)}
        address = f"{fixed['listen'][0]}/p2p/{peer_id(hosts.build('hub'))}"
        leaf = await hosts.start("leaf", settings={"bootstrap": (address,)} | DIAL_ONLY)
        for _ in range(2):
            await until(lambda: "refused" in problems(leaf))
            hub = await hosts.start("hub", settings=fixed)
            await until(lambda: neighbours(leaf) and not problems(leaf))
            await hosts.stop(hub)


async def test_two_nodes_that_dial_each_other_at_once_keep_one_connection(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        a, b = await hosts.start("a"), await hosts.start("b")
        async with trio.open_nursery() as nursery:
            for one, other in (a, b), (b, a):
                one.address_book.suggest(peer_id(other), other._presence.direct)
                nursery.start_soon(
                    one.transport.host.dial, one.address_book.addresses(peer_id(other))[0]
                )
        await until(
            lambda: all(
                neighbours(s) and len(s.transport.host.switch.get_connections()) == 1
                for s in (a, b)
            )
        )
        async with a.network.open(peer_id(b), BACKLOG) as stream:
            await stream.send(Wanted(("nothing",)))
            assert await stream.receive(Missed) == Missed(())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"key": bytes(32)}, "swarm key is not this node's. Compare"),
        ({"key": KEY[:16] + bytes(16)}, "swarm key is not this node's. If keys were replaced"),
        ({"key": None}, "it has a swarm key and this node has none"),
        ({"settings": {"name": "other"}}, "swarm.name is 'gnus' and this node's is 'other'"),
    ],
)
async def test_a_node_that_does_not_belong_is_told_why_and_learns_nothing(tmp_path, options, cause):
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        outsider = await hosts.start("outsider", hub, **options)
        await until(lambda: problems(outsider))
        assert cause in problems(outsider)
        assert not outsider.network.members() and not hub.network.members()


async def test_another_protocol_version_is_named(tmp_path, monkeypatch):
    greeting = handshake.Greeting
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")

        async def from_the_future(self, frames, peer, introduce):
            await frames.send(greeting(2, "9.0"))
            await trio.sleep_forever()

        monkeypatch.setattr(
            hub.transport, "_handshake", type("Later", (), {"exchange": from_the_future})()
        )
        leaf = await hosts.start("leaf", hub)
        await until(lambda: problems(leaf))
        assert "protocol version 2 (gnusnode 9.0) and this node speaks 1" in problems(leaf)


async def test_a_bootstrap_address_with_the_wrong_peer_id_is_named(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        wrong = hub.addresses[0].replace(peer_id(hub), ALICE.peer_id)
        leaf = await hosts.start("leaf", settings={"bootstrap": (wrong,)})
        await until(lambda: problems(leaf))
        assert "another peer id" in problems(leaf)


async def test_a_node_whose_clock_went_back_to_1970_rejoins_and_is_accepted(tmp_path, monkeypatch):
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub", key=None)
        leaf = await hosts.start("leaf", hub, key=None)
        await until(lambda: neighbours(hub))
        await hosts.stop(leaf)

        monkeypatch.setattr(time, "time", time.monotonic)
        profile = Profile(model="old")
        await hosts.start("leaf", hub, key=None, profile=lambda: profile)
        await until(lambda: [each.profile for each in hub.network.members()] == [profile])
        profile = Profile(model="new")
        await until(lambda: [each.profile for each in hub.network.members()] == [profile])


async def test_nodes_that_only_dial_out_talk_through_a_relay(tmp_path):
    echo = StreamProtocol("echo/1", 1_000_000)

    async def answer(stream):
        await stream.send(await stream.receive(bytes))

    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub", tenants={}, settings={"relay": True})
        a, b, c = [await hosts.start(name, hub, settings=DIAL_ONLY) for name in "abc"]
        b.network.serve(echo, answer)
        await until(lambda: len(neighbours(a)) == len(neighbours(b)) == 3)
        await until(lambda: "/p2p-circuit/" in str(b.addresses))

        await hosts.stop(c)  # the end of one circuit must not touch another
        await until(lambda: len(neighbours(a)) == len(neighbours(b)) == 2)
        await until(lambda: len(a.transport.host.switch.get_connections()) == 2)  # none crossed
        assert not a.transport.gossip.peers.keys() & {b.transport.host.get_id()}
        async with a.network.open(peer_id(b), echo) as stream:
            await stream.send(bytes(600_000))
            assert await stream.receive(bytes) == bytes(600_000)
            assert stream.member.tenants == {"default"}


async def test_a_full_bootstrap_node_still_gives_newcomers_other_addresses(tmp_path, monkeypatch):
    monkeypatch.setattr("gnusnode.swarm.p2p.transport.CROWDED_STAY_S", 2)
    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub", settings={"max_connections": 1, "neighbours": 1})
        first = await hosts.start("first", hub)
        await until(lambda: neighbours(hub))
        second = await hosts.start("second", hub)
        await until(lambda: neighbours(second) == neighbours(hub) == {peer_id(first)})


async def test_a_full_hub_is_a_fault_at_both_ends_and_is_left_in_peace(tmp_path, monkeypatch):
    monkeypatch.setattr("gnusnode.swarm.p2p.transport.CROWDED_STAY_S", 0.5)
    monkeypatch.setattr("gnusnode.swarm.p2p.dialer.FIRST_FULL_RETRY_S", 3)

    def faults(swarm):
        return " ".join(swarm.transport.faults())

    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub", settings={"max_connections": 1, "relay": True})
        first = await hosts.start("first", hub, settings=DIAL_ONLY)
        await until(lambda: first.addresses)
        assert not faults(hub)
        second, visits = await hosts.start("second", hub, settings=DIAL_ONLY), []
        hub.network.on_join(visits.append)
        await until(lambda: faults(second))
        assert "was full" in faults(second) and "holds 1 peers, and turns 1 away" in faults(hub)
        await trio.sleep(1)  # in which it wants the hub again, as the relay to `first`
        assert len(visits) == 1 and "reset" not in problems(second) and not faults(first)

        await hosts.stop(first)
        await until(lambda: second.addresses)
        assert not faults(second) and not faults(hub)


@pytest.mark.parametrize(("hard", "held", "soft"), [(4096, 1024, 1824), (1024, 624, 1024)])
def test_a_node_raises_its_limit_of_open_files_or_holds_fewer_peers(hard, held, soft):
    script = (
        "from resource import *; from gnusnode.swarm.p2p.tcp import make_room;"
        f"setrlimit(RLIMIT_NOFILE, (1024, {hard}));"
        "print(make_room(1024), getrlimit(RLIMIT_NOFILE)[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{held} {soft}\n"


async def test_a_flood_of_announcements_still_reaches_members_with_a_port(tmp_path, monkeypatch):
    monkeypatch.setattr("gnusnode.swarm.p2p.transport.COPIES_PER_MINUTE", 1)
    profile = Profile()

    def models(swarm):
        return {each.profile.model for each in swarm.network.members()}

    async with hosts_in(tmp_path) as hosts:
        hub, alone = await hosts.start("hub"), {"neighbours": 1}
        other_hub = await hosts.start("other", hub, settings=alone)
        leaf = await hosts.start("leaf", hub, settings=DIAL_ONLY | alone)
        await hosts.start("news", hub, settings=DIAL_ONLY | alone, profile=lambda: profile)
        await until(lambda: len(neighbours(hub)) == 3 and gossips(other_hub) and gossips(leaf))
        profile = Profile(model="new")
        await until(lambda: "new" in models(other_hub))
        await trio.sleep(0.1)
        assert "new" not in models(leaf)


async def test_a_node_goes_offline_at_its_cap_and_a_restart_does_not_reset_it(tmp_path):
    flood = StreamProtocol("flood/1", 50_000)

    async def answer(stream):
        while True:
            await stream.send(bytes(10_000))

    async with hosts_in(tmp_path) as hosts:
        hub = await hosts.start("hub")
        hub.network.serve(flood, answer)
        leaf = await hosts.start("leaf", hub, settings={"monthly_cap_mb": 5})
        await until(lambda: neighbours(leaf))
        with pytest.raises(Unreachable):
            async with leaf.network.open(peer_id(hub), flood) as stream:
                while True:
                    await stream.receive(bytes)
        await until(lambda: leaf.status()["swarm"]["state"] == "capped")
        assert 450_000 < leaf.meter.sent + leaf.meter.received < 600_000

        await hosts.stop(leaf)
        leaf = await hosts.start("leaf", hub, settings={"monthly_cap_mb": 5})
        assert (leaf.status()["swarm"]["state"], leaf.meter.sent) == ("capped", 0)


async def test_a_taken_port_is_an_error(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        first = await hosts.start("first")
        second = hosts.build("second", settings={"listen": (first.addresses[0],)})
        with pytest.raises(SettingError, match="address already in use"):
            await second.run()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"listen": ("4001",)}, "swarm.listen cannot be '4001'"),
        ({"listen": ("/ip4/127.0.0.1/tcp/70000",)}, "ports end"),
        ({"listen": ("/dns4/localhost/tcp/1",)}, "listens on an /ip4"),
        ({"bootstrap": (LOOPBACK,)}, "must end in /p2p/ID"),
        ({"bootstrap": ("/ip4/127.0.0.1/tcp/1/p2p/abc",)}, "not the peer id"),
        ({"name": "a/b"}, "swarm.name"),
        ({"listen": (), "relay": True}, "swarm.relay needs swarm.listen"),
    ],
)
async def test_a_wrong_setting_is_named(tmp_path, settings, cause):
    async with hosts_in(tmp_path) as hosts:
        with pytest.raises(SettingError, match=cause):
            hosts.build("node", settings=settings)
