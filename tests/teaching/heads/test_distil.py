import itertools
import json
import math
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest
import trio

from gnusnode.base.errors import GnusError
from gnusnode.inference.chat.roles import role_of
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import CUE, HOLES
from gnusnode.inference.drafters.heads.recent_answers import RecordedAnswer, TrainingSample
from gnusnode.inference.drafters.heads.scoring import GuessResult, first_guesses, score_of
from gnusnode.inference.model.llama.gguf_reader import OutputLayer
from gnusnode.inference.model.progress import unreported
from gnusnode.node.config import Config
from gnusnode.teaching.heads.collect import answer_all
from gnusnode.teaching.heads.corpus import batches, lay_out
from gnusnode.teaching.heads.distil import Distiller, _checkpoint, _structured, calibrate, split
from gnusnode.teaching.heads.fit import HYPERPARAMETERS, RANK, SHORTLIST, first_weights
from gnusnode.teaching.heads.requests import builtin_requests, jobs_of, read_requests
from gnusnode.teaching.workspace import CHECKPOINT_S, Checkpoints, greedy_defaults
from tests.support.engines import running_engine
from tests.support.trained_heads import TRAINING_REQUESTS, body, heads_in, jobs, trained_heads


@pytest.fixture
def trained(model):
    return trained_heads(model)


def test_every_head_learns_to_guess_answers_that_were_held_back(trained):
    assert trained.results.keys() == set(file_format.KINDS)
    assert all(each.installed and each.score.first > 0.3 for each in trained.results.values())


def test_the_rows_read_from_the_file_are_the_models_output_layer(model, trained):
    sample = trained.samples[0]
    chosen = sample.recorded.tokens[sample.recorded.free]
    logits = sample.hidden.astype(np.float32) @ OutputLayer(model.path)(chosen).T
    assert (chosen[logits.argmax(axis=1)] == chosen).mean() > 0.9


def test_a_prompt_is_wholly_held_back_or_not_whatever_the_order(trained):
    def prompts(samples):
        return {each.recorded.tokens[: each.recorded.start].tobytes() for each in samples}

    training, held_out = split(trained.samples * 2)
    assert held_out
    assert not prompts(training) & prompts(held_out)
    assert prompts(split(trained.samples[::-1])[1]) == prompts(held_out)


@pytest.mark.parametrize("drafter", ["frozen_micro_mtp", "micro_diffusion"])
def test_a_training_example_never_shows_its_own_answer(model, trained, drafter):
    corpus = lay_out(trained.samples, OutputLayer(model.path), 64, 100)
    denoiser = drafter == "micro_diffusion"
    batch = next(
        batches(corpus, HYPERPARAMETERS[drafter].depths, denoiser, np.random.default_rng(0))
    )
    first = slice(None, None, HOLES if denoiser else 1)
    last_seen = np.take_along_axis(batch.text, batch.seen + CUE - 1, axis=1)
    assert (last_seen == batch.cues[..., 0])[:, first].all()
    assert not batch.weights[batch.fills != corpus.blank].any()
    assert batch.age.min() == 0


