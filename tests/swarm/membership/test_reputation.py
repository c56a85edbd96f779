from gnusnode.swarm.membership.reputation import NEWCOMER, QUARANTINE_S, PeerReputation


def test_a_newcomer_weighs_little_and_earns_more():
    standings = PeerReputation()
    assert standings.of("peer", 0) == NEWCOMER
    standings.commend("peer", 1000, 0)
    assert standings.of("peer", 0) == 1


def test_a_peer_that_keeps_failing_is_quarantined_once_and_returns_as_a_newcomer():
    standings = PeerReputation()
    assert [standings.blame("peer", "lies", 1, 0) for _ in range(6)] == [0, 0, 0, 0, 1, 0]
    standings.commend("peer", 100, 1)
    assert (standings.of("peer", 1), standings.causes(1)) == (0, {"peer": "lies"})
    assert (standings.of("peer", QUARANTINE_S), standings.causes(QUARANTINE_S)) == (NEWCOMER, {})


def test_a_long_good_record_buys_bounded_credit():
    standings = PeerReputation()
    standings.commend("peer", 1e6, 0)
    assert standings.blame("peer", "lies", 25, 0)
