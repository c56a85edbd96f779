import json
from contextlib import closing

import numpy as np
import pytest
from gguf import GGUFReader
from safetensors.numpy import load_file, save_file

from gnusnode.errors import ModelError
from gnusnode.model.files.convert import convert
from gnusnode.model.files.precisions import PRECISIONS
from gnusnode.model.forward import Row
from gnusnode.model.llama.kernel_selection import open_context
from gnusnode.model.settings import ModelSettings
from tests.model.checkpoints import reference_logits, write_checkpoint


def converted(folder, precision="q5_0_m"):
    convert(folder, folder.with_suffix(".gguf"), PRECISIONS[precision])
    return folder.with_suffix(".gguf")


@pytest.mark.parametrize(
    ("model_type", "precision", "error"),
    [("llama", "f16", 0.005), ("qwen2", "f16", 0.005), ("llama", "q5_0_m", 0.12)],
)
def test_llama_cpp_computes_what_the_checkpoint_defines(tmp_path, model_type, precision, error):
    folder = write_checkpoint(tmp_path / "tiny", model_type=model_type)
    tokens = [1, 40, 77, 259, 13, 200, 77, 5]
    settings = ModelSettings(threads=1, context=256, kernels="stock")
    with closing(open_context(converted(folder, precision), settings)) as runtime:
        logits = runtime.run([Row(t, i, (0,), True) for i, t in enumerate(tokens)]).logits.copy()
    expected = reference_logits(folder, tokens)
    assert np.linalg.norm(logits - expected) < error * np.linalg.norm(expected)


def test_the_recipe_decides_each_tensors_type(tmp_path):
    tensors = GGUFReader(converted(write_checkpoint(tmp_path / "tiny"))).tensors
    types = {tensor.name.split(".")[-2]: tensor.tensor_type.name for tensor in tensors}
    kinds = "token_embd", "attn_v", "attn_q", "ffn_down", "attn_norm"
    assert [types[kind] for kind in kinds] == ["Q8_0", "Q8_0", "Q5_0", "Q5_0", "F32"]


def test_the_bytes_ignore_the_folders_name_and_its_shards(tmp_path):
    whole, sharded = write_checkpoint(tmp_path / "one"), write_checkpoint(tmp_path / "other")
    tensors = list(load_file(sharded / "model.safetensors").items())
    (sharded / "model.safetensors").unlink()
    for shard in 0, 1:
        save_file(dict(tensors[shard::2]), sharded / f"model-0000{shard}-of-00002.safetensors")
    assert converted(whole).read_bytes() == converted(sharded).read_bytes()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "t5"}, "type 't5'.*GGUF"),
        ({"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ({"num_attention_heads": "four"}, "damaged"),
        ({"num_attention_heads": 0}, "damaged"),
    ],
)
def test_a_network_that_cannot_be_converted_is_named(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        converted(write_checkpoint(tmp_path / "tiny", **config))


@pytest.mark.parametrize(
    ("file", "contents", "cause"),
    [
        ("config.json", None, "Cannot read .*config.json"),
        ("config.json", "{", "config.json is not JSON"),
        ("config.json", '{"model_type": "llama"}', "does not define 'num_attention_heads'"),
        ("tokenizer.json", json.dumps({"model": {"type": "Unigram"}}), "tokenizer"),
        ("tokenizer.json", json.dumps({"model": []}), "damaged"),
        ("model.safetensors", "cut short", "damaged"),
        ("model.safetensors", None, "no model.*safetensors"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, file, contents, cause):
    folder = write_checkpoint(tmp_path / "tiny")
    (folder / file).unlink() if contents is None else (folder / file).write_text(contents)
    with pytest.raises(ModelError, match=cause):
        converted(folder)
