import itertools
import json
import math
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
import trio

from gnusnode.chat.roles import role_of
from gnusnode.config import Config
from gnusnode.drafters.heads import file_format
from gnusnode.drafters.heads.architecture import CUE, HOLES
from gnusnode.drafters.heads.embeddings import Embeddings
from gnusnode.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.drafters.heads.scoring import GuessResult, attempts, score_of
from gnusnode.errors import GnusError
from gnusnode.model.progress import unreported
from gnusnode.train.batches import batches
from gnusnode.train.builtin_requests import starter_requests
from gnusnode.train.calibrate import calibrate
from gnusnode.train.checkpoints import Checkpoints
from gnusnode.train.collect import answer_all
from gnusnode.train.corpus import lay_out
from gnusnode.train.distil import CHECKPOINT_S, Distiller, _checkpoint, _structured, split
from gnusnode.train.hyperparameters import RANK, RECIPES, SHORTLIST
from gnusnode.train.loss import first_weights
from gnusnode.train.requests import jobs_of, read_requests
from tests.support.engines import running_engine
from tests.support.trained_heads import CURRICULUM, body, heads_in, jobs, schooling


@pytest.fixture
def school(model):
    return schooling(model)


def test_every_network_learns_to_guess_answers_that_were_held_back(school):
    assert school.results.keys() == set(file_format.KINDS)
    assert all(each.installed and each.score.first > 0.3 for each in school.results.values())


def test_the_rows_read_from_the_file_are_the_models_output_layer(model, school):
    sample = school.samples[0]
    chosen = sample.transcript.tokens[sample.transcript.free]
    logits = sample.hidden.astype(np.float32) @ Embeddings(model.path)(chosen).T
    assert (chosen[logits.argmax(axis=1)] == chosen).mean() > 0.9


def test_a_prompt_is_wholly_held_back_or_not_whatever_the_order(school):
    def prompts(samples):
        return {each.transcript.tokens[: each.transcript.start].tobytes() for each in samples}

    training, held_out = split(school.samples * 2)
    assert held_out
    assert not prompts(training) & prompts(held_out)
    assert prompts(split(school.samples[::-1])[1]) == prompts(held_out)


@pytest.mark.parametrize("drafter", ["frozen_micro_mtp", "micro_diffusion"])
def test_an_exercise_never_shows_its_own_answer(model, school, drafter):
    corpus = lay_out(school.samples, Embeddings(model.path), 64, 100)
    denoiser = drafter == "micro_diffusion"
    batch = next(batches(corpus, RECIPES[drafter], denoiser, np.random.default_rng(0)))
    first = slice(None, None, HOLES if denoiser else 1)
    last_seen = np.take_along_axis(batch.text, batch.seen + CUE - 1, axis=1)
    assert (last_seen == batch.cues[..., 0])[:, first].all()
    assert not batch.weights[batch.fills != corpus.blank].any()
    assert batch.age.min() == 0


