"""Drafts change how many passes an answer takes, and nothing else."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gnusnode.base.errors import BadRequest
from gnusnode.inference.engine.request import SamplingParams
from tests.support.engines import (
    FixedGovernor,
    Scripted,
    complete,
    ids,
    oracle,
    request_for,
    running_engine,
)

COUNT = "Count from 1 to 300, with commas."
PERSON = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 20},
        "favourite_colour": {"enum": ["deep red", "pale blue"]},
        "age_in_years": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["first_name", "favourite_colour", "age_in_years"],
    "additionalProperties": False,
}


async def plain(model, request):
    async with running_engine(model) as engine:
        return await complete(engine, request, speculation="off")


async def test_400_greedy_tokens_are_the_same_with_speculation_on_and_off(model):
    endless = SamplingParams(logit_bias=tuple((token, -100.0) for token in model.stop_tokens))
    request = request_for(model, "Write a long story.", max_tokens=400, sampling=endless)
    async with running_engine(model) as engine:
        off = await complete(engine, request, speculation="off")
        on = await complete(engine, request)
    assert len(off.tokens) == off.account.passes == 400
    assert ids(on) == ids(off)
    assert on.account.passes < 380


@pytest.mark.parametrize(
    "sampling",
    [
        SamplingParams(),
        SamplingParams(temperature=1, seed=7),
        SamplingParams(temperature=1.3, top_p=0.9, top_k=50, min_p=0.01, seed=8, choice=1),
        SamplingParams(temperature=0.7, frequency_penalty=0.8, presence_penalty=0.4, seed=9),
        SamplingParams(repeat_penalty=1.6, repeat_last_n=12),
    ],
)
async def test_tokens_and_logprobs_ignore_a_drafter_that_is_sometimes_wrong(model, sampling):
    request = request_for(model, "Describe the sea.", sampling=sampling, top_logprobs=3)
    off = await plain(model, request)
    flawed = [token + (i % 5 == 4) for i, token in enumerate(ids(off))]
    async with running_engine(model, [oracle(flawed)]) as engine:
        on = await complete(engine, request)
    assert [replace(token, drafter=None) for token in on.tokens] == list(off.tokens)
    tally = on.account.by_drafter["vtg_lookup"]
    assert 0 < tally.accepted < tally.scheduled


async def test_forced_tokens_take_no_pass_of_their_own_unless_speculation_is_off(model):
    request = request_for(model, "Ada is 36 and likes blue. As JSON:", schema=PERSON, max_tokens=80)
    async with running_engine(model, []) as engine:
        off = await complete(engine, request, speculation="off")
        on = await complete(engine, request)
    assert ids(on) == ids(off)
    assert set(json.loads(on.text)) == set(PERSON["required"])
    assert off.account.passes == len(off.tokens)
    assert on.account.passes == len(on.tokens) - on.account.by_drafter["schema_rule"].accepted
    assert on.account.passes < off.account.passes / 2


@pytest.mark.parametrize("drafters", [("schema_rule", "vtg_lookup"), ("vtg_lookup",)])
async def test_a_draft_chains_guesses_through_forced_tokens(model, drafters):
    request = request_for(model, "Ada is 36 and likes blue. As JSON:", schema=PERSON, max_tokens=80)
    off = await plain(model, request)
    async with running_engine(model, [oracle(ids(off))]) as engine:
        on = await complete(engine, request, drafters=drafters)
    assert ids(on) == ids(off)
    assert on.account.passes <= 3
    assert set(on.account.by_drafter) == set(drafters)


async def test_the_score_is_the_sum_of_the_logprobs_whatever_the_drafts(model):
    request = request_for(model, "Ada as JSON:", schema=PERSON, max_tokens=80, score=True)
    off = await plain(model, replace(request, top_logprobs=0))
    flawed = [token + (i % 7 == 6) for i, token in enumerate(ids(off))]
    async with running_engine(model, [oracle(flawed)]) as engine:
        on = await complete(engine, request)
        cold = await complete(engine, request, sampling=SamplingParams(temperature=1e-4))
        unasked = await complete(engine, request, score=False, max_tokens=1)
    assert on.logprob == off.logprob == cold.logprob < -0.1
    assert on.logprob == pytest.approx(sum(token.logprob for token in off.tokens), abs=1e-3)
    assert unasked.logprob is None


@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_logits_that_a_grammar_forbids_are_skipped_and_nothing_changes(
    model, monkeypatch, temperature
):
    sampling = SamplingParams(temperature=temperature, seed=3, presence_penalty=0.5)
    fields = {"sampling": sampling, "score": True, "top_logprobs": 4, "max_tokens": 40}
    request, run, skipped = (
        request_for(model, "Ada as JSON:", schema=PERSON, **fields),
        model.runtime.run,
        [],
    )

    def watched(rows, hidden):
        scores = run(rows, hidden)
        skipped.extend(np.isneginf(scores.logits).mean(axis=1))
        return scores

    monkeypatch.setattr(
        model.runtime,
        "run",
        lambda rows, hidden: run([row._replace(allowed=None) for row in rows], hidden),
    )
    whole = await plain(model, request)
    monkeypatch.setattr(model.runtime, "run", watched)
    flawed = [token + (i % 7 == 6) for i, token in enumerate(ids(whole))]
    async with running_engine(model, [oracle(flawed)]) as engine:
        spared = await complete(engine, request)
    assert [replace(token, drafter=None) for token in spared.tokens] == list(whole.tokens)
    assert spared.logprob == whole.logprob
    assert max(skipped) > 0.99 and spared.account.by_drafter["vtg_lookup"].accepted


@pytest.mark.parametrize("schema", [None, PERSON], ids=["text", "JSON"])
@pytest.mark.parametrize("temperature", [0, 1.5])
async def test_usual_requests_search_the_output_layer_and_nothing_changes(
    model, monkeypatch, schema, temperature
):
    sampling = SamplingParams(temperature, 0.95, 40, 0.05, seed=3, repeat_penalty=1.1)
    request = request_for(model, "Ada as JSON:", schema=schema, sampling=sampling)
    run, searched = model.runtime.run, []

    def watched(rows, hidden):
        scores = run(rows, hidden)
        searched.extend(line in scores.searches for line in range(len(scores.logits)))
        return scores

    monkeypatch.setattr(model.runtime, "run", watched)
    whole = ids(await plain(model, replace(request, top_logprobs=0)))
    assert not any(searched)
    searched.clear()
    flawed = [token + (i % 7 == 6) for i, token in enumerate(whole)]
    async with running_engine(model, [oracle(flawed)]) as engine:
        assert ids(await complete(engine, request)) == whole
    assert set(searched) == {True}


async def test_the_node_stops_drafting_with_a_drafter_that_is_always_wrong(model):
    request = request_for(model, COUNT, max_tokens=40)
    async with running_engine(model, [Scripted(lambda answer: [31337], chance=0.9)]) as engine:
        first = await complete(engine, request)
        second = await complete(engine, request)
    assert first.account.by_drafter["vtg_lookup"].scheduled > 0
    assert second.account.priced_ms == pytest.approx(second.account.plain_ms, rel=0.01)


async def test_nothing_follows_the_end_of_text_at_any_position_of_a_draft(model):
    request = request_for(model, "Describe the sea.", max_tokens=7)
    tokens = ids(await plain(model, request))
    for token in tokens[:6]:
        ending = replace(model, stop_tokens=model.stop_tokens | {token})
        async with running_engine(ending, [oracle(tokens)]) as engine:
            on = await complete(engine, request)
        assert ids(on) == tokens[: tokens.index(token) + 1]
        assert (on.reason, on.account.passes) == ("stop", 1)


async def test_a_stop_string_or_max_tokens_can_fall_inside_an_accepted_draft(model):
    request = request_for(model, "Describe the sea.", max_tokens=7, stream=True)
    off = await plain(model, request)
    third = off.tokens[2].piece.decode()
    async with running_engine(model, [oracle(ids(off))]) as engine:
        stopped = await complete(engine, request, stop=(third,), max_tokens=5)
        short = await complete(engine, request, stop=(third,), max_tokens=2)
    assert (stopped.reason, stopped.text) == ("stop", off.text.partition(third)[0])
    assert (short.reason, ids(short)) == ("length", ids(off)[:2])


async def test_a_draft_is_clipped_at_the_end_of_the_context(cramped):
    request = request_for(cramped, "sea " * 300)
    request = replace(request, prompt=request.prompt[: cramped.runtime.context - 2])
    off = await plain(cramped, request)
    async with running_engine(cramped, [oracle(ids(off) * 4)]) as engine:
        on = await complete(engine, request)
    assert (on.reason, len(on.tokens), ids(on)) == ("length", 2, ids(off))


async def test_either_branch_of_a_tree_can_win_and_stay_in_the_cache(model):
    request = request_for(model, "Describe the sea.", max_tokens=30)
    off = await plain(model, request)
    tokens = [*ids(off), *[0] * 8]

    def both(answer):
        right = tokens[len(answer)]
        return [right, right + 1] if len(answer) % 2 else [right + 1, right]

    passes = {}
    for branches in (1, 2):
        tree = Scripted(both, "tiny_causal_tree", chance=0.5)
        policy_service = FixedGovernor(branches=branches, rollback_weight=0.2)
        async with running_engine(model, [tree], policy_service) as engine:
            on = await complete(engine, request, learn=False)
        assert ids(on) == ids(off)
        passes[branches] = on.account.passes
    assert passes[2] < passes[1]


async def test_an_answer_resumes_from_its_tokens_so_far(model):
    sampling = SamplingParams(temperature=1, seed=3)
    request = request_for(model, "Ada as JSON:", schema=PERSON, sampling=sampling, max_tokens=80)
    async with running_engine(model) as engine:
        whole = await complete(engine, request)
        for cut in (1, 9, len(whole.tokens)):
            resumed = await complete(engine, request, resume=tuple(ids(whole)[:cut]))
            assert (ids(resumed), resumed.text) == (ids(whole), whole.text)
        with pytest.raises(BadRequest, match="resume"):
            await complete(engine, request, resume=(500,))


async def test_shadow_mode_decodes_plainly_and_predicts_the_passes_of_speculation(model):
    text = "Repeat exactly: the quick brown fox jumps over the lazy dog near the river bank."
    request = request_for(model, text, learn=False)
    async with running_engine(model) as engine:
        shadow = await complete(engine, request, speculation="shadow")
        on = await complete(engine, request)
    assert shadow.account.passes == len(shadow.tokens)
    assert on.account.passes < len(on.tokens)
    assert shadow.shadow.passes == pytest.approx(on.account.passes, abs=1)


async def test_a_request_that_may_not_learn_leaves_no_lesson_and_no_trace(model):
    policy_service, lessons = FixedGovernor(), []
    request = request_for(model, COUNT, max_tokens=8)
    async with running_engine(model, None, policy_service, lessons.append) as engine:
        await complete(engine, request, learn=False)
        await engine.forget("nobody")
        assert (lessons, policy_service.traces) == ([], [])
        assert engine.calibration.dump() == {"node": {}, "families": {}}
        answer = await complete(engine, request)
    assert [verified.tokens for verified in lessons] == [(*request.prompt, *ids(answer))]
    assert len(policy_service.traces[0].follows) == len(answer.tokens)


async def test_hidden_states_can_be_read_again_from_the_tokens_alone(model):
    request = request_for(model, COUNT, max_tokens=6, keep_hidden=True)
    async with running_engine(model) as engine:
        answer = await complete(engine, request)
        tokens = [*request.prompt, *ids(answer)]
        states = await engine.states(request.topic, tokens, len(request.prompt))
    assert states.tolist() == [answer.hidden[i].tolist() for i in range(6)]
