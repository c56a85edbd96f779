import json
from contextlib import suppress
from dataclasses import dataclass, fields, replace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gnusnode.base.constants import DRAFTERS, ROLES, VERIFIERS
from gnusnode.inference.chat import job as chat
from gnusnode.inference.chat.job import CallDelta, Delta
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.policy.outcome import DrafterStats
from gnusnode.swarm.protocol.wire import BadPeer, decode, encode
from gnusnode.swarm.routing import messages
from gnusnode.swarm.routing.client import AnswerAccumulator
from gnusnode.swarm.routing.messages import (
    ROUTE,
    RouteReply,
    RouteRequest,
    Unsupported,
    from_delta,
    from_done,
    from_request,
    to_delta,
    to_done,
    to_request,
)
from tests.swarm.routing.vectors import ASK, DELTA, DONE, FILE, JOB, TOKEN, VALID, vectors

KINDS = {"Ask": RouteRequest, "Reply": RouteReply}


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


def sent(frame):
    return decode(encode(frame), type(frame), ROUTE.max_bytes)


def with_options(job, **options):
    change = structs.replace if isinstance(job, msgspec.Struct) else replace
    return change(job, options=change(job.options, **options))


@pytest.mark.parametrize(
    "job",
    [
        JOB,
        replace(JOB, sampling=SamplingParams(repeat_penalty=1.1, repeat_last_n=-1)),
        replace(JOB, reasoning_effort="none", template_args={"enable_thinking": False}),
        replace(JOB, model="gpt-4o", parallel_tool_calls=None),
        with_options(JOB, specialist="orders@0f", min_confidence=0.9, learn=False),
        with_options(JOB, specialist=False, drafters=frozenset(), verify=()),
    ],
)
def test_a_job_survives_the_round_trip(job):
    assert from_request(sent(to_request(job, "model"))) == job


@pytest.mark.parametrize(
    ("own", "wire", "not_sent"),
    [
        (Delta, messages.WireDelta, set()),
        (type(TOKEN), messages.WireToken, set()),
        (type(DONE), messages.WireAnswer, {"logprob", "reasoning", "withheld"}),
        (type(DONE.account), messages.WireStats, {"from_peers"}),
    ],
)
def test_each_field_of_an_answer_is_sent_unless_a_client_can_do_without_it(own, wire, not_sent):
    assert {each.name for each in fields(own)} - set(wire.__struct_fields__) == not_sent


def test_an_answer_survives_the_round_trip():
    delta = replace(DELTA, reasoning="Hm.")
    done = replace(DONE, specialist=chat.SpecialistId("orders", 2, "0f"), confidence=0.5)
    assert (from_delta(sent(to_delta(delta))), from_done(sent(to_done(done)))) == (delta, done)


def test_fields_that_an_ask_leaves_out_take_the_documented_defaults():
    frame = encode({"job": {"id": "a", "sampling": {}, "prompt": "Hi"}, "fingerprint": "model"})
    job = from_request(decode(frame, messages.RouteRequest, len(frame)))
    assert job == chat.Job("a", SamplingParams(), prompt="Hi", options=job.options)
    assert (job.tenant, job.options.learn, job.options.on_failure) == ("default", True, "report")
    assert job.options.drafters is None


def test_a_job_with_a_later_field_is_routed_only_while_that_has_its_default(monkeypatch):
    @dataclass(frozen=True)
    class LaterJob(chat.Job):
        later: int = 0

    monkeypatch.setattr(messages, "Job", LaterJob)
    assert to_request(LaterJob(**vars(JOB)), ASK.fingerprint) == ASK
    with pytest.raises(Unsupported, match="`later`"):
        to_request(LaterJob(**vars(JOB), later=1), ASK.fingerprint)


@pytest.mark.parametrize(
    "job",
    [
        with_options(ASK.job, role="later"),
        with_options(ASK.job, verify=("schema", "later")),
        with_options(ASK.job, on_failure="later"),
        structs.replace(ASK.job, tool_choice="later"),
        structs.replace(ASK.job, messages=(messages.WireMessage("later", "Ping"),)),
    ],
)
def test_an_unknown_name_that_could_change_the_answer_is_read_and_not_served(job):
    request = sent(replace(ASK, job=job))
    with pytest.raises(Unsupported, match="later"):
        from_request(request)


def test_an_unknown_name_that_only_changes_speed_is_dropped():
    job = with_options(ASK.job, drafters=(*DRAFTERS, "later"), speculation="later")
    assert from_request(sent(replace(ASK, job=job))) == JOB
    delta = to_delta(replace(DELTA, tokens=(replace(TOKEN, drafter="later"),)))
    assert from_delta(sent(delta)).tokens[0].drafter is None


def test_unknown_names_are_dropped_from_an_answers_figures():
    def received(answer):
        return from_done(sent(to_done(answer)))

    account = replace(DONE.account, by_drafter=DONE.account.by_drafter | {"later": DrafterStats(1)})
    verdicts = DONE.verdicts | {"later": chat.Verdict(True, "", 0)}
    later = replace(DONE, account=account, shadow=account, verdicts=verdicts, role="later")
    assert received(later) == replace(DONE, shadow=DONE.account, role="primary_draft")
    with pytest.raises(Unsupported):
        received(replace(DONE, finish_reason="later"))


@pytest.mark.parametrize(
    "change",
    [
        {"sampling": SamplingParams(seed=2**70)},
        {"sampling": SamplingParams(temperature=3)},
        {"prediction": "a" * messages.ROUTE.max_bytes},
        {"prediction": "\ud800"},
    ],
)
def test_a_job_that_a_peer_would_find_malformed_is_not_sent(change):
    with pytest.raises(Unsupported):
        to_request(replace(JOB, **change), "model")


def test_this_nodes_limits_and_lists_are_those_that_every_release_accepts():
    """A peer penalizes what is beyond its own limits, so these may neither rise nor fall."""
    assert (chat.MAX_TOOLS, chat.MAX_STOPS, chat.MAX_STOP_LENGTH) == (128, 16, 256)
    assert (chat.MAX_BIASES, chat.MAX_BIAS, chat.MAX_PENALTY) == (1024, 100, 2)
    assert (chat.MAX_TEMPERATURE, chat.MAX_TOP_LOGPROBS) == (2, 20)
    assert len(DRAFTERS) <= 16 and len(ROLES) <= 16  # in a profile
    assert len(VERIFIERS) <= 8  # in an outcome event
