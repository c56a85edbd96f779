"""A search of the output layer finds the very logits that the whole layer gives."""

import math
from contextlib import closing

import gguf
import numpy as np
import pytest

from gnusnode.inference.engine.decoding.sampler import Sampler
from gnusnode.inference.engine.request import SamplingParams
from gnusnode.inference.model.kernels import library
from gnusnode.inference.model.kernels.matrix import pack
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import tiny

pytestmark = pytest.mark.usefixtures("kernels")
VOCAB = 1003
BLOCKS = np.dtype([("scale", np.float16), ("weights", np.int8, 32)])
QUERIES = ((1, 0.0), (5, math.inf), (40, 0.3), (128, math.inf))


def written(folder, architecture="llama", change=None):
    """`change(layer, gains)` edits the output layer's blocks, and the norm before it, in place."""
    shape = tiny.Shape(architecture, 4, 2, 64, "Q8_0", vocab=VOCAB, layers=1)
    path = tiny.write_model(folder / "model.gguf", shape)
    if change:
        gains = np.memmap(path, np.float32, "r+", offset_of(path, "output_norm"), tiny.WIDTH)
        change(layer_of(path), gains)
    return path


def offset_of(path, name):
    return read_header(path).tensors[f"{name}.weight"].offset


def layer_of(path):
    return np.memmap(path, BLOCKS, "r+", offset_of(path, "output"), (VOCAB, tiny.WIDTH // 32))


def opened(path, kernels="auto"):
    return closing(LlamaContext(path, ModelSettings(threads=2, kernels=kernels), 2, ours=True))


def searched(rows):
    return [row._replace(searched=True) for row in rows]


def check_search(search, whole, allowed=None, unranked=()):
    allowed = np.ones(len(whole), bool) if allowed is None else allowed
    ranked = np.sort(np.delete(whole, [*unranked, *np.flatnonzero(~allowed)]))[::-1]
    for count, margin in QUERIES:
        tokens, logits = search(count, margin, unranked)
        floor = max(float(ranked[0]) - margin, ranked[:count][-1])
        assert set(np.flatnonzero(allowed & (whole >= floor))) <= set(tokens)
        assert allowed[tokens].all() and (np.diff(tokens) > 0).all()
        assert logits.tobytes() == whole[tokens].tobytes()


def near_ties(layer, gains):
    layer[:] = layer[0]
    layer["weights"][::3, 2, 5] ^= 1


def tight_bounds(layer, gains):
    """One input, so a bound is a logit's own value, or misses by all that the lower bits hold."""
    gains[1:] = 0
    layer["scale"] = 0.01
    layer["weights"][:, 0, 0] = np.resize(
        [-128, 127, 120, 119, -121, -120, 7, 0, 3] + [1] * 20, VOCAB
    )


def scaled(gain, scale=None):
    def change(layer, gains):
        gains *= gain
        if scale is not None:
            layer["scale"][::2] = scale

    return change


BOUNDED = {
    "random": None,
    "near ties": near_ties,
    "tight bounds": tight_bounds,
    "huge": scaled(1e20, 65504),
    "tiny": scaled(1e-30, 6e-8),
    "zero": scaled(0),
}
UNBOUNDED = {
    "overflow": scaled(1e36),
    "NaN state": scaled(np.where(np.arange(tiny.WIDTH) == 37, np.nan, 1)),
    "infinite state": scaled(np.inf),
    "negative scales": scaled(1, -0.01),
    "NaN scales": scaled(1, np.nan),
}


@pytest.mark.parametrize("change", BOUNDED.values(), ids=BOUNDED)
def test_a_search_finds_the_best_logits_of_the_plain_matrix_on_every_set(tmp_path, change):
    path = written(tmp_path, change=change)
    rows, kind = tiny.rows_of(tiny.tokens(9)), gguf.GGMLQuantizationType.Q8_0
    for name in library.cpu_sets():
        plain = pack(library.load(name), kind, VOCAB, tiny.WIDTH, layer_of(path).tobytes())
        with opened(path, name) as runtime:
            whole = runtime.run(rows, hidden=True)
            wanted = np.empty_like(whole.logits)
            given = plain.ctypes.data, whole.hidden.tobytes(), len(rows), wanted.ctypes.data
            assert library.load(name).matrix_apply(*given)
            assert whole.logits.tobytes() == wanted.tobytes()
            tiny.empty(runtime)
            searches = runtime.run(searched(rows)).searches
            for line, logits in enumerate(wanted):
                check_search(searches[line], logits)


@pytest.mark.parametrize("change", UNBOUNDED.values(), ids=UNBOUNDED)
def test_what_cannot_be_bounded_is_multiplied_whole(tmp_path, change):
    rows = tiny.rows_of(tiny.tokens(5))
    with opened(written(tmp_path, change=change)) as runtime:
        wanted = tiny.logits_of(runtime, rows)
        tiny.empty(runtime)
        scores = runtime.run(searched(rows))
        assert not scores.searches and scores.logits.tobytes() == wanted.tobytes()


@pytest.mark.parametrize("architecture", ["llama", "granite"], ids=["untied", "tied and scaled"])
def test_searched_masked_and_whole_rows_share_passes_of_any_size(tmp_path, architecture):
    random = np.random.default_rng(1)
    with opened(written(tmp_path, architecture)) as runtime:
        for size in 1, 2, 3, 5, 8, 19, 33, 64:
            rows = tiny.rows_of(tiny.tokens(size, size))
            tiny.empty(runtime)
            wanted = tiny.logits_of(runtime, rows)
            allowed = random.random((size, VOCAB)) < random.choice([0.01, 0.5, 1], (size, 1))
            allowed[:, -1] = True
            for line, flags in enumerate(allowed):
                mask = None if flags.all() else np.packbits(flags, bitorder="little").tobytes()
                rows[line] = rows[line]._replace(allowed=mask, searched=line % 7 != 2)
            tiny.empty(runtime)
            scores = runtime.run(rows)
            for line, (flags, logits) in enumerate(zip(allowed, wanted, strict=True)):
                if rows[line].searched:
                    unranked = logits[:-1].argsort()[-9::2].tolist()
                    check_search(scores.searches[line], logits, flags, unranked)
                else:
                    assert scores.logits_at(line)[flags].tobytes() == logits[flags].tobytes()


@pytest.mark.parametrize(("only", "lines"), [("ffn", [0, 1, 2, 3]), ("output", [0, 1])])
def test_only_an_adapter_on_the_output_layer_needs_it_whole(tmp_path, only, lines):
    path = written(tmp_path)
    with opened(path) as runtime:
        rows = tiny.rows_of(tiny.tokens(2))
        runtime.run(rows)
        adapter = runtime.load_adapter(tiny.write_adapter(tmp_path / "lora.gguf", path, only=only))
        rows += tiny.rows_of(tiny.tokens(2), 1, adapter=adapter)
        tiny.empty(runtime)
        wanted = tiny.logits_of(runtime, rows)
        tiny.empty(runtime)
        scores = runtime.run(searched(rows))
        assert list(scores.searches) == lines
        check_search(scores.searches[lines[-1]], wanted[lines[-1]])
        assert scores.logits[len(lines) :].tobytes() == wanted[len(lines) :].tobytes()


def test_the_real_model_gives_the_same_tokens_from_a_search(model):
    text = model.tokenizer.encode("Once upon a time, a cat met a cat. def add(a, b): return a + b")
    rows, answer = tiny.rows_of(text), text[:12]
    usual = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
    settings = [{}, {"repeat_penalty": 1.3}, usual, usual | {"min_p": 0, "presence_penalty": 1}]
    try:
        wanted = tiny.logits_of(model.runtime, rows)
        model.runtime.truncate(0, 0)
        searches = model.runtime.run(searched(rows)).searches
        for line, logits in enumerate(wanted):
            check_search(searches[line], logits)
            for fields in settings:
                sampler = Sampler(SamplingParams(seed=line, **fields), None)
                assert sampler.search(searches[line], answer) == sampler.choose(
                    logits, answer, None
                )
    finally:
        model.runtime.truncate(0, 0)
