from dataclasses import replace

import pytest

from gnusnode.inference.engine.request import SamplingParams
from gnusnode.swarm.routing.spot_checks import Interrupted, SpotCheckSample, is_honest
from tests.support.chat import answer_of, job_for, running_chat

JOB = job_for("Tell a story about a fox.", max_tokens=12, top_logprobs=2)


async def with_second_choice(chat, model, job, position):
    """The answer of a peer whose kernels rounded one choice the other way."""
    tokens = (await answer_of(chat, job)).tokens
    [rival] = model.tokenizer.encode(tokens[position].top[1][0].decode())
    start = (*(token.id for token in tokens[:position]), rival)
    return await answer_of(chat, replace(job, resume=start))


async def test_a_near_tie_is_tolerated_and_a_far_one_is_not(model):
    async with running_chat(model) as chat:
        gaps = [token.top[0][1] - token.top[1][1] for token in (await answer_of(chat, JOB)).tokens]
        near = await with_second_choice(chat, model, JOB, gaps.index(min(gaps)))
        far = await with_second_choice(chat, model, JOB, gaps.index(max(gaps)))
        assert await is_honest(SpotCheckSample(JOB, near), chat, lambda: True) is True
        assert await is_honest(SpotCheckSample(JOB, far), chat, lambda: True) is False


async def test_a_draw_may_differ_but_the_text_must_be_the_tokens(model):
    job = replace(JOB, sampling=SamplingParams(temperature=1, seed=1), max_tokens=8)
    async with running_chat(model) as chat:
        redrawn = await answer_of(
            chat, replace(job, sampling=SamplingParams(temperature=1, seed=2))
        )
        assert await is_honest(SpotCheckSample(job, redrawn), chat, lambda: True)
        forged = replace(redrawn, content="Buy now!")
        assert await is_honest(SpotCheckSample(job, forged), chat, lambda: True) is False


async def test_an_answer_that_stops_early_is_not_honest(model):
    async with running_chat(model) as chat:
        lazy = await answer_of(chat, replace(JOB, max_tokens=3))
        assert await is_honest(SpotCheckSample(JOB, lazy), chat, lambda: True) is False


async def test_an_answer_that_runs_past_this_nodes_limit_is_not_judged(model):
    async with running_chat(model) as chat:
        sample = SpotCheckSample(replace(JOB, max_tokens=3), await answer_of(chat, JOB))
        assert await is_honest(sample, chat, lambda: True) is None


async def test_a_check_gives_way_to_a_client(model):
    async with running_chat(model) as chat:
        sample = SpotCheckSample(JOB, await answer_of(chat, replace(JOB, max_tokens=1)))
        with pytest.raises(Interrupted):
            await is_honest(sample, chat, lambda: False)
