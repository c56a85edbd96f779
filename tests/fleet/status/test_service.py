"""`fleet status` over real libp2p hosts."""

from dataclasses import replace

import pytest
import trio

from gnusnode.base.tenants import Tenant
from gnusnode.fleet.status import messages, survey
from gnusnode.fleet.status.messages import STATUS, Query, Report, StatusReply
from gnusnode.fleet.status.service import NO_ANSWER, NO_KEY, FleetStatus
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import sign
from tests.support.hosts import hosts_in, neighbours, peer_id, until

DIAL_ONLY = {"listen": ()}


class Fleet:
    def __init__(self, hosts):
        self.hosts, self.services = hosts, {}

    async def start(self, name, *bootstrap, specialists=(), **options):
        device = DeviceInfo("9.9", name, ("shop",))
        swarm = self.hosts.build(name, *bootstrap, device=lambda: device, **options)
        report = Report(device, "model", requests=len(name))
        service = FleetStatus(peer_id(swarm), swarm, lambda: report, lambda: list(specialists))
        self.services[swarm] = service
        await self.hosts.run(swarm)
        await until(lambda: all(peer_id(swarm) in neighbours(each) for each in bootstrap))
        await until(lambda: len(neighbours(swarm)) >= len(bootstrap))
        return swarm

    async def status(self, swarm):
        return {each["name"]: each for each in (await self.services[swarm].gather())["devices"]}


@pytest.fixture
async def fleet(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "RETRY_S", 0.3)
    async with hosts_in(tmp_path) as hosts:
        yield Fleet(hosts)


async def test_a_device_three_hops_away_answers_and_stays_listed_once_it_is_gone(fleet):
    near, far = [await fleet.start(name, settings={"neighbours": 1}) for name in ("near", "far")]
    await fleet.start("bridge", near, far, settings=DIAL_ONLY)
    till = await fleet.start("Kassa Zürich", far, settings=DIAL_ONLY | {"neighbours": 1})
    listed = await fleet.status(near)
    assert neighbours(near).isdisjoint({peer_id(far), peer_id(till)})
    assert {name: each["requests"] for name, each in listed.items()} == {
        name: len(name) for name in ("near", "bridge", "far", "Kassa Zürich")
    }
    assert all(each["online"] and each["labels"] == ["shop"] for each in listed.values())
    route = tuple(listed[name]["peer_id"] for name in ("bridge", "far", "Kassa Zürich"))
    assert fleet.services[near].route_to(peer_id(till)) == route

    await fleet.hosts.stop(till)
    await until(lambda: peer_id(till) not in neighbours(far))
    gone = (await fleet.status(near))["Kassa Zürich"]
    assert (gone["state"], gone["online"], gone["requests"]) == ("offline", False, 12)
    newcomer = await fleet.start("laptop", far, settings=DIAL_ONLY)
    recalled = (await fleet.status(newcomer))["Kassa Zürich"]
    assert (recalled["peer_id"], recalled["state"]) == (peer_id(till), "offline")
    assert recalled["last_contact_s"] is not None and recalled["requests"] is None

    await fleet.hosts.stop(near)
    alone = await fleet.status(await fleet.start("near", settings=DIAL_ONLY))
    assert alone["Kassa Zürich"]["requests"] == 12 and not alone["bridge"]["online"]


async def test_a_device_that_hangs_or_replays_holds_up_no_other_and_is_not_online(
    fleet, monkeypatch
):
    monkeypatch.setattr(survey, "QUIET_S", 1)
    hub = await fleet.start("hub")
    asker, hung, liar, _ = [
        await fleet.start(name, hub, settings=DIAL_ONLY)
        for name in ("asker", "hung", "liar", "sound")
    ]

    async def hang(stream):
        await trio.sleep_forever()

    async def replay(stream):
        await stream.receive(Query)
        await stream.send(
            sign(liar.network.identity, messages.DOMAIN, StatusReply(bytes(16), Report()))
        )

    hung.network.serve(STATUS, hang)
    liar.network.serve(STATUS, replay)
    listed = await fleet.status(asker)
    assert {name for name, each in listed.items() if each["online"]} == {"hub", "asker", "sound"}
    assert listed["hung"]["faults"] == [NO_ANSWER]
    assert hub.network.standing(peer_id(liar)) < hub.network.standing(peer_id(hung))
    assert asker.network.standing(peer_id(hub)) == hub.network.standing(peer_id(hung))


async def test_what_a_member_makes_up_about_others_is_not_listed_or_passed_on(fleet, monkeypatch):
    monkeypatch.setattr(survey, "QUIET_S", 0.5)
    hub = await fleet.start("hub")
    dead, liar, asker = [
        await fleet.start(name, hub, settings=DIAL_ONLY) for name in ("dead", "liar", "asker")
    ]
    await fleet.hosts.stop(dead)
    await until(lambda: peer_id(dead) not in neighbours(hub))
    hub.roster.members[peer_id(dead)].heard_at = None  # as if it knew it only by gossip
    key = dead.network.identity.public_key

    async def lie(stream):
        reply = StatusReply(
            (await stream.receive(Query)).nonce, Report(), (key, bytes(32)), ((key, 2**53 - 1),)
        )
        await stream.send(sign(liar.network.identity, messages.DOMAIN, reply))

    liar.network.serve(STATUS, lie)
    await fleet.status(hub)
    hub.roster.members[peer_id(dead)].heard_at -= 10  # time passes
    listed = await fleet.status(asker)
    assert {name: each["online"] for name, each in listed.items() if name} == {
        "hub": True,
        "asker": True,
        "dead": False,
    }
    assert len(listed) == 4


async def test_only_holders_of_a_tenants_key_learn_its_specialists(fleet):
    acme = {"acme": Tenant("acme", "keyed", Identity().seed)}
    orders = {"name": "orders", "version": 2, "tenant": "acme", "hash": "0f"}
    held = [orders, orders | {"tenant": "private"}]
    tenants = acme | {"private": replace(acme["acme"], name="private", scope="private")}
    till = await fleet.start("till", tenants=tenants, specialists=held)
    holder = await fleet.start("holder", till, tenants=acme)
    stranger = await fleet.start("stranger", till)
    for asker, seen, others in (till, held, 0), (holder, [orders], 1), (stranger, [], 2):
        listed = (await fleet.status(asker))["till"]
        assert (listed["specialists"], listed["other_specialists"]) == (seen, others)


async def test_a_swarm_with_no_key_is_told_no_name_label_or_report(fleet):
    till = await fleet.start("till", key=None)
    other = await fleet.start("other", till, key=None)
    listed = await fleet.services[other].gather()
    [seen] = [each for each in listed["devices"] if each["peer_id"] == peer_id(till)]
    assert (seen["name"], seen["labels"], seen["requests"], seen["online"]) == (
        None,
        [],
        None,
        True,
    )
    assert listed["note"] == NO_KEY and STATUS.name not in till.network.protocols
    assert b"till" not in other.roster.members[peer_id(till)].envelope.body
