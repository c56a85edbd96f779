"""Two devices with one identity, on real hosts."""

import shutil

import pytest

from gnusnode.swarm.membership.handshake import CLONE, CLONE_DOMAIN, CloneClaim
from gnusnode.swarm.p2p import dialer
from gnusnode.swarm.p2p.transport import Libp2pTransport
from gnusnode.swarm.protocol.identity import load_identity
from gnusnode.swarm.protocol.wire import sign
from tests.support.hosts import hosts_in, neighbours, peer_id, until


@pytest.fixture
async def hosts(tmp_path):
    async with hosts_in(tmp_path) as running:
        yield running


async def start_clone(hosts, original, *bootstrap, **options):
    shutil.copytree(hosts.folder / original, hosts.folder / "clone")
    clone = hosts.build("clone", *bootstrap, **options)
    clone.renewals = []
    clone.on_renewed = lambda: clone.renewals.append(load_identity(clone._home).peer_id)
    return await hosts.run(clone)


async def test_the_later_of_two_takes_a_new_identity_and_the_first_is_not_disturbed(hosts):
    hub = await hosts.start("hub")
    till = await hosts.start("till", hub)
    await until(lambda: neighbours(hub))
    link = hub.transport.host.neighbours[peer_id(till)]
    clone = await start_clone(hosts, "till", hub)
    await until(lambda: clone.renewals)
    assert link.alive and clone.renewals != [peer_id(till)]
    assert peer_id(till) in (hosts.folder / "clone/identity.former.json").read_text()


async def test_no_other_member_can_make_a_node_give_up_its_identity(hosts):
    till = await hosts.start("till")
    liar = await hosts.start("liar", till)
    await until(lambda: neighbours(liar) and neighbours(till))
    instance = liar.network.roster.neighbours[peer_id(till)].introduction.instance
    other = bytes(16)
    signed_by_till = sign(till.network.identity, CLONE_DOMAIN, other)  # which anyone can ask for
    for proof in sign(liar.network.identity, CLONE_DOMAIN, instance), signed_by_till:
        before = till.network.standing(peer_id(liar))
        async with liar.network.open(peer_id(till), CLONE) as stream:
            await stream.send(CloneClaim(instance, proof))
            await until(lambda before=before: till.network.standing(peer_id(liar)) < before)
    assert load_identity(till._home) == till.network.identity


async def test_under_a_hub_that_cannot_tell_them_apart_they_back_off_and_say_why(
    hosts, monkeypatch
):
    async def cannot_tell(*_):
        pass

    monkeypatch.setattr(Libp2pTransport, "_refuse_clone", cannot_tell)
    monkeypatch.setattr(dialer, "MAX_BRIEF", 1)
    hub = await hosts.start("hub")
    till = await hosts.start("till", hub, settings={"listen": ()})
    clone = await start_clone(hosts, "till", hub, settings={"listen": ()})
    await until(lambda: any("gnusnode reset" in str(each.status()) for each in (till, clone)))


async def test_a_copy_of_the_bootstrap_node_says_why_it_finds_nobody(hosts):
    hub = await hosts.start("hub")
    clone = await start_clone(hosts, "hub", hub)
    assert "own identity" in clone.status()["swarm"]["unreachable"][peer_id(hub)]
