"""`fleet status` over real libp2p hosts."""

import time
from collections import Counter
from dataclasses import asdict, replace

import pytest
import trio

from gnusnode.base import failures
from gnusnode.base.tenants import Tenant
from gnusnode.fleet.status import messages, service, survey
from gnusnode.fleet.status.messages import STATUS, Query, Report, StatusReply
from gnusnode.fleet.status.service import NO_ANSWER, NO_KEY, NOT_REACHED, FleetStatus
from gnusnode.swarm import swarm as swarm_module
from gnusnode.swarm.p2p.dialer import Dialer
from gnusnode.swarm.protocol.identity import Identity
from gnusnode.swarm.protocol.profile import DeviceInfo
from gnusnode.swarm.protocol.wire import sign
from tests.support.hosts import hosts_in, neighbours, peer_id, until

DIAL_ONLY = {"listen": ()}
CAPPED = {"monthly_cap_mb": 1}


class Fleet:
    def __init__(self, hosts):
        self.hosts, self.services, self.asked = hosts, {}, Counter()

    async def start(self, name, *bootstrap, specialists=(), **options):
        device = DeviceInfo("9.9", name, ("shop",))
        swarm = self.hosts.build(name, *bootstrap, device=lambda: device, **options)

        def report():
            self.asked[name] += 1
            return Report(device, "model", requests=len(name))

        status = FleetStatus(peer_id(swarm), swarm, report, lambda: list(specialists))
        self.services[swarm] = status
        await self.hosts.run(swarm)
        await until(lambda: all(peer_id(swarm) in neighbours(each) for each in bootstrap))
        await until(lambda: len(neighbours(swarm)) >= len(bootstrap))
        return swarm

    async def status(self, swarm, asker="person"):
        listed = await self.services[swarm].gather(asker)
        return {each["name"]: each for each in listed["devices"]}


async def hang(stream):
    await trio.sleep_forever()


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
    # As large as one can be, since release 0.2.0 takes no more than 384 bytes of it.
    orders = {"name": "o" * 64, "version": 2**32, "tenant": "acme", "hash": "0f" * 32}
    orders |= dict.fromkeys(("named", "exact", "near", "missed"), 2**40)
    orders["answers"] = asdict(messages.Tally(2**42, 2**42, 2**40, 2**40, 2**40))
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
    listed = await fleet.services[other].gather("person")
    [seen] = [each for each in listed["devices"] if each["peer_id"] == peer_id(till)]
    assert (seen["name"], seen["labels"], seen["requests"], seen["online"]) == (
        None,
        [],
        None,
        True,
    )
    assert listed["note"] == NO_KEY and STATUS.name not in till.network.protocols
    assert b"till" not in other.roster.members[peer_id(till)].envelope.body


def traffic(swarm):
    return swarm.meter.sent + swarm.meter.received


async def test_polls_ask_a_device_with_a_cap_once_and_show_the_age_of_its_figures(fleet):
    hub = await fleet.start("hub")
    van = await fleet.start("van", hub, settings=DIAL_ONLY | CAPPED)
    await fleet.start("till", hub, settings=DIAL_ONLY)
    await trio.sleep(1.5)  # for what a newcomer is told
    before = traffic(van)
    await fleet.status(hub, "operator")
    await trio.sleep(1)
    cost, contact = traffic(van) - before, fleet.services[hub]._contacts
    assert cost / contact[van.network.identity.public_key].pause_s < 0.05 * 1e6 / (30 * 86400)
    for _ in range(30):
        listed = await fleet.status(hub, "operator")
    assert (fleet.asked["van"], fleet.asked["till"]) == (1, 31)
    assert listed["van"]["online"] and listed["van"]["age_s"] >= 1 > listed["till"]["age_s"]
    assert (await fleet.status(hub))["van"]["age_s"] == 0 and fleet.asked["van"] == 2

    await fleet.hosts.stop(van)
    await until(lambda: peer_id(van) not in neighbours(hub))
    assert (await fleet.status(hub, "operator"))["van"]["state"] == "offline"


async def test_all_who_poll_share_one_allowance_of_a_device(fleet):
    van = await fleet.start("van", settings=CAPPED)
    pauses = []
    for name in "one", "two", "three":
        asker = await fleet.start(name, van, settings=DIAL_ONLY)
        await fleet.status(asker, "anyone")
        pauses.append(fleet.services[asker]._contacts[van.network.identity.public_key].pause_s)
    assert pauses[2] > 2.9 * pauses[0] > 0
    assert fleet.asked["one"] == 2  # by itself: no poll passed through the van


