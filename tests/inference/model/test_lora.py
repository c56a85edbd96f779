import struct

import gguf
import numpy as np
import pytest

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.lora import MAX_RANK, LoraWeights, read_lora, write_lora

NAME = "blk.0.attn_q.weight"
A, B = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
WEIGHTS = LoraWeights("llama", 8.0, {NAME: (A[:4], B[:, :4]), "output.weight": (A[:1], B[:, :1])})


def foreign(path, tensors, kind="lora", quantised=None):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", kind)
    writer.add_array("general.tags", [7, 7, 7])
    for name, values in tensors.items():
        data = gguf.quantize(values, quantised) if quantised else values
        writer.add_tensor(name, data, raw_dtype=quantised)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_an_adapter_comes_back_in_half_precision_with_its_metadata(tmp_path):
    write_lora(tmp_path / "a.gguf", WEIGHTS, {"gnus.card": '{"name": "café"}'})
    weights, metadata = read_lora(tmp_path / "a.gguf")
    assert metadata == {"gnus.card": '{"name": "café"}'}
    assert (weights.architecture, weights.scale(NAME)) == ("llama", 2.0)
    for name, pair in WEIGHTS.tensors.items():
        for got, wanted in zip(weights.tensors[name], pair, strict=True):
            np.testing.assert_array_equal(got, wanted.astype(np.float16))
    write_lora(tmp_path / "b.gguf", weights, metadata)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0"])
def test_a_file_from_elsewhere_is_read_in_any_type(tmp_path, kind):
    tensors = {f"{NAME}.lora_a": A, f"{NAME}.lora_b": B}
    path = foreign(tmp_path / "a.gguf", tensors, quantised=gguf.GGMLQuantizationType[kind])
    weights, _ = read_lora(path)
    np.testing.assert_allclose(weights.tensors[NAME], (A, B), atol=0.02)
    assert weights.scale(NAME) == 1


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({}, "has no weights"),
        ({f"{NAME}.lora_a": A}, f"lacks {NAME}.lora_b"),
        ({"output_norm.weight": A[0]}, "has output_norm.weight, which is no LoRA matrix"),
        ({f"{NAME}.lora_a": A[:3], f"{NAME}.lora_b": B}, r"\(3, 64\) and \(64, 64\) for blk.0"),
        ({f"{NAME}.lora_a": A * np.nan, f"{NAME}.lora_b": B}, "not numbers"),
        ({"token_embd.weight.lora_a": A, "token_embd.weight.lora_b": B}, "Only linear layers"),
    ],
)
def test_unusable_tensors_are_named(tmp_path, tensors, cause):
    with pytest.raises(ModelError, match=cause):
        read_lora(foreign(tmp_path / "a.gguf", tensors))


def test_a_rank_over_the_limit_is_refused(tmp_path):
    a = np.ones((MAX_RANK + 1, 8), np.float32)
    with pytest.raises(ModelError, match=f"the limit is {MAX_RANK}"):
        write_lora(tmp_path / "a.gguf", LoraWeights("llama", 1, {NAME: (a, a.T)}), {})


def test_damaged_and_other_files_are_refused_by_name(tmp_path):
    tensors = {f"{NAME}.lora_a": A, f"{NAME}.lora_b": B}
    whole = foreign(tmp_path / "a.gguf", tensors).read_bytes()
    endless = whole.replace(struct.pack("<Qi", 3, 7), struct.pack("<Qi", 1 << 60, 7))
    other = foreign(tmp_path / "a.gguf", tensors, kind="control_vector").read_bytes()
    for data in b"", b"<html>", whole[:100], whole[:-1], endless, other:
        (tmp_path / "bad.gguf").write_bytes(data)
        with pytest.raises(ModelError, match=r"bad\.gguf is (damaged|a GGUF file, but not)"):
            read_lora(tmp_path / "bad.gguf")
    with pytest.raises(ModelError, match=r"Cannot read .*none\.gguf: No such file"):
        read_lora(tmp_path / "none.gguf")
