"""LoRA adapters in a context: on our kernels, against llama.cpp's own."""

from contextlib import closing

import numpy as np
import pytest

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.llama.kernel_selection import open_context
from gnusnode.inference.model.lora import LoraWeights, write_lora
from gnusnode.inference.model.settings import ModelSettings
from tests.inference.model.kernels import tiny
from tests.inference.model.kernels.tiny import (
    Shape,
    empty,
    logits_of,
    rows_of,
    tokens,
    write_adapter,
)

pytestmark = pytest.mark.usefixtures("kernels")
TEXT = tokens(70)


def opened(path, **settings):
    return closing(open_context(path, ModelSettings(**{"threads": 1} | settings), sequences=8))


def adapted(runtime, adapter, size=64):
    empty(runtime)
    return logits_of(runtime, rows_of(TEXT, adapter=adapter), size)


@pytest.fixture(scope="module", params=tiny.COVERED, ids=str)
def path(request, tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model.gguf", request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny") / "model.gguf", tiny.COVERED[0])


def test_an_adapter_gives_llama_cpps_logits_but_for_rounding(path, tmp_path):
    lora = write_adapter(tmp_path / "a.gguf", path, rank=13)
    with opened(path) as ours, opened(path, kernels="stock") as stock:
        got, wanted = (adapted(one, one.load_adapter(lora)) for one in (ours, stock))
        assert ours.plan.covers_all
        assert np.std(got - wanted) < 0.12 * np.std(wanted - adapted(stock, None))


def test_adapted_logits_ignore_pass_sizes_and_threads(path, tmp_path):
    lora = write_adapter(tmp_path / "a.gguf", path, rank=32)
    with opened(path) as one, opened(path, threads=3) as three:
        first, second = one.load_adapter(lora), three.load_adapter(lora)
        wanted = adapted(one, first).tobytes()
        for runtime, adapter, size in (one, first, 1), (one, first, 7), (three, second, 45):
            assert adapted(runtime, adapter, size).tobytes() == wanted


@pytest.mark.parametrize("kernels_setting", ["auto", "stock"])
def test_the_bare_model_keeps_its_bytes(llama, tmp_path, kernels_setting):
    with opened(llama, kernels=kernels_setting) as runtime:
        bare = adapted(runtime, None).tobytes()
        adapter = runtime.load_adapter(write_adapter(tmp_path / "a.gguf", llama))
        assert adapted(runtime, None).tobytes() == bare != adapted(runtime, adapter).tobytes()
        assert adapted(runtime, None).tobytes() == bare
        adapted(runtime, adapter)
        runtime.unload_adapter(adapter)
        assert adapted(runtime, None).tobytes() == bare
        with pytest.raises(ModelError, match=r"a\.gguf is not loaded"):
            adapted(runtime, adapter)


@pytest.mark.parametrize("run", [1, 3, 25])
def test_rows_with_different_adapters_share_a_pass(llama, tmp_path, run):
    with opened(llama, threads=2) as runtime:
        everywhere = runtime.load_adapter(write_adapter(tmp_path / "a.gguf", llama))
        some = runtime.load_adapter(write_adapter(tmp_path / "b.gguf", llama, 40, 1, only="ffn"))
        adapters = everywhere, None, some, everywhere
        alone = [adapted(runtime, adapter) for adapter in adapters]
        empty(runtime)
        rows = [
            rows_of(TEXT, sequence, adapter=adapter)[at]._replace(scored=(at + sequence) % 3 == 0)
            for first in range(0, 50 - run + 1, run)
            for sequence, adapter in enumerate(adapters)
            for at in range(first, first + run)
        ]
        wanted = [alone[row.sequences[0]][row.position] for row in rows if row.scored]
        assert logits_of(runtime, rows, 4 * run).tobytes() == np.array(wanted).tobytes()


def test_llama_cpp_applies_an_adapter_to_whole_passes(llama, tmp_path):
    with opened(llama, kernels="stock") as runtime:
        adapter = runtime.load_adapter(write_adapter(tmp_path / "a.gguf", llama))
        assert not adapter.shares_passes
        with pytest.raises(ValueError, match="a pass of its own"):
            runtime.run(rows_of(TEXT[:2], 0) + rows_of(TEXT[:2], 1, adapter=adapter))


def test_llama_cpp_applies_an_adapter_to_a_weight_that_our_kernels_leave_to_it(tmp_path):
    shape = Shape("llama", 4, 2, 64, "Q8_0")
    path = tiny.write_model(tmp_path / "model.gguf", shape, in_halves="output.weight")
    lora = write_adapter(tmp_path / "a.gguf", path)
    with opened(path) as ours, opened(path, kernels="stock") as stock:
        assert ours.plan
        bare = adapted(ours, None)
        got, wanted = (adapted(one, one.load_adapter(lora)) for one in (ours, stock))
        assert np.std(got - wanted) < 0.12 * np.std(wanted - bare)
        assert adapted(ours, None).tobytes() == bare.tobytes()


@pytest.mark.parametrize(
    ("architecture", "name", "columns", "cause"),
    [
        ("qwen2", "blk.0.attn_q.weight", 256, "for a qwen2 model, not a llama one"),
        ("llama", "blk.9.attn_q.weight", 256, "for another model: this one has no blk.9.attn_q"),
        ("llama", "blk.0.attn_q.weight", 64, "attn_q.weight is 256 by 64, .* is 256 by 256"),
    ],
)
def test_an_adapter_for_another_model_is_refused_by_name(
    llama, tmp_path, architecture, name, columns, cause
):
    pair = np.ones((2, columns), np.float32), np.ones((256, 2), np.float32)
    write_lora(tmp_path / "other.gguf", LoraWeights(architecture, 1, {name: pair}), {})
    with opened(llama) as runtime, pytest.raises(ModelError, match=rf"other\.gguf is .*{cause}"):
        runtime.load_adapter(tmp_path / "other.gguf")