async def test_polls_of_a_node_with_a_cap_or_by_a_tenant_give_what_was_last_heard(fleet):
    hub = await fleet.start("hub")
    await fleet.start("till", hub, settings=DIAL_ONLY)
    van = await fleet.start("van", hub, settings=DIAL_ONLY | CAPPED)
    await until(lambda: len(van.roster.members) == 2)
    listed = await fleet.status(van, "operator")
    assert (listed["hub"]["state"], listed["till"]["state"]) == ("online", "unknown")
    await fleet.status(van)
    assert (await fleet.status(van, "operator"))["till"]["requests"] == 4
    assert (fleet.asked["hub"], fleet.asked["till"]) == (1, 1)
    for _ in range(10):
        await fleet.status(hub, "anyone")
    assert fleet.asked["till"] == 2


async def test_a_poll_that_hangs_up_or_meets_an_older_release_still_pauses(fleet, monkeypatch):
    monkeypatch.setattr(service, "FIRST_PAUSE_S", 60)
    hub = await fleet.start("hub")
    old, hung = [await fleet.start(name, hub, settings=DIAL_ONLY) for name in ("old", "hung")]
    asked = []

    async def as_before(stream):
        asked.append(await stream.receive(Query))
        reply = {"nonce": asked[-1].nonce, "report": {"device": {"name": "old"}, "requests": 7}}
        await stream.send(sign(old.network.identity, messages.DOMAIN, reply))

    old.network.serve(STATUS, as_before)
    hung.network.serve(STATUS, hang)
    with trio.move_on_after(1.5):
        await fleet.status(hub, "operator")
    listed = (await fleet.status(hub, "operator"))["old"]
    assert (len(asked), listed["online"], listed["requests"]) == (1, True, 7)
    assert listed["answers"] is None


async def test_a_device_behind_an_overloaded_hub_is_not_called_offline(fleet, monkeypatch):
    monkeypatch.setattr(survey, "QUIET_S", 0.3)
    hub = await fleet.start("hub")
    asker, _ = [await fleet.start(name, hub, settings=DIAL_ONLY) for name in ("asker", "till")]
    answer, delays = fleet.services[hub]._streams._answer, [0]

    async def slowly(stream):
        await trio.sleep(delays.pop() if delays else 2)
        await answer(stream)

    hub.network.serve(STATUS, slowly)
    assert (await fleet.status(asker))["till"]["online"]
    monkeypatch.setattr(survey, "MAX_S", 1.5)
    delays.append(0)
    till = (await fleet.status(asker))["till"]
    assert (till["state"], till["faults"]) == ("unknown", [NOT_REACHED])


async def test_the_last_contact_with_a_cut_off_device_is_when_it_last_sent_something(fleet):
    hub = await fleet.start("hub")
    till = await fleet.start("till", hub, settings=DIAL_ONLY)
    link = hub.transport.host.neighbours[peer_id(till)]
    hub.roster.members[peer_id(till)].heard_at = time.monotonic() - 5000  # when it joined
    assert hub.roster.silent_s(peer_id(till)) < 60
    link._muxer.heard_at -= 300
    hub._save()
    hub.roster.leave(peer_id(till))
    assert 300 <= hub.roster.silent_s(peer_id(till)) < 360


async def test_a_forgotten_device_comes_back_only_by_itself(fleet):
    hub = await fleet.start("hub")
    office, till = [await fleet.start(name, hub, settings=DIAL_ONLY) for name in ("office", "till")]
    await fleet.status(office)
    await fleet.hosts.stop(till)
    await until(lambda: peer_id(till) not in neighbours(hub))
    assert office.roster.forget([peer_id(till)])
    await fleet.hosts.stop(office)
    office = await fleet.start("office", hub, settings=DIAL_ONLY)
    assert set(await fleet.status(office)) == {"hub", "office"}
    assert "till" in await fleet.status(hub) and peer_id(till) not in office.known_members()
    await fleet.start("till", hub, settings=DIAL_ONLY)
    assert (await fleet.status(office))["till"]["online"]


async def test_a_host_that_crashes_starts_again_and_is_a_fault(fleet, monkeypatch, failed):
    monkeypatch.setattr(swarm_module, "RESTART_S", 0)
    with monkeypatch.context() as broken:
        broken.setattr(Dialer, "run", lambda dialer: broken.undo() or 1 / 0)
        hub = await fleet.start("hub")
        await until(lambda: failures.counts() and hub.addresses)
    await fleet.start("till", hub)
    assert "Internal error in the swarm's host" in "".join(failures.describe())
