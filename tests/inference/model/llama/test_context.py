"""The real model: what a pass returns, and what its bytes may not depend on."""

import json
import mmap
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files.convert import convert
from gnusnode.inference.model.files.names import PRECISIONS
from gnusnode.inference.model.forward import CacheFull, Row
from gnusnode.inference.model.kernels import plan
from gnusnode.inference.model.kernels.library import NoKernels
from gnusnode.inference.model.llama import hidden_states, kernel_selection
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.checkpoints import write_checkpoint
from tests.inference.model.kernels import tiny
from tests.inference.model.kernels.tiny import backwards, empty, logits_of, rows_of, tokens

SETTINGS = ModelSettings(threads=1, context=256)
TEXT = [504, 3575, 282, 4649, 314, *tokens(67)]  # "The capital of France is"


def opened(path, record=None, **changes):
    return closing(open_context(path, replace(SETTINGS, **changes), sequences=8, record=record))


@pytest.fixture
def ours(model):
    if model.runtime.fallback and "CPU" in model.runtime.fallback:
        pytest.skip(model.runtime.fallback)
    yield model.runtime
    empty(model.runtime)


@pytest.fixture(scope="module")
def wanted(model):
    logits = logits_of(model.runtime, rows_of(TEXT))
    empty(model.runtime)
    return logits


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model.gguf", tiny.COVERED[0])


@pytest.fixture(params=["auto", "stock"])
def either(request, small):
    with opened(small, kernels=request.param) as runtime:
        yield runtime


def test_our_kernels_run_the_real_model_and_are_exact(ours, model, wanted):
    assert (ours.fallback, ours.exact, ours.can_rewind) == (None, True, True)
    assert (ours.vocab_size, ours.hidden_size) == (49152, 576)
    assert model.tokenizer.spelling(int(wanted[4].argmax())).endswith("Paris")


def test_the_weights_are_packed_once(ours, model):
    assert 0.95 < ours.plan.shared.packed / model.path.stat().st_size < 1


def test_logits_ignore_the_size_of_the_pass(ours, wanted):
    rows, first = rows_of(TEXT), 0
    for size in 1, 2, 3, 4, 5, 16, 33, 7, 1:
        logits = ours.run(rows[first : first + size]).logits
        assert logits.tobytes() == wanted[first : first + size].tobytes()
        first += size


def test_logits_ignore_the_number_of_threads(ours, model_file, wanted):
    with opened(model_file, threads=3) as other:
        assert logits_of(other, rows_of(TEXT), 13).tobytes() == wanted.tobytes()


def test_logits_ignore_where_the_cells_lie(ours, wanted):
    assert backwards(ours, TEXT, 24).tobytes() == wanted.tobytes()


def test_logits_ignore_a_rejected_draft_and_a_shared_prefix(ours, wanted):
    ours.run(rows_of(TEXT[:60] + tokens(9, seed=1), scored=False))
    ours.run(rows_of(tokens(5, seed=2), 1, scored=False))
    ours.share(0, 1, 50)
    ours.truncate(0, 60)
    assert ours.run(rows_of(TEXT, 0, 60)).logits.tobytes() == wanted[60:].tobytes()
    assert ours.run(rows_of(TEXT, 1, 50)).logits.tobytes() == wanted[50:].tobytes()


def test_each_branch_of_a_tree_scores_as_if_alone(ours, wanted):
    other = TEXT[:12] + tokens(3, seed=1)
    alone = logits_of(ours, rows_of(other, 2))
    ours.run(rows_of(TEXT[:10], scored=False))
    ours.share(0, 1, 10)
    trunk = [Row(TEXT[at], at, (0, 1), True) for at in (10, 11)]
    logits = ours.run(trunk + rows_of(other, 1, 12) + rows_of(TEXT[:16], 0, 12)).logits
    assert logits[:5].tobytes() == alone[10:].tobytes()
    assert logits[5:].tobytes() == wanted[12:16].tobytes()


