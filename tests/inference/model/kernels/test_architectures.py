"""Whole graphs of several architectures, against llama.cpp's own kernels."""

from contextlib import closing

import gguf
import llama_cpp
import numpy as np
import pytest

from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import tiny
from tests.inference.model.kernels.tiny import Shape, backwards, empty, logits_of, rows_of, tokens

pytestmark = pytest.mark.usefixtures("kernels")
TEXT = tokens(90)


def opened(path, **settings):
    return closing(open_context(path, ModelSettings(**{"threads": 1} | settings), sequences=8))


@pytest.fixture(scope="module", params=[*tiny.COVERED, *tiny.HYBRIDS[1:]], ids=str)
def path(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model.gguf", request.param)


def test_logits_and_hidden_states_are_llama_cpps_but_for_rounding(path):
    rows = rows_of(TEXT[:70], scored=False) + rows_of(TEXT, start=70)
    with opened(path) as ours, opened(path, kernels="stock") as stock:
        assert (ours.fallback, ours.exact) == (None, True)
        got, wanted = ours.run(rows, hidden=True), stock.run(rows, hidden=True)
        assert np.std(got.logits - wanted.logits) < 0.08 * np.std(wanted.logits)
        if ours.can_rewind:
            assert np.std(got.hidden - wanted.hidden) < 0.08 * np.std(wanted.hidden)


def test_logits_ignore_pass_sizes_threads_and_cells(path):
    with opened(path) as one, opened(path, threads=3) as three:
        wanted = logits_of(one, rows_of(TEXT)).tobytes()
        for runtime, size in (one, 1), (one, 7), (three, 45):
            empty(runtime)
            assert logits_of(runtime, rows_of(TEXT), size).tobytes() == wanted
        empty(one)
        assert backwards(one, TEXT, 18).tobytes() == wanted


def test_logits_ignore_the_other_sequences_of_a_pass(path):
    texts = [tokens(24, seed) for seed in range(3)]
    with opened(path) as runtime:
        wanted = [logits_of(runtime, rows_of(text, 3 + i)) for i, text in enumerate(texts)]
        rows = [rows_of(text, i) for i, text in enumerate(texts)]
        # llama.cpp lays its mask out differently for equal runs and for mixed rows.
        runs = logits_of(runtime, [row for own in rows for row in own[:8]]).reshape(3, 8, -1)
        mixed = logits_of(runtime, [own[at] for at in range(8, 24) for own in rows], 5)
        for i in range(3):
            assert np.concatenate([runs[i], mixed[i::3]]).tobytes() == wanted[i].tobytes()


@pytest.mark.parametrize("length", [9, 50], ids=["padded", "whole"])
def test_a_pass_spares_only_what_no_row_wants(path, length):
    random = np.random.default_rng(length)
    allowed = random.random((length, tiny.VOCAB)) < random.choice([0.02, 0.3], (length, 1))
    allowed[:, -1] = allowed[::5] = True
    masks = [
        None if one.all() else np.packbits(one, bitorder="little").tobytes() for one in allowed
    ]
    rows = rows_of(TEXT[: length + 1])
    sparing = [
        row._replace(scored=row.position > 3, allowed=masks[row.position]) for row in rows[:-1]
    ]
    with opened(path) as runtime:
        wanted = logits_of(runtime, rows)[4:]
        empty(runtime)
        got = runtime.run(sparing).logits.copy()
        assert runtime.run(rows[-1:]).logits.tobytes() == wanted[-1].tobytes()
        assert np.isneginf(got).any() == runtime.takes_masks
    assert np.all((got == wanted[:-1]) | np.isneginf(got) & ~allowed[4:])


def test_a_model_in_k_quants_runs_on_our_kernels(tmp_path):
    source = tiny.write_model(tmp_path / "f16.gguf", Shape("llama", 4, 2, 64, "F16"))
    path, params = tmp_path / "model.gguf", llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    backend.start()
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(path), params) == 0
    assert {"Q4_K", "Q6_K"} <= {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    with opened(path) as ours, opened(path, kernels="stock") as stock:
        assert (ours.fallback, ours.exact) == (None, True)
        got, wanted = logits_of(ours, rows_of(TEXT)), logits_of(stock, rows_of(TEXT))
        assert np.std(got - wanted) < 0.08 * np.std(wanted)


def test_a_head_size_that_is_not_covered_leaves_attention_to_llama_cpp(tmp_path):
    path = tiny.write_model(tmp_path / "model.gguf", Shape("llama", 4, 2, 80, "Q8_0"))
    with opened(path) as runtime:
        whole = logits_of(runtime, rows_of(TEXT))
        empty(runtime)
        same = logits_of(runtime, rows_of(TEXT), 1).tobytes() == whole.tobytes()
        assert runtime.exact == same


def test_a_tensor_type_that_is_not_covered_falls_back(tmp_path):
    path = tiny.write_model(tmp_path / "model.gguf", Shape("llama", 4, 2, 64, "F16"))
    with opened(path) as runtime:
        assert runtime.kernels == "stock"
        assert "tensor types" in runtime.fallback
        assert np.isfinite(logits_of(runtime, rows_of(TEXT))).all()


def test_a_prefix_is_reusable_only_while_its_window_is_in_the_cache(tmp_path):
    path = tiny.write_model(tmp_path / "model.gguf", Shape("gemma3", 4, 1, 64, "Q8_0"))
    with opened(path) as runtime:
        runtime.run(rows_of(TEXT[:4], 1))
        wanted = logits_of(runtime, rows_of(TEXT))
        assert runtime.reusable(0, 30) == 30
        runtime.truncate(1, 0)
        runtime.run(rows_of(TEXT[:40], 1))  # fills the gap, and then cells that the window has left
        assert (runtime.reusable(0, 30), runtime.reusable(0, 80)) == (0, 80)
        runtime.share(0, 2, 80)
        assert logits_of(runtime, rows_of(TEXT, 2, 80)).tobytes() == wanted[80:].tobytes()
