from gnusnode.swarm.membership.directory import REPEAT_S, MemberDirectory, Neighbour
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import sign
from tests.support.peer_messages import ALICE, BOB


def test_a_distant_profile_expires_and_a_neighbours_does_not():
    members = MemberDirectory()
    members.join(Neighbour(frozenset(), 1, False), Profile(), sign(ALICE, "", None, 1))
    members.update(Profile(), sign(BOB, "", None, 1), now=0)
    assert set(members.current(3 * REPEAT_S)) == {ALICE.peer_id, BOB.peer_id}
    assert set(members.current(30 * REPEAT_S)) == {ALICE.peer_id}


def test_an_older_profile_never_replaces_a_newer():
    members = MemberDirectory()
    assert members.update(Profile(load=2), sign(BOB, "", None, 2), now=0)
    assert not members.update(Profile(load=1), sign(BOB, "", None, 1), now=0)
    assert members.entry(BOB.peer_id).profile.load == 2


def test_a_newcomer_takes_the_size_from_its_neighbours_but_not_from_one_liar():
    members = MemberDirectory()
    members.join(Neighbour(frozenset(), 40, False), Profile(), sign(ALICE, "", None))
    members.join(Neighbour(frozenset(), 10**9, False), Profile(), sign(BOB, "", None))
    assert members.size == 40
