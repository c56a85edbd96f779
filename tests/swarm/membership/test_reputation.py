from gnusnode.swarm.membership.reputation import NEWCOMER, QUARANTINE_S, PeerReputation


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