def test_an_interrupted_run_goes_on_and_a_worse_head_is_dropped(model, trained, tmp_path):
    heads = heads_in(tmp_path, model, trained.files["frozen_micro_mtp"])
    checkpoints, ticks, shown = Checkpoints(tmp_path / "training", "run"), itertools.count(), []

    def run(progress):
        """Each step takes about a tenth of the budget, and long enough to be saved."""
        tick = CHECKPOINT_S + 1
        distiller = Distiller(
            heads, "default", None, checkpoints, progress, lambda: tick * next(ticks)
        )
        return list(distiller.run(trained.samples, ["frozen_micro_mtp"], 14 * tick))

    def interrupt(stage, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(interrupt)
    (result,) = run(lambda stage, done, total: shown.append(done / total))
    assert shown[1] > 0.5  # the first is that of getting ready
    assert result.steps > len(shown)
    assert not result.installed
    assert heads.path(result.head_key).read_bytes() == trained.files["frozen_micro_mtp"]


async def test_answers_are_kept_for_the_same_run_and_one_too_long_is_left_out(model, tmp_path):
    wanted = jobs([TRAINING_REQUESTS[-1], body("word " * 3000)])
    async with running_engine(model, finished=(answered := [])) as engine:
        for _ in range(2):
            checkpoints = Checkpoints(tmp_path, "run")
            answered.clear()
            (sample,) = await answer_all(engine, wanted, 3600, checkpoints, unreported)
    assert not answered
    assert len(sample.hidden) == len(sample.recorded.free) > 0
    assert not Checkpoints(tmp_path, "another run").load("answer-0")
    assert not list(tmp_path.iterdir())


async def test_answering_stops_on_time_and_a_longer_run_adds_to_its_answers(model, tmp_path):
    wanted = jobs([body("Count to 1000.", max_tokens=n, logit_bias={"2": -100}) for n in (2, 16)])
    async with running_engine(model) as engine:
        generate, checkpoints = engine.generate, Checkpoints(tmp_path, "run")

        @asynccontextmanager
        async def slowly(request):
            await trio.sleep(3600 * (request.max_tokens > 2))
            async with generate(request) as generation:
                yield generation

        engine.generate = slowly
        assert len(await answer_all(engine, wanted, 0.2, checkpoints, unreported)) < 2
        engine.generate = generate
        assert len(await answer_all(engine, wanted, 3600, checkpoints, unreported)) == 2


def test_a_short_budget_goes_to_the_first_head_and_is_kept(model, trained, tmp_path):
    ticks, checkpoints = itertools.count(), Checkpoints(tmp_path / "training", "run")
    distiller = Distiller(
        heads_in(tmp_path, model), "default", None, checkpoints, unreported, ticks.__next__
    )
    (result,) = distiller.run(trained.samples, file_format.KINDS, 12)
    assert next(ticks) <= 14
    assert result.head_key.drafter == "frozen_micro_mtp"
    assert result.steps > 0.6 * 12
    assert result.cut_short


def test_a_run_that_is_resumed_knows_the_head_that_it_installed(model, trained, tmp_path):
    heads, checkpoints = heads_in(tmp_path, model), Checkpoints(tmp_path / "training", "run")
    corpus = lay_out(split(trained.samples)[0], heads.embeddings, RANK, SHORTLIST)
    label, tensors = file_format.decode(trained.files["frozen_micro_mtp"])
    weights = first_weights(label, corpus, np.random.default_rng(0))
    weights |= {name: tensors[name].astype(np.float32) for name in weights.keys() & tensors}
    checkpoints.save(_checkpoint(label, corpus), weights | {"steps": 80, "done": 1.0})
    distiller = Distiller(heads, "default", None, checkpoints, unreported)
    first, again = (next(distiller.run(trained.samples, [label.drafter], 1e6)) for _ in range(2))
    assert first.installed
    assert again == first


def test_a_head_earns_nothing_for_what_a_lookup_would_guess(model, trained, tmp_path):
    head = heads_in(tmp_path, model).parse(trained.files["frozen_micro_mtp"])
    sample = trained.samples[0]
    once = sample.recorded
    size = len(once.tokens)
    twice = RecordedAnswer(once.topic, np.tile(once.tokens, 2), once.start + size, once.free + size)
    fresh, repeated = (
        score_of(head, list(first_guesses(head, TrainingSample(each, sample.hidden))))
        for each in (once, twice)
    )
    assert repeated.first > 0.5
    assert fresh.beats(None)
    assert not repeated.beats(None)


def test_the_denoiser_learns_from_structured_answers_only(trained):
    sample = trained.samples[0]
    topic = replace(sample.recorded.topic, role="primary_draft")
    prose = TrainingSample(replace(sample.recorded, topic=topic), sample.hidden)
    assert _structured([prose, *trained.samples]) == trained.samples


def test_a_damaged_checkpoint_is_ignored_and_a_full_disk_stops_nothing(tmp_path):
    checkpoints = Checkpoints(tmp_path, "run")
    checkpoints.save("answer-0", {"tokens": np.arange(9)})
    assert checkpoints.load("answer-0")
    (path,) = tmp_path.glob("*/answer-0")
    for damaged in path.read_bytes()[:-1] + b"\x01", b"", bytes(4):
        path.write_bytes(damaged)
        assert not checkpoints.load("answer-0")
    path.with_name("answer-1.new").symlink_to("/dev/full")
    checkpoints.save("answer-1", {"tokens": np.arange(9)})
    assert not list(tmp_path.iterdir())


def test_too_little_data_is_named(trained):
    with pytest.raises(GnusError, match="Too little to train on"):
        split(trained.samples[:2])


def test_a_bad_request_is_named_by_its_line(tmp_path):
    path = tmp_path / "requests.jsonl"
    path.write_text(
        f'{json.dumps({"request": TRAINING_REQUESTS[0]})}\n\n{{"prompt": "a"}}\n{{"n": 1}}\n'
    )
    with pytest.raises(GnusError, match=r"requests\.jsonl, line 4: .*messages"):
        jobs_of(read_requests(path), greedy_defaults(Config().model))


def test_the_builtin_requests_are_valid_varied_and_the_same_each_time():
    lines = list(itertools.islice(builtin_requests(), 300))
    assert lines == list(itertools.islice(builtin_requests(), 300))
    made = jobs_of(lines, greedy_defaults(Config().model))
    assert {"code", "formatter", "tool_support", "primary_draft"} <= set(map(role_of, made))
    assert len({job.messages[-1].content for job in made}) > 250
    assert not any("{" in job.messages[-1].content for job in made)


def test_calibration_recovers_how_overconfident_a_head_is():
    draw = np.random.default_rng(0)
    odds = draw.normal(0, 3, 4000)
    right = draw.random(4000) < 1 / (1 + np.exp(1 - odds / 2))
    results = [
        GuessResult(1 / (1 + math.exp(-x)), hit, hit, True)
        for x, hit in zip(odds, right, strict=True)
    ]
    assert calibrate(results) == pytest.approx([0.5, -1], abs=0.1)