def test_an_interrupted_run_goes_on_and_a_worse_head_is_dropped(model, school, tmp_path):
    heads = heads_in(tmp_path, model, school.files["frozen_micro_mtp"])
    kept, ticks, shown = Checkpoints(tmp_path / "training", "run"), itertools.count(), []

    def run(progress):
        """Each step takes about a tenth of the budget, and long enough to be saved."""
        tick = CHECKPOINT_S + 1
        still = Distiller(heads, "default", None, kept, progress, lambda: tick * next(ticks))
        return list(still.run(school.samples, ["frozen_micro_mtp"], 14 * tick))

    def interrupt(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(interrupt)
    (result,) = run(lambda stage, done, total: shown.append(done / total))
    assert shown[1] > 0.5  # the first is that of getting ready
    assert result.steps > len(shown)
    assert not result.installed
    assert heads.path(result.post).read_bytes() == school.files["frozen_micro_mtp"]


async def test_answers_are_kept_for_the_same_run_and_one_too_long_is_left_out(model, tmp_path):
    wanted = jobs([CURRICULUM[-1], body("word " * 3000)])
    async with running_engine(model, finished=(answered := [])) as engine:
        for _ in range(2):
            kept = Checkpoints(tmp_path, "run")
            answered.clear()
            (sample,) = await answer_all(engine, wanted, 3600, kept, unreported)
    assert not answered
    assert len(sample.hidden) == len(sample.transcript.free) > 0
    assert not Checkpoints(tmp_path, "another run").load("answer-0")
    assert not list(tmp_path.iterdir())


async def test_answering_stops_on_time_and_a_longer_run_adds_to_its_answers(model, tmp_path):
    wanted = jobs([body("Count to 1000.", max_tokens=n, logit_bias={"2": -100}) for n in (2, 16)])
    async with running_engine(model) as engine:
        generate, kept = engine.generate, Checkpoints(tmp_path, "run")

        @asynccontextmanager
        async def slowly(request):
            await trio.sleep(3600 * (request.max_tokens > 2))
            async with generate(request) as generation:
                yield generation

        engine.generate = slowly
        assert len(await answer_all(engine, wanted, 0.2, kept, unreported)) < 2
        engine.generate = generate
        assert len(await answer_all(engine, wanted, 3600, kept, unreported)) == 2


def test_a_short_budget_goes_to_the_first_network_and_is_kept(model, school, tmp_path):
    ticks, kept = itertools.count(), Checkpoints(tmp_path / "training", "run")
    still = Distiller(heads_in(tmp_path, model), "default", None, kept, unreported, ticks.__next__)
    (result,) = still.run(school.samples, file_format.KINDS, 12)
    assert next(ticks) <= 14
    assert result.post.drafter == "frozen_micro_mtp"
    assert result.steps > 0.6 * 12
    assert result.hurried


def test_a_run_that_is_resumed_knows_the_head_that_it_installed(model, school, tmp_path):
    heads, kept = heads_in(tmp_path, model), Checkpoints(tmp_path / "training", "run")
    corpus = lay_out(split(school.samples)[0], heads.embeddings, RANK, SHORTLIST)
    label, tensors = file_format.decode(school.files["frozen_micro_mtp"])
    weights = first_weights(label, corpus, np.random.default_rng(0))
    weights |= {name: tensors[name].astype(np.float32) for name in weights.keys() & tensors}
    kept.save(_checkpoint(label, corpus), weights | {"steps": 80, "done": 1.0})
    still = Distiller(heads, "default", None, kept, unreported)
    first, again = (next(still.run(school.samples, [label.drafter], 1e6)) for _ in range(2))
    assert first.installed
    assert again == first


def test_a_head_earns_nothing_for_what_a_lookup_would_guess(model, school, tmp_path):
    head = heads_in(tmp_path, model).parse(school.files["frozen_micro_mtp"])
    sample = school.samples[0]
    once = sample.transcript
    size = len(once.tokens)
    twice = RecordedAnswer(once.topic, np.tile(once.tokens, 2), once.start + size, once.free + size)
    fresh, repeated = (
        score_of(head, list(attempts(head, TrainingSample(each, sample.hidden))))
        for each in (once, twice)
    )
    assert repeated.first > 0.5
    assert fresh.beats(None)
    assert not repeated.beats(None)


def test_the_denoiser_learns_from_structured_answers_only(school):
    sample = school.samples[0]
    topic = replace(sample.transcript.topic, role="primary_draft")
    prose = TrainingSample(replace(sample.transcript, topic=topic), sample.hidden)
    assert _structured([prose, *school.samples]) == school.samples


def test_a_damaged_checkpoint_is_ignored_and_a_full_disk_stops_nothing(tmp_path):
    kept = Checkpoints(tmp_path, "run")
    kept.save("answer-0", {"tokens": np.arange(9)})
    assert kept.load("answer-0")
    (path,) = tmp_path.glob("*/answer-0")
    for damaged in path.read_bytes()[:-1] + b"\x01", b"", bytes(4):
        path.write_bytes(damaged)
        assert not kept.load("answer-0")
    path.with_name("answer-1.new").symlink_to("/dev/full")
    kept.save("answer-1", {"tokens": np.arange(9)})
    assert not list(tmp_path.iterdir())


def test_too_little_data_is_named(school):
    with pytest.raises(GnusError, match="Too little to train on"):
        split(school.samples[:2])


def test_a_bad_request_is_named_by_its_line(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(f'{json.dumps({"request": CURRICULUM[0]})}\n\n{{"prompt": "a"}}\n{{"n": 1}}\n')
    with pytest.raises(GnusError, match=r"requests\.jsonl, line 4: .*messages"):
        jobs_of(read_requests(path), Config(), "default")


def test_the_starter_requests_are_valid_varied_and_the_same_each_time():
    lines = list(itertools.islice(starter_requests(), 300))
    assert lines == list(itertools.islice(starter_requests(), 300))
    made = jobs_of(lines, Config(), "default")
    assert {"code", "formatter", "tool_support", "primary_draft"} <= set(map(role_of, made))
    assert len({job.messages[-1].content for job in made}) > 250
    assert not any("{" in job.messages[-1].content for job in made)


def test_calibration_recovers_how_overconfident_a_network_is():
    draw = np.random.default_rng(0)
    odds = draw.normal(0, 3, 4000)
    right = draw.random(4000) < 1 / (1 + np.exp(1 - odds / 2))
    attempts = [
        GuessResult(1 / (1 + math.exp(-x)), hit, hit, True)
        for x, hit in zip(odds, right, strict=True)
    ]
    assert calibrate(attempts) == pytest.approx([0.5, -1], abs=0.1)
