from gnusnode.swarm.membership.reputation import NEWCOMER, QUARANTINE_S, PeerReputation
from tests.support.hosts import hosts_in


def test_a_newcomer_weighs_little_and_earns_more():
    reputation = PeerReputation()
    assert reputation.of("peer", 0) == NEWCOMER
    reputation.reward("peer", 1000, 0)
    assert reputation.of("peer", 0) == 1


def test_a_peer_that_keeps_failing_is_quarantined_once_and_returns_as_a_newcomer():
    reputation = PeerReputation()
    assert [reputation.penalize("peer", "lies", 1, 0) for _ in range(6)] == [0, 0, 0, 0, 1, 0]
    reputation.reward("peer", 100, 1)
    assert (reputation.of("peer", 1), reputation.causes(1)) == (0, {"peer": "lies"})
    assert (reputation.of("peer", QUARANTINE_S), reputation.causes(QUARANTINE_S)) == (NEWCOMER, {})


def test_a_long_good_record_buys_bounded_credit():
    reputation = PeerReputation()
    reputation.reward("peer", 1e6, 0)
    assert reputation.penalize("peer", "lies", 25, 0)


async def test_standing_and_quarantine_survive_a_kill(tmp_path):
    async with hosts_in(tmp_path) as hosts:
        before = hosts.build("node").network  # It is never stopped, so nothing is saved at exit.
        before.reward("honest", 10)
        before.penalize("liar", "lies", 5)
        after = hosts.build("node")
    assert after.network.standing("honest") == before.standing("honest") > NEWCOMER
    assert after.status()["swarm"]["quarantined"] == {"liar": "lies"}


def test_a_quarantine_goes_on_for_the_time_that_it_had_left():
    before, after = PeerReputation(), PeerReputation()
    before.penalize("peer", "lies", 5, 9000)
    after.restore(before.dump(9000 + QUARANTINE_S - 60), 0)
    assert after.quarantined("peer", 59) and not after.quarantined("peer", 60)
