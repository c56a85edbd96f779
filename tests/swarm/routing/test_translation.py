from dataclasses import dataclass, fields, replace

import pytest

from gnusnode.chat import job as chat
from gnusnode.constants import DRAFTERS, ROLES, VERIFIERS
from gnusnode.engine.request import SamplingParams, Timings, Token
from gnusnode.model.messages import Message, Tool, ToolCall
from gnusnode.policy.outcome import DrafterStats, SpeculationStats
from gnusnode.swarm.protocol.wire import decode, encode
from gnusnode.swarm.routing import messages, translation
from gnusnode.swarm.routing.translation import (
    Unsupported,
    from_ask,
    from_delta,
    from_done,
    to_ask,
    to_delta,
    to_done,
)
from tests.swarm.routing.vectors import ASK, DELTA, DONE, JOB, TOKEN

WIRE_CLASSES = {
    chat.Job: messages.WireJob,
    chat.JobOptions: messages.Options,
    SamplingParams: messages.Sampling,
    Message: messages.ChatMessage,
    Tool: messages.ToolSpec,
    ToolCall: messages.Call,
    chat.Delta: messages.WireDelta,
    chat.CallDelta: messages.CallPart,
    Token: messages.WireToken,
    chat.Answer: messages.Done,
    chat.SpecialistId: messages.WireSpecialist,
    chat.Verdict: messages.WireVerdict,
    Timings: messages.WireTimings,
    SpeculationStats: messages.WireStats,
    DrafterStats: messages.WireDrafterStats,
}

# Fields that the wire lacks, by class. Each needs a default. In a job, that default must mean what
# release 0.1.0 does, and any other value keeps the job at home. In a delta or an answer, a routed
# job gets the default, so the field must be one that a client can do without.
NOT_SENT = {
    chat.Answer: {"logprob", "reasoning"},  # The deltas carry the reasoning.
    SpeculationStats: {"from_peers"},
}


@pytest.mark.parametrize(("own", "sent"), WIRE_CLASSES.items())
def test_every_field_is_sent_or_is_listed_as_not_sent(own, sent):
    expected = {each.name for each in fields(sent)} | NOT_SENT.get(own, set())
    assert {each.name for each in fields(own)} == expected


def test_fields_that_an_ask_leaves_out_take_the_documented_defaults():
    frame = encode({"job": {"id": "a", "sampling": {}, "prompt": "Hi"}, "fingerprint": "model"})
    job = from_ask(decode(frame, messages.Ask, len(frame)))
    assert job == chat.Job("a", SamplingParams(), prompt="Hi", options=job.options)
    assert (job.tenant, job.options.learn, job.options.on_failure) == ("default", True, "report")
    assert job.options.drafters is None


def test_a_job_and_its_answer_survive_the_round_trip():
    assert from_ask(to_ask(JOB, "model")) == JOB
    assert from_delta(to_delta(DELTA)) == DELTA
    assert from_done(to_done(DONE)) == DONE


def test_a_job_with_a_later_field_is_routed_only_while_that_has_its_default(monkeypatch):
    @dataclass(frozen=True)
    class LaterJob(chat.Job):
        later: int = 0

    monkeypatch.setattr(translation, "Job", LaterJob)
    assert to_ask(LaterJob(**vars(JOB)), ASK.fingerprint) == ASK
    with pytest.raises(Unsupported, match="`later`"):
        to_ask(LaterJob(**vars(JOB), later=1), ASK.fingerprint)


def with_options(job, **options):
    return replace(job, options=replace(job.options, **options))


@pytest.mark.parametrize(
    "job",
    [
        replace(JOB, sampling=replace(JOB.sampling, repeat_penalty=1.1, repeat_last_n=-1)),
        replace(JOB, reasoning_effort="none"),
        replace(JOB, template_args={"enable_thinking": False}),
        with_options(JOB, specialist="orders@0f"),
        with_options(JOB, min_confidence=0.9),
    ],
)
def test_a_field_of_the_second_version_is_never_sent_in_the_first(job):
    assert from_ask(to_ask(job, "model")) == job
    with pytest.raises(Unsupported, match="cannot carry"):
        to_ask(job, "model", first_version=True)


def test_the_first_version_is_sent_what_the_release_would_have_sent():
    job = replace(with_options(JOB, specialist=False), model="gpt-4o", parallel_tool_calls=None)
    assert from_ask(to_ask(job, "model")) == job
    released = replace(ASK, job=replace(ASK.job, parallel_tool_calls=False))
    assert to_ask(job, ASK.fingerprint, first_version=True) == released


def test_reasoning_and_a_specialists_confidence_survive_the_round_trip():
    delta = replace(DELTA, reasoning="Hm.")
    done = replace(DONE, specialist=chat.SpecialistId("orders", 2, "0f"), confidence=0.5)
    assert (from_delta(to_delta(delta)), from_done(to_done(done))) == (delta, done)


@pytest.mark.parametrize(
    "change",
    [
        lambda job: with_options(job, role="later"),
        lambda job: with_options(job, verify=("schema", "later")),
        lambda job: with_options(job, on_failure="later"),
        lambda job: replace(job, tool_choice="later"),
        lambda job: replace(job, messages=(replace(job.messages[0], role="later"),)),
    ],
)
def test_an_unknown_name_that_could_change_the_answer_is_neither_sent_nor_served(change):
    with pytest.raises(Unsupported, match="later"):
        to_ask(change(JOB), "model")
    with pytest.raises(Unsupported, match="later"):
        from_ask(replace(ASK, job=change(ASK.job)))


def test_an_unknown_name_that_only_changes_speed_is_dropped_both_ways():
    hints = {"drafters": (*messages.DRAFTERS, "later"), "speculation": "later", "route": "later"}
    assert to_ask(with_options(JOB, **hints), ASK.fingerprint) == ASK
    assert from_ask(replace(ASK, job=with_options(ASK.job, **hints))) == from_ask(ASK)


@pytest.mark.parametrize(("done", "translate"), [(DONE, to_done), (to_done(DONE), from_done)])
def test_unknown_names_are_dropped_from_an_answers_figures(done, translate):
    by_drafter = {**done.account.by_drafter, "later": DrafterStats(1)}
    account = replace(done.account, by_drafter=by_drafter)
    verdicts = {**done.verdicts, "later": chat.Verdict(True, "", 0)}
    read = translate(
        replace(done, account=account, shadow=account, verdicts=verdicts, role="later")
    )
    assert read == translate(replace(done, shadow=done.account, role="primary_draft"))
    with pytest.raises(Unsupported):
        translate(replace(done, finish_reason="later"))


def test_a_token_from_an_unknown_drafter_counts_as_undrafted():
    delta = replace(DELTA, tokens=(replace(TOKEN, drafter="later"),))
    assert to_delta(delta).tokens[0].drafter is from_delta(delta).tokens[0].drafter is None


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
        to_ask(replace(JOB, **change), "model")


def test_this_nodes_limits_and_lists_are_those_that_the_first_release_accepts():
    """A peer penalizes what is beyond its own limits, so these may neither rise nor fall."""
    assert (chat.MAX_TOOLS, chat.MAX_STOPS, chat.MAX_STOP_LENGTH) == (128, 16, 256)
    assert (chat.MAX_BIASES, chat.MAX_BIAS, chat.MAX_PENALTY) == (1024, 100, 2)
    assert (chat.MAX_TEMPERATURE, chat.MAX_TOP_LOGPROBS) == (2, 20)
    assert len(DRAFTERS) <= 16 and len(ROLES) <= 16  # in a profile
    assert len(VERIFIERS) <= 8  # in an outcome event
