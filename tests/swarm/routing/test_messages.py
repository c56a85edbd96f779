import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gnusnode.chat.job import CallDelta, Delta
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.routing.accumulator import AnswerAccumulator
from gnusnode.swarm.routing.messages import ROUTE, Ask, Reply
from tests.swarm.routing.vectors import DONE, FILE, JOB, TOKEN, VALID, vectors

KINDS = {"Ask": Ask, "Reply": Reply}


def read(vector):
    return decode(bytes.fromhex(vector["hex"]), KINDS[vector["kind"]], ROUTE.max_bytes)


def test_the_frames_are_those_of_the_published_vectors():
    published = json.loads(FILE.read_text())
    assert published == vectors()
    assert {vector["name"]: read(vector) for vector in published["valid"]} == VALID
    for vector in published["invalid"]:
        with pytest.raises(BadPeer):
            read(vector)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(list(VALID.values())), st.data())
def test_a_damaged_frame_is_read_or_penalizes_the_peer(frame, data):
    damaged = bytearray(encode(frame))
    for _ in range(data.draw(st.integers(1, 4))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with suppress(BadPeer):
        assert isinstance(decode(bytes(damaged), type(frame), ROUTE.max_bytes), type(frame))


def test_calls_are_joined_from_their_deltas():
    assembly = AnswerAccumulator(JOB)
    assembly.add(Delta("On it.", (CallDelta(0, "{", "call_1", "ping"),), (TOKEN,)))
    assembly.add(Delta("", (CallDelta(0, "}"), CallDelta(1, "{}", "call_2", "ping")), (TOKEN,)))
    answer = assembly.complete(DONE)
    assert [call.arguments for call in answer.calls] == ["{}", "{}"]
    assert (answer.content, len(answer.tokens)) == ("On it.", 2)


@pytest.mark.parametrize(
    "delta",
    [
        Delta("", (CallDelta(0, "{}", "call_1", "format_disk"),), ()),
        Delta("", (CallDelta(1, "{}", "call_1", "ping"),), ()),
        Delta("", (CallDelta(-1, "{}"),), ()),
        Delta("", (), (TOKEN,) * (JOB.max_tokens + 1)),
        Delta("a" * 5_000_000, (), ()),
    ],
)
def test_a_peer_cannot_call_other_tools_or_write_without_end(delta):
    with pytest.raises(BadPeer):
        AnswerAccumulator(JOB).add(delta)