def test_any_mix_of_scored_rows_gives_the_same_logits_and_hidden_states(small):
    text, random = tokens(250), np.random.default_rng(0)
    with opened(small) as runtime:
        parts = (runtime.run(rows_of(text[: at + 50], 0, at), True) for at in range(0, 250, 50))
        wanted = np.concatenate([np.hstack([part.logits, part.hidden]) for part in parts])
        for _ in range(60):  # on both sides of each limit of padding
            first = int(random.integers(1, 210))
            empty(runtime)
            for at in range(0, first, 128):
                runtime.run(rows_of(text[: min(first, at + 128)], 0, at, scored=False))
            scored = random.random(random.integers(1, 41)) < random.random()
            rows = [Row(text[at], at, (0,), bool(one)) for at, one in enumerate(scored, first)]
            got = runtime.run(rows, hidden=True)
            lines = first + np.flatnonzero(scored)
            assert np.hstack([got.logits, got.hidden]).tobytes() == wanted[lines].tobytes()


def test_stock_kernels_run_the_real_model_much_as_ours_do(model_file, wanted):
    with opened(model_file, kernels="stock") as stock:
        assert (stock.kernels, stock.fallback) == ("stock", "model.kernels is stock")
        logits = logits_of(stock, rows_of(TEXT[:8]))
        assert np.std(logits - wanted[:8]) < 0.1 * np.std(logits)
        empty(stock)
        same = logits_of(stock, rows_of(TEXT[:8]), 1).tobytes() == logits.tobytes()
        assert same or not stock.exact


def test_only_scored_rows_come_back(either):
    rows = rows_of(tokens(9))
    every = either.run(rows, hidden=True)
    logits, hidden = every.logits[[3, 7]], every.hidden[[3, 7]]
    empty(either)
    some = either.run([row._replace(scored=row.position in (3, 7)) for row in rows], hidden=True)
    assert np.allclose(some.logits, logits, atol=0.05)
    assert np.allclose(some.hidden, hidden, atol=0.05)
    assert either.run([Row(1, 9, (0,), True)]).hidden is None


@pytest.mark.parametrize("filtered", [True, False])
def test_hidden_states_on_stock_kernels_are_ours_and_change_no_logit(small, monkeypatch, filtered):
    if not filtered:
        monkeypatch.setattr(hidden_states, "states_filter", Mock(side_effect=NoKernels))
    # llama.cpp runs it in three parts, of which the second scores nothing.
    rows = [row._replace(scored=row.position in (3, 7, 110)) for row in rows_of(tokens(120))]
    with opened(small) as ours, opened(small, kernels="stock") as stock:
        logits = stock.run(rows).logits.copy()
        empty(stock)
        scores, wanted = stock.run(rows, hidden=True), ours.run(rows, hidden=True).hidden
        assert scores.logits.tobytes() == logits.tobytes()
        assert np.std(scores.hidden - wanted) < 0.1 * np.std(wanted)


def test_a_pass_may_score_nothing(either):
    scores = either.run(rows_of(tokens(3), scored=False), hidden=True)
    assert (scores.logits.shape, scores.hidden.shape) == ((0, tiny.VOCAB), (0, tiny.WIDTH))


@pytest.mark.parametrize("hidden", [False, True])
def test_a_full_cache_is_left_as_it_was(either, hidden):
    text = tokens(either.context + 1)
    logits_of(either, rows_of(text[:250], scored=False))
    with pytest.raises(CacheFull):
        either.run(rows_of(text[:-1], 0, 250, False) + rows_of(text, 0, len(text) - 1), hidden)
    for at in range(250, either.context):  # every cell is still free, to the last
        assert len(either.run(rows_of(text[: at + 1], 0, at), hidden).logits) == 1


def test_a_bad_pass_names_its_cause(either):
    either.run(rows_of(tokens(2)))
    with pytest.raises(ModelError, match="inconsistent"):
        either.run([Row(1, 5, (0,), True)])
    with pytest.raises(ValueError, match="1 to 128 rows"):
        either.run([])


def test_metadata_is_text_or_missing(either):
    assert either.header.metadata["general.architecture"] == "llama"


def test_the_context_is_no_longer_than_the_model_was_trained_for(small):
    with opened(small, context=4096) as runtime:
        assert runtime.context == 256


