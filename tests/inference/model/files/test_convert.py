import json

import pytest
from gguf import GGUFReader
from safetensors.numpy import load_file, save_file

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.llama.gguf_reader import read_header
from tests.inference.model.checkpoints import converted, write_checkpoint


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
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_scaling of type 'yarn'"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba"]}, "mamba layers"),
        ({"model_type": "granitemoehybrid", "num_local_experts": 8}, "num_local_experts is 8"),
        ({"model_type": "gemma3_text", "query_pre_attn_scalar": 1}, "query_pre_attn_scalar"),
        ({"rope_scaling": "linear"}, "damaged"),
        ({"hidden_size": -1}, "damaged"),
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
        ("generation_config.json", "[]", "generation_config.json does not hold a JSON object"),
        ("generation_config.json", '{"top_k": "many"}', "damaged"),
        ("model.safetensors", "cut short", "damaged"),
        ("model.safetensors", None, "no model.*safetensors"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, file, contents, cause):
    folder = write_checkpoint(tmp_path / "tiny")
    (folder / file).unlink() if contents is None else (folder / file).write_text(contents)
    with pytest.raises(ModelError, match=cause):
        converted(folder)


@pytest.mark.parametrize(("change", "kept"), [(0, False), (1, True)])
def test_an_output_layer_is_left_out_if_it_repeats_the_embeddings(tmp_path, change, kept):
    folder = write_checkpoint(tmp_path / "tiny", tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + change
    save_file(weights, folder / "model.safetensors")
    assert ("output.weight" in read_header(converted(folder)).tensors) == kept
