from contextlib import suppress
from dataclasses import replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.swarm.learning.outcome_events import Event
from gnusnode.swarm.membership.roster import Announcement
from gnusnode.swarm.protocol.address import from_peer
from gnusnode.swarm.protocol.profile import Profile
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode, printable, sign, verify
from tests.support.peer_messages import ALICE, ANNOUNCEMENT, BOB, EVENT, MESSAGES

LIMIT = 100_000
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


def decodes_or_blames(data, kind):
    with suppress(BadPeer):
        message = decode(data, kind, LIMIT)
        assert decode(encode(message), kind, LIMIT) == message


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: type(message).__name__)
def test_a_message_survives_the_wire_and_no_part_of_one_passes(message):
    data = encode(message)
    assert decode(data, type(message), LIMIT) == message
    for length in range(len(data)):
        with pytest.raises(BadPeer):
            decode(data[:length], type(message), LIMIT)


@seeded
@given(st.sampled_from(MESSAGES), st.integers(0), st.integers(0, 4), st.binary(max_size=6))
def test_damaged_bytes_decode_or_penalize_the_peer(message, place, cut, patch):
    data = encode(message)
    place %= len(data)
    decodes_or_blames(data[:place] + patch + data[place + cut :], type(message))


@seeded
@given(st.sampled_from(MESSAGES), st.integers(0), anything)
def test_any_value_in_any_field_decodes_or_penalizes_the_peer(message, place, value):
    fields = msgspec.msgpack.decode(encode(message))
    fields[sorted(fields)[place % len(fields)]] = value
    decodes_or_blames(encode(fields), type(message))


@seeded
@given(
    st.lists(
        st.sampled_from(
            [
                "ip4",
                "ip6",
                "dns4",
                "tcp",
                "p2p",
                "p2p-circuit",
                "1",
                "::1",
                "127.0.0.1",
                ALICE.peer_id,
                "",
                "é",
            ]
        )
    )
)
def test_any_address_from_a_peer_parses_or_is_skipped(parts):
    for address in from_peer(["/" + "/".join(parts), "/ip4/127.0.0.1/tcp/1/" + "/".join(parts)]):
        assert from_peer([str(address)]) == (address,)


@pytest.mark.parametrize(
    "data",
    [
        b"\x81\xa5roles\xdd\x7f\xff\xff\xff",  # a list of two billion
        b"\x81\xa1x" + b"\x91" * 60_000,  # nested beyond any stack
        b"\x81\xa5model\xa1\xff",
        encode({"model": "\x1b[2J"}),
        encode({"model": "name\n"}),
        encode({"load": -1}),
        encode({"roles": ["code"] * 17}),
        encode({}) + b"\0",
        encode({"x": bytes(LIMIT)}),
    ],
    ids=range(9),
)
def test_a_hostile_profile_penalizes_the_peer_in_printable_words(data):
    with pytest.raises(BadPeer) as raised:
        decode(data, Profile, LIMIT)
    assert str(raised.value).isprintable()


@pytest.mark.parametrize("number", [float("nan"), float("inf"), 8.1])
def test_an_offset_must_be_finite_and_small(number):
    with pytest.raises(BadPeer, match="offset"):
        decode(encode(replace(EVENT, offset=number)), Event, LIMIT)


def test_fields_from_a_later_release_are_skipped():
    assert decode(encode({"load": 2, "wings": [1]}), Profile, LIMIT) == Profile(load=2)


def test_any_model_name_can_be_announced():
    profile = Profile(model=printable("模型\n" * 100))
    assert decode(encode(profile), Profile, LIMIT) == profile


def test_a_signature_covers_signer_domain_sequence_and_body():
    envelope = sign(ALICE, "here", ANNOUNCEMENT, 5)
    assert verify(envelope, "here", Announcement, LIMIT) == ANNOUNCEMENT
    assert envelope.signer == ALICE.peer_id
    for forged, domain in [
        (envelope, "there"),
        (replace(envelope, key=BOB.public_key), "here"),
        (replace(envelope, key=bytes(32)), "here"),
        (replace(envelope, sequence=6), "here"),
        (replace(envelope, body=encode(Announcement(Profile()))), "here"),
    ]:
        with pytest.raises(BadPeer, match="signature"):
            verify(forged, domain, Announcement, LIMIT)