def test_a_recurrent_model_cannot_rewind(tmp_path):
    with opened(tiny.write_model(tmp_path / "model.gguf", tiny.COVERED[-1])) as runtime:
        assert not runtime.can_rewind
        runtime.run(rows_of(tokens(4)))
        with pytest.raises(ModelError, match="take tokens back"):
            runtime.truncate(0, 2)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [(None, "No such file"), (lambda _: b"not a model", "magic"), (lambda b: b[:-999], "bounds")],
)
def test_a_bad_file_gives_llama_cpps_cause_and_prints_nothing(
    small, tmp_path, capfd, contents, cause
):
    path = tmp_path / "bad.gguf"
    if contents:
        path.write_bytes(contents(small.read_bytes()))
    with pytest.raises(ModelError, match=cause):
        open_context(path, SETTINGS)
    assert capfd.readouterr() == ("", "")


def test_a_closed_model_refuses_to_run(small):
    runtime = open_context(small, SETTINGS)
    runtime.close()
    runtime.close()
    with pytest.raises(ModelError, match="closed"):
        runtime.run(rows_of(tokens(1)))


def test_neither_the_file_nor_the_unused_cache_stays_in_memory(ours, model_file):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    before = resident()
    with closing(LlamaContext(model_file, ModelSettings(threads=1), 1, ours=True)) as runtime:
        runtime.run(rows_of(tokens(2)))
        # A copy of the file would double it, and the whole KV cache would add nine tenths.
        assert resident() - before < 1.5 * model_file.stat().st_size


def test_missing_kernels_fall_back(small, monkeypatch):
    def missing(wanted):
        raise NoKernels("they were not built")

    monkeypatch.setattr(plan, "load", missing)
    with opened(small) as runtime:
        assert (runtime.kernels, runtime.fallback) == ("stock", "they were not built")


def test_kernels_that_give_other_logits_fail_the_self_test(ours, small, monkeypatch):
    run = kernel_selection.LlamaContext.run

    def forgetful(context, rows, hidden=False):  # as if attention saw no earlier row
        if context.plan:
            rows = [row._replace(sequences=(i,), position=0) for i, row in enumerate(rows)]
            empty(context)
        return run(context, rows, hidden)

    monkeypatch.setattr(kernel_selection.LlamaContext, "run", forgetful)
    with opened(small) as runtime:
        assert runtime.kernels == "stock"
        assert "self-test" in runtime.fallback


def test_a_node_keeps_its_choice_until_the_circumstances_change(ours, small, tmp_path, monkeypatch):
    record = tmp_path / "kernels.json"
    with monkeypatch.context() as slow:
        slow.setattr(kernel_selection, "CLEARLY_FASTER", 0)
        with opened(small, record) as first:
            assert "faster" in first.fallback
    with opened(small, record) as second:
        assert second.fallback == first.fallback
    with opened(small, record, kernels="stock") as third:
        assert third.fallback == "model.kernels is stock"


@pytest.mark.parametrize("damage", [{"digest": "other"}, {"exact": "yes"}, {"circumstances": 1}])
def test_a_record_that_does_not_fit_is_made_anew(ours, small, tmp_path, monkeypatch, damage):
    monkeypatch.setattr(kernel_selection, "CLEARLY_FASTER", float("inf"))
    record = tmp_path / "kernels.json"
    with opened(small, record):
        good = json.loads(record.read_text())
    record.write_text(json.dumps(good | damage))
    with opened(small, record) as runtime:
        assert runtime.fallback is None
    assert json.loads(record.read_text()) == good


def test_a_file_that_is_overwritten_gives_an_error_and_one_that_is_replaced_goes_on(tmp_path):
    path, moved, rows = tmp_path / "tiny.gguf", tmp_path / "moved.gguf", [Row(1, 0, (0,), True)]
    convert(write_checkpoint(tmp_path / "tiny"), path, PRECISIONS["q8_0"])
    with closing(open_context(path, ModelSettings(threads=1))) as context:
        path.rename(moved)
        path.write_bytes(b"another")
        assert context.run(rows).logits.any()
        context.truncate(0, 0)
        moved.write_bytes(b"")  # as in the middle of `cp`
        with pytest.raises(ModelError, match="overwritten while in use"):
            context.run(rows)
