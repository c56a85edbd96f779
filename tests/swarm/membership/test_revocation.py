import pytest
from nacl.bindings import crypto_core_ed25519_add

from gnusnode.base.home import Home
from gnusnode.base.tenants import Tenant
from gnusnode.swarm.membership import revocation
from gnusnode.swarm.membership.operators import Operators, new_swarm_key
from gnusnode.swarm.membership.revocation import RevocationStore
from gnusnode.swarm.protocol.identity import Identity, peer_id_of
from gnusnode.swarm.protocol.keys import Keys
from gnusnode.swarm.protocol.wire import BadPeer
from tests.support.hosts import hosts_in, neighbours, peer_id, until
from tests.support.peer_messages import ALICE, BOB

OPERATOR = Identity(bytes([9]) * 32)
KEY = new_swarm_key(OPERATOR)
TENANTS = {"acme": Tenant("acme", "keyed", bytes(range(32)))}


def issue(operator, *arguments):
    return revocation.issue(operator, KEY[:16], *arguments)


def device(folder, identity, *revocations, key=KEY):
    (folder / identity.peer_id).mkdir(exist_ok=True)
    keys = Keys(TENANTS, key)
    held = RevocationStore(Home(folder / identity.peer_id), identity, keys)
    for decree in revocations:
        held.adopt(decree)
    return keys.swarm_key, keys.tenant_key("acme")


def test_only_kept_devices_get_the_new_keys_and_they_keep_them(tmp_path):
    decree = issue(OPERATOR, 1, [ALICE.peer_id, BOB.peer_id], [BOB.peer_id])
    old = (KEY, TENANTS["acme"].key)
    new = device(tmp_path, ALICE, decree)
    assert new[0] != old[0] and new[1] != old[1]
    assert device(tmp_path, ALICE) == new
    assert device(tmp_path, BOB, decree) == device(tmp_path, Identity(), decree) == old


def test_the_latest_revocation_is_enough_and_an_older_one_changes_nothing(tmp_path):
    first, second = (issue(OPERATOR, epoch, [ALICE.peer_id, BOB.peer_id], []) for epoch in (1, 2))
    assert device(tmp_path, ALICE, first, second) == device(tmp_path, BOB, second, first)


def test_two_revocations_of_one_epoch_settle_the_same_way_everywhere(tmp_path):
    one, other = (issue(OPERATOR, 1, [ALICE.peer_id, BOB.peer_id], []) for _ in range(2))
    assert device(tmp_path, ALICE, one, other) == device(tmp_path, BOB, other, one)


def store(folder, *revocations, appointments=()):
    folder.mkdir(exist_ok=True)
    held = RevocationStore(Home(folder), ALICE, Keys(TENANTS, KEY))
    held.adopt(*revocations, appointments=appointments)
    return held


def test_a_revocation_that_loses_shuts_its_device_out_until_a_later_one_names_it(tmp_path):
    missed, stale = issue(OPERATOR, 1, [], [BOB.peer_id]), issue(OPERATOR, 2, [BOB.peer_id], [])
    assert (
        store(tmp_path / "a", missed, stale).digest == store(tmp_path / "b", stale, missed).digest
    )
    assert store(tmp_path / "a").revoked == {BOB.peer_id}
    again = issue(OPERATOR, 3, [], [BOB.peer_id])
    assert list(store(tmp_path / "a", again, missed).held) == [again]


def test_a_replaced_key_keeps_what_was_in_force_and_loses_all_that_it_signs_later(tmp_path):
    new, first = Identity(), Operators(KEY[:16])
    honest = issue(OPERATOR, 1, [ALICE.peer_id], [BOB.peer_id])
    chain = (first.appoint(OPERATOR, [new.public_key], [honest]),)
    stolen = issue(OPERATOR, 99, [BOB.peer_id], [ALICE.peer_id])
    assert store(tmp_path, stolen).revoked == {ALICE.peer_id}
    for held in store(tmp_path, honest, appointments=chain), store(tmp_path, stolen):
        assert list(held.held) == [honest]
    assert device(tmp_path, ALICE, honest)[0] == held._keys.swarm_key

    rival = first.appoint(OPERATOR, [BOB.public_key], [])
    further = first.extended(chain).appoint(OPERATOR, [BOB.public_key], [])
    for forged in (rival,), (rival, further), (*chain, further), (*chain, *chain):
        with pytest.raises(BadPeer, match="appointment"):
            store(tmp_path, appointments=forged)
    assert store(tmp_path, issue(new, 2, [], [BOB.peer_id])).latest.key == new.public_key


def test_a_device_invited_after_a_revocation_gets_the_tenant_keys_right(tmp_path):
    decree = issue(OPERATOR, 1, [ALICE.peer_id], [])
    current = device(tmp_path, ALICE, decree)
    assert device(tmp_path, BOB, decree, key=current[0]) == current


def test_a_device_that_is_left_out_does_not_fall_back_to_its_first_keys(tmp_path):
    before = device(tmp_path, ALICE, issue(OPERATOR, 1, [ALICE.peer_id], []))
    assert device(tmp_path, ALICE, issue(OPERATOR, 2, [], [])) == device(tmp_path, ALICE) == before


def test_a_member_whose_key_takes_no_box_cannot_hold_up_a_revocation(tmp_path):
    of_order_two = (2**255 - 20).to_bytes(32, "little")
    odd = peer_id_of(crypto_core_ed25519_add(BOB.public_key, of_order_two))
    decree = issue(OPERATOR, 1, [ALICE.peer_id, odd], [BOB.peer_id])
    assert device(tmp_path, ALICE, decree)[0] != KEY


@pytest.mark.parametrize("key", [KEY, None], ids=lambda key: "keyed" if key else "keyless")
def test_nobody_but_the_operator_can_revoke(tmp_path, key):
    with pytest.raises(BadPeer, match="did not sign"):
        device(tmp_path, ALICE, issue(BOB, 1, [ALICE.peer_id], []), key=key)


async def test_a_stolen_device_is_shut_out_and_an_offline_one_rejoins(tmp_path):
    async with hosts_in(tmp_path) as hosts:

        async def start(name, *bootstrap):
            return await hosts.start(name, *bootstrap, key=KEY, tenants=TENANTS)

        hub = await start("hub")
        online, offline, stolen = [await start(name, hub) for name in ("on", "off", "stolen")]
        await until(lambda: len(neighbours(hub)) == len(neighbours(online)) == 3)
        await hosts.stop(offline)

        hub.adopt(issue(OPERATOR, 1, hub.known_members(), [peer_id(stolen)]))
        offline, disguised = await start("off", hub), await start("disguised", hub)
        kept = {peer_id(each) for each in (hub, online, offline)}
        await until(
            lambda: all(neighbours(s) == kept - {peer_id(s)} for s in (hub, online, offline))
        )
        assert all(member.tenants == {"acme"} for member in offline.network.members())

        for thief, cause in (stolen, "revoked this node"), (disguised, "keys were replaced"):
            causes = lambda thief=thief: str(thief.status()["swarm"]["unreachable"])  # noqa: E731
            await until(lambda cause=cause, causes=causes: cause in causes())
            assert not neighbours(thief) & kept
            with pytest.raises(BadPeer):
                thief.network.keys.unseal("acme", hub.network.keys.seal("acme", b"new"))
