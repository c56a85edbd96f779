"""Several requests at once: shared passes, the queue and the prompt cache."""

from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import trio

from gnusnode.base.errors import BadRequest, Busy, Unavailable
from gnusnode.inference.engine.request import SamplingParams
from tests.support.engines import (
    Scripted,
    complete,
    endless,
    ids,
    request_for,
    running_engine,
    together,
)

QUESTIONS = ["Describe the sea.", "Count to 50.", "Write a poem.", "Explain how rain forms."]


async def test_requests_share_passes_and_get_the_answers_they_would_get_alone(model, monkeypatch):
    requests = [endless(model, text) for text in QUESTIONS]
    async with running_engine(model) as engine:
        alone = [await complete(engine, request) for request in requests]
    run, passes = model.runtime.run, []
    monkeypatch.setattr(model.runtime, "run", lambda *given: passes.append(1) or run(*given))
    async with running_engine(model) as engine:
        shared = await together(engine, requests)
    assert [ids(shared[index]) for index in range(4)] == [ids(answer) for answer in alone]
    assert len(passes) < sum(answer.account.passes for answer in alone) / 2


async def test_answers_that_outgrow_the_cache_together_take_turns_and_do_not_change(cramped):
    requests = [endless(cramped, text, max_tokens=90) for text in QUESTIONS[:3]]
    assert sum(request.max_tokens for request in requests) > cramped.runtime.context
    async with running_engine(cramped) as engine:
        shared = await together(engine, requests)
        last = list(shared)[-1]
        assert ids(shared[last]) == ids(await complete(engine, requests[last]))


async def test_equal_answers_that_outgrow_the_cache_together_do_not_jam_it(cramped, monkeypatch):
    """Their tokens are the same, but each wrote its own cells."""
    run, passes = cramped.runtime.run, []

    def counted(*given):
        passes.append(1)
        assert len(passes) < 400, "the same pass is tried for ever"
        return run(*given)

    monkeypatch.setattr(cramped.runtime, "run", counted)
    request = endless(cramped, QUESTIONS[0], max_tokens=50, speculation="off")
    async with running_engine(cramped) as engine:
        answers = await together(engine, [request] * 5)
    assert len({tuple(ids(answer)) for answer in answers.values()}) == 1


async def test_a_long_prompt_does_not_stall_a_running_answer(model):
    async with running_engine(model) as engine:
        running = endless(model, QUESTIONS[0], max_tokens=6, stream=True, speculation="off")
        async with engine.generate(running) as first:
            await anext(first)
            async with engine.generate(request_for(model, "sea " * 1500, max_tokens=1)):
                assert len([piece async for piece in first]) == 5
                assert engine.running == 1


async def test_a_short_prompt_does_not_wait_for_the_end_of_a_long_one(model):
    long = request_for(model, "sea " * 1900, max_tokens=1)
    async with running_engine(model) as engine, engine.generate(long):
        await complete(engine, request_for(model, "Hi", max_tokens=1))
        assert engine.running == 1


async def test_alternating_system_prompts_all_stay_cached(model):
    starts = [f"{name} " * 30 for name in ("red", "green", "blue", "grey")]
    async with running_engine(model, cached_prefixes=5) as engine:
        for start in starts:
            await complete(engine, request_for(model, start + "Hello", max_tokens=1))
        for number, start in enumerate([starts[0]] * 8 + starts):
            request = request_for(model, f"{start}{'abcdefghijkl'[number]}?", max_tokens=1)
            assert len(request.prompt) - (await complete(engine, request)).cached_tokens < 10


async def test_a_cached_prompt_serves_its_own_tenant_only_until_it_is_forgotten(model):
    ours = request_for(model, QUESTIONS[0], max_tokens=4)
    async with running_engine(model) as engine:
        cold, warm = await complete(engine, ours), await complete(engine, ours)
        theirs = await complete(
            engine, request_for(model, QUESTIONS[0], tenant="acme", max_tokens=4)
        )
        await engine.forget("default")
        forgotten = await complete(engine, ours)
    assert warm.cached_tokens == len(ours.prompt) - 1
    assert cold.cached_tokens == theirs.cached_tokens == forgotten.cached_tokens == 0
    assert ids(cold) == ids(warm)


