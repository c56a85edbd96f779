from dataclasses import replace

import pytest

from gnusnode.engine.request import SamplingParams
from gnusnode.swarm.routing.spot_checks import Interrupted, SpotCheckSample, is_honest
from tests.support.chat import answer_of, job_for, running_desk

JOB = job_for("Tell a story about a fox.", max_tokens=12, top_logprobs=2)


async def with_second_choice(desk, model, job, position):
    """The answer of a peer whose kernels rounded one choice the other way."""
    tokens = (await answer_of(desk, job)).tokens
    [rival] = model.tokenizer.encode(tokens[position].top[1][0].decode())
    start = (*(token.id for token in tokens[:position]), rival)
    return await answer_of(desk, replace(job, resume=start))


async def test_a_near_tie_is_tolerated_and_a_far_one_is_not(model):
    async with running_desk(model) as desk:
        gaps = [token.top[0][1] - token.top[1][1] for token in (await answer_of(desk, JOB)).tokens]
        near = await with_second_choice(desk, model, JOB, gaps.index(min(gaps)))
        far = await with_second_choice(desk, model, JOB, gaps.index(max(gaps)))
        assert await is_honest(SpotCheckSample(JOB, near), desk, lambda: True) is True
        assert await is_honest(SpotCheckSample(JOB, far), desk, lambda: True) is False


async def test_a_draw_may_differ_but_the_text_must_be_the_tokens(model):
    job = replace(JOB, sampling=SamplingParams(temperature=1, seed=1), max_tokens=8)
    async with running_desk(model) as desk:
        redrawn = await answer_of(
            desk, replace(job, sampling=SamplingParams(temperature=1, seed=2))
        )
        assert await is_honest(SpotCheckSample(job, redrawn), desk, lambda: True)
        forged = replace(redrawn, content="Buy now!")
        assert await is_honest(SpotCheckSample(job, forged), desk, lambda: True) is False


async def test_an_answer_that_stops_early_is_not_honest(model):
    async with running_desk(model) as desk:
        lazy = await answer_of(desk, replace(JOB, max_tokens=3))
        assert await is_honest(SpotCheckSample(JOB, lazy), desk, lambda: True) is False


async def test_an_answer_that_runs_past_this_nodes_limit_is_not_judged(model):
    async with running_desk(model) as desk:
        sample = SpotCheckSample(replace(JOB, max_tokens=3), await answer_of(desk, JOB))
        assert await is_honest(sample, desk, lambda: True) is None


async def test_a_check_gives_way_to_a_client(model):
    async with running_desk(model) as desk:
        sample = SpotCheckSample(JOB, await answer_of(desk, replace(JOB, max_tokens=1)))
        with pytest.raises(Interrupted):
            await is_honest(sample, desk, lambda: False)
