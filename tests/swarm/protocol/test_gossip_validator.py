import pytest

from gnusnode.base.limits import LruDict, RateLimiter
from gnusnode.swarm.protocol.gossip_validator import WINDOW, GossipValidator
from gnusnode.swarm.protocol.network import GossipTopic
from gnusnode.swarm.protocol.wire import BadPeer, encode, sign
from tests.support.peer_messages import ALICE, BOB


def gate(per_minute=1000):
    return GossipValidator(GossipTopic("notes/1", str, 20, per_minute), "notes")


def note(sequence, signer=ALICE):
    return sign(signer, "notes", "note", sequence)


def test_a_replay_is_ignored_however_late_it_comes():
    checks = gate()
    assert all(checks.admit(note(sequence), 0) for sequence in range(3 * WINDOW))
    assert not any(checks.admit(note(sequence), 1e9) for sequence in range(3 * WINDOW))


def test_a_message_that_was_overtaken_still_passes():
    checks = gate()
    assert all(checks.admit(note(sequence), 0) for sequence in (5, 3, 4))


def test_a_signer_that_lost_its_count_is_accepted_again_once_it_says_so():
    checks = gate()
    for sequence in range(1000, 1000 + WINDOW):
        checks.admit(note(sequence), 0)
    assert checks.admit(note(2), 0) is None
    checks.rewind(ALICE.peer_id, 1)
    assert checks.admit(note(2), 0) == "note"


def test_one_signers_flood_is_cut_and_costs_others_nothing():
    checks = gate(per_minute=6)
    assert sum(bool(checks.admit(note(sequence), 0)) for sequence in range(20)) == 6
    assert checks.admit(note(0, BOB), 0)
    assert checks.admit(note(20), 10)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"junk", "malformed"),
        (encode(note(1, BOB)), "another's name"),
        (encode(sign(ALICE, "notes", "long" * 6)), "limit"),
        (encode(sign(ALICE, "notes", 12)), "malformed"),
        (encode(sign(ALICE, "another topic", "note")), "signature"),
    ],
    ids=range(5),
)
def test_what_no_honest_node_forwards_is_rejected(data, cause):
    with pytest.raises(BadPeer, match=cause):
        gate().admit(gate().unwrap(data, ALICE.peer_id), 0)


def test_a_table_keeps_only_what_was_set_last():
    table = LruDict(2)
    for key in "abac":
        table[key] = None
    assert list(table) == ["a", "c"]


def test_a_long_silence_saves_up_only_a_minutes_worth():
    rate = RateLimiter(3)
    rate.allows("peer", 0)
    assert sum(rate.allows("peer", 1e6) for _ in range(10)) == 3