async def test_a_full_queue_refuses_its_own_tenant_and_no_other(model):
    long = endless(model, QUESTIONS[0], max_tokens=1000, stream=True)
    async with running_engine(model, slots=1, queue=1) as engine, AsyncExitStack() as stack:
        await anext(await stack.enter_async_context(engine.generate(long)))
        await stack.enter_async_context(engine.generate(long))
        with pytest.raises(Busy):
            await stack.enter_async_context(engine.generate(long))
        await stack.enter_async_context(engine.generate(request_for(model, "Hi", tenant="acme")))
        assert (engine.running, engine.queued) == (1, 2)


async def test_a_free_slot_goes_to_the_tenant_that_has_fewest(model):
    def job(tenant, tokens):
        return endless(model, QUESTIONS[0], tenant=tenant, max_tokens=tokens, speculation="off")

    async with running_engine(model, slots=2) as engine, AsyncExitStack() as stack:
        for request in job("a", 900), job("a", 12), job("a", 900), job("a", 900):
            await stack.enter_async_context(engine.generate(request))
        await complete(engine, job("b", 1))
        assert engine.queued >= 1


async def test_leaving_drops_the_work_whether_queued_or_running(model):
    long = endless(model, QUESTIONS[0], max_tokens=1900, stream=True)
    async with running_engine(model, slots=1) as engine:
        async with engine.generate(long) as running, engine.generate(long):
            await anext(running)
        await complete(engine, request_for(model, "Hi", max_tokens=1))
        assert (engine.running, engine.queued, engine.idle) == (0, 0, True)


async def test_a_bug_in_a_step_fails_its_request_and_the_engine_goes_on(model, monkeypatch, failed):
    request = request_for(model, "Hi", max_tokens=3)
    async with running_engine(model) as engine:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(model.runtime, "run", lambda rows, hidden: 1 // 0)
            await complete(engine, request)
        assert (await complete(engine, request)).tokens
    assert failed() == {"the engine": 1}


async def test_a_bug_that_one_request_meets_spares_those_that_share_its_pass(model):
    bystander = endless(model, QUESTIONS[0], max_tokens=12, stream=True, speculation="off")
    buggy = request_for(model, "Hi", stop_check=lambda: lambda token: 1 // 0)
    async with running_engine(model) as engine, engine.generate(bystander) as generation:
        with pytest.raises(ZeroDivisionError):
            await complete(engine, buggy)
        assert len([piece async for piece in generation]) == 12


async def test_drafters_see_no_more_of_a_prediction_than_the_context_holds(model):
    drafter, seen = Scripted(None), []
    drafter.open = lambda draft_request: seen.append(len(draft_request.prediction))
    async with running_engine(model, [drafter]) as engine:
        await complete(engine, request_for(model, "Hi", max_tokens=1), prediction=(5,) * 500_000)
    assert set(seen) == {model.runtime.context}


async def test_a_stopped_engine_refuses_chores_that_it_would_never_do(model):
    async with running_engine(model) as engine:
        pass
    with trio.fail_after(10), pytest.raises(Unavailable):
        await engine.forget("default")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": (5,) * 2049}, "2049 tokens.*2048"),
        ({"prompt": ()}, "empty"),
        ({"prompt": (1 << 20,)}, "prompt has a token outside"),
        ({"sampling": SamplingParams(logit_bias=((-1, 1.0),))}, "logit_bias has a token outside"),
        ({"grammar": "start: /(a/"}, "grammar"),
    ],
)
async def test_an_impossible_request_is_refused_by_cause(model, change, cause):
    async with running_engine(model) as engine:
        with pytest.raises(BadRequest, match=cause):
            await complete(engine, replace(request_for(model, "Hi"), **change))
