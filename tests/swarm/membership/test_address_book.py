from gnusnode.base.home import Home
from gnusnode.swarm.membership.address_book import LAST_BOOTSTRAP_RETRY_S, LAST_RETRY_S, AddressBook
from gnusnode.swarm.membership.roster import Roster
from gnusnode.swarm.protocol.address import Address, from_peer
from tests.support.peer_messages import ALICE, ANNOUNCEMENT, BOB, ENVELOPE

ADDRESS = Address("ip4", "127.0.0.1", 4001, peer=ALICE.peer_id)


def test_members_addresses_outlive_a_restart_and_suggested_ones_do_not(tmp_path):
    roster = Roster(Home(tmp_path), "ours")
    roster.update(ANNOUNCEMENT, ENVELOPE)
    AddressBook(roster, []).suggest(BOB.peer_id, (ADDRESS,))
    roster.save()
    restarted = AddressBook(Roster(Home(tmp_path), "ours"), [])
    assert restarted.reachable() == [ALICE.peer_id]
    assert restarted.addresses(ALICE.peer_id) == (ADDRESS,)


def test_retries_slow_down_but_never_stop(tmp_path):
    address_book = AddressBook(Roster(Home(tmp_path), "ours"), [ADDRESS])
    for peer_id, slowest in (ALICE.peer_id, LAST_BOOTSTRAP_RETRY_S), (BOB.peer_id, LAST_RETRY_S):
        address_book.missed(peer_id, "refused", 0)
        assert address_book.retry_at(peer_id) < 1
        address_book.missed(peer_id, "refused", 1e7)
        assert address_book.retry_at(peer_id) == 1e7 + slowest


def test_addresses_that_nobody_should_dial_are_dropped():
    hosts = ["ip4/0.0.0.0", "ip4/224.0.0.1", "ip4/169.254.0.1", "ip6/fe80::1", "ip6/127.0.0.1"]
    assert from_peer([f"/{host}/tcp/1" for host in hosts] + ["/ip4/127.0.0.1/udp/1"]) == ()
