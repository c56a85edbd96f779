"""Models that cannot take tokens back: tiny random hybrids, with the real model's tokenizer."""

from contextlib import closing
from dataclasses import replace

import pytest

from gnusnode.inference.engine.kv_cache import common_prefix
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.llama import context
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import tiny
from tests.support.engines import complete, ids, oracle, request_for, running_engine, together

SAMPLED = SamplingParams(temperature=1, seed=5)
RULES = "You answer questions about the shop's opening hours, and about nothing else at all. "


@pytest.fixture(scope="module", params=tiny.HYBRIDS, ids=str)
def hybrid(request, model, tmp_path_factory):
    shape = replace(request.param, vocab=model.runtime.vocab_size, width=64, heads=1, kv_heads=1)
    path = tiny.write_model(tmp_path_factory.mktemp("hybrid") / "model.gguf", shape)
    with closing(open_context(path, ModelSettings(threads=1))) as runtime:
        yield replace(model, runtime=runtime, path=path)


def asking(model, text, **fields):
    """Its score shows the least change in any token's logits."""
    return request_for(model, text, sampling=SAMPLED, score=True, **fields)


def same(first, second):
    return (ids(first), first.logprob) == (ids(second), second.logprob)


async def plainly(model, requests):
    async with running_engine(model, cached_prefixes=0) as engine:
        return [await complete(engine, request, speculation="off") for request in requests]


@pytest.mark.parametrize("wrong_every", [3, 11, 99])
async def test_drafts_save_passes_and_leave_the_answer_alone(hybrid, wrong_every):
    request = asking(hybrid, "Hello", max_tokens=40)
    [off] = await plainly(hybrid, [request])
    flawed = [token + (i % wrong_every == 2) for i, token in enumerate(ids(off))]
    async with running_engine(hybrid, [oracle(flawed)]) as engine:
        on = await complete(engine, request, learn=False)
    tally = on.account.by_drafter["vtg_lookup"]
    assert same(on, off)
    assert 0 < tally.accepted < tally.scheduled
    assert on.account.passes < 0.75 * off.account.passes


async def test_forced_tokens_take_no_pass_of_their_own(hybrid):
    colour = {"enum": ["red", "blue"]}
    names = ["the_first_colour", "the_second_colour"]
    schema = {"properties": dict.fromkeys(names, colour), "required": names, "type": "object"}
    request = asking(hybrid, "Hello", schema=schema | {"additionalProperties": False})
    [off] = await plainly(hybrid, [request])
    async with running_engine(hybrid, []) as engine:
        on = await complete(engine, request)
    assert same(on, off)
    assert on.account.passes < off.account.passes / 2


async def test_a_conversation_goes_on_from_its_last_answer(hybrid):
    request = asking(hybrid, "Hello", max_tokens=5)
    async with running_engine(hybrid, []) as engine:
        first = await complete(engine, request)
        request = replace(request, prompt=(*request.prompt, *ids(first), 100, 200))
        second = await complete(engine, request)
    assert second.cached_tokens == len(request.prompt) - 3
    assert same(second, *await plainly(hybrid, [request]))


async def test_prompts_with_one_start_reuse_it_from_the_third_on(hybrid):
    questions = ["Monday?", "And Friday?", "Is Sunday any good?", "When?", "Now?"]
    requests = [
        asking(hybrid, RULES + text, max_tokens=3, tenant=tenant)
        for text in questions
        for tenant in ("one", "two")
    ]
    async with running_engine(hybrid, cached_prefixes=4) as engine:
        answers = [await complete(engine, request) for request in requests]
    shared = common_prefix(list(requests[0].prompt), list(requests[2].prompt))
    assert [answer.cached_tokens for answer in answers] == [0] * 4 + [shared] * 6
    assert all(map(same, answers, await plainly(hybrid, requests)))


async def test_requests_that_outgrow_the_cache_and_the_states_get_their_own_answers(
    hybrid, tmp_path, monkeypatch
):
    monkeypatch.setattr(hybrid.runtime, "_most_sequences", 7)
    adapter = hybrid.runtime.load_adapter(tiny.write_adapter(tmp_path / "a.gguf", hybrid.path))
    requests = [
        asking(hybrid, RULES + "ha " * i, max_tokens=70, adapter=adapter if i == 2 else None)
        for i in range(6)
    ]
    alone = await plainly(hybrid, requests)
    flawed = [token + (i % 7 == 6) for i, token in enumerate(ids(alone[0]))]
    async with running_engine(hybrid, [oracle(flawed)]) as engine:
        shared = await together(engine, requests)
    assert all(same(shared[i], alone[i]) for i in range(6))
    assert any(answer.account.shared for answer in shared.values())


async def test_the_states_are_as_many_as_the_settings_need_within_a_budget(hybrid, monkeypatch):
    async with running_engine(hybrid, slots=2, cached_prefixes=1):
        assert hybrid.runtime.sequences == 5
    monkeypatch.setattr(context, "MAX_STATES_MB", 0)
    with closing(open_context(hybrid.path, ModelSettings(threads=1))) as runtime:
        async with running_engine(replace(hybrid, runtime=runtime)) as engine:
            answers = await together(engine, [asking(hybrid, "Hello", max_tokens=4)] * 3)
        assert runtime.sequences == 2
    assert [answer.account.shared for answer in answers.values()] == [0] * 3
