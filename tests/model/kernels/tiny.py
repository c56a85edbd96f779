"""Tiny random models of several architectures, and passes that exercise a KV cache."""

from dataclasses import dataclass

import gguf
import numpy as np

from gnusnode.model.forward import Row
from gnusnode.model.llama.gguf_header import read_header
from gnusnode.model.lora import LoraWeights, write_lora

VOCAB = 203  # fills no whole band of 8 lines
WIDTH = 256
FEED = 320
LAYERS = 3
WINDOW = 16


@dataclass(frozen=True)
class Shape:
    architecture: str
    heads: int
    kv_heads: int
    head_size: int
    type: str

    def __str__(self):
        return "-".join(map(str, vars(self).values()))


COVERED = (
    Shape("llama", 4, 4, 64, "Q4_0"),
    Shape("qwen2", 8, 1, 32, "Q5_1"),
    Shape("qwen3", 4, 2, 128, "Q8_0"),
    Shape("gemma3", 4, 1, 256, "Q5_0"),
    Shape("granite", 4, 2, 64, "Q5_0"),
    Shape("lfm2", 4, 2, 64, "Q4_1"),
)


def write_model(path, shape, in_halves=None):
    writer = gguf.GGUFWriter(path, shape.architecture)
    _describe(writer, shape)
    random = np.random.default_rng(0)
    for name, size in _tensors(shape).items():
        values = random.standard_normal(size, np.float32)
        if len(size) == 2 and not name.endswith("conv.weight"):
            kind = gguf.GGMLQuantizationType["F16" if name == in_halves else shape.type]
            gain = 2 if "attn_q" in name else 1  # so that attention picks among the positions
            quantised = gguf.quants.quantize(values * gain / np.float32(size[1] ** 0.5), kind)
            writer.add_tensor(name, quantised, raw_dtype=kind)
        else:
            writer.add_tensor(name, values / 4 + ("norm" in name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_adapter(path, model, rank=16, seed=0, gain=0.5, only=""):
    """A random LoRA on the linear layers with `only` in their names, for any model's file."""
    header, random = read_header(model), np.random.default_rng(seed)
    tensors = {}
    for name, info in header.tensors.items():
        if only in name and min(info.shape) > 8 and name != "token_embd.weight":
            lines, columns = info.shape
            a = random.standard_normal((rank, columns), np.float32) / columns**0.5
            b = random.standard_normal((lines, rank), np.float32) / rank**0.5
            tensors[name] = a, b
    write_lora(path, LoraWeights(header.metadata["general.architecture"], gain * rank, tensors), {})
    return path


def _describe(writer, shape):
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCAB)
    writer.add_context_length(256)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv([shape.kv_heads * _attends(shape, layer) for layer in range(LAYERS)])
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(50_000)
    if shape.architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if shape.architecture == "granite":
        writer.add_embedding_scale(12)
        writer.add_residual_scale(0.7)
        writer.add_attention_scale(0.1)
        writer.add_logit_scale(4)
    if shape.architecture == "lfm2":
        writer.add_shortconv_l_cache(3)


def _attends(shape, layer):
    return shape.architecture != "lfm2" or layer == 1


def _tensors(shape):
    last_norm = "token_embd_norm" if shape.architecture == "lfm2" else "output_norm"
    sizes = {"token_embd.weight": (VOCAB, WIDTH), f"{last_norm}.weight": (WIDTH,)}
    if shape.architecture == "llama":
        sizes["output.weight"] = (VOCAB, WIDTH)
    for layer in range(LAYERS):
        for name, size in _layer(shape, _attends(shape, layer)).items():
            sizes[f"blk.{layer}.{name}" + ("" if name.endswith("bias") else ".weight")] = size
    return sizes


def _layer(shape, attends):
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    sizes = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    sizes |= {"ffn_gate": (FEED, WIDTH), "ffn_up": (FEED, WIDTH), "ffn_down": (WIDTH, FEED)}
    if not attends:
        parts = {"conv": (WIDTH, 3), "in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH)}
        return sizes | {f"shortconv.{name}": size for name, size in parts.items()}
    sizes |= {"attn_q": (queries, WIDTH), "attn_k": (keys, WIDTH), "attn_v": (keys, WIDTH)}
    sizes["attn_output"] = (WIDTH, queries)
    if shape.architecture == "qwen2":
        sizes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    if shape.architecture in ("qwen3", "gemma3", "lfm2"):
        sizes |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    if shape.architecture == "gemma3":
        sizes |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return sizes


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(20, VOCAB, count).tolist()


def rows_of(text, sequence=0, start=0, scored=True, adapter=None):
    return [Row(text[at], at, (sequence,), scored, adapter) for at in range(start, len(text))]


def logits_of(runtime, rows, size=64):
    """Runs the rows in passes of `size`."""
    passes = (rows[first : first + size] for first in range(0, len(rows), size))
    return np.concatenate([runtime.run(part).logits.copy() for part in passes])


def empty(runtime):
    for sequence in range(runtime.sequences):
        runtime.truncate(sequence, 0)


def backwards(runtime, text, size):
    """The logits of `text` in sequence 0, with each pass's cells lying before the last pass's."""
    rows = rows_of(text)
    passes = [rows[first : first + size] for first in range(0, len(rows), size)]
    for sequence in range(1, len(passes)):
        runtime.run(rows_of(text[:size], sequence, scored=False))
    parts = []
    for index, part in enumerate(passes):
        parts.append(runtime.run(part).logits.copy())
        if freed := len(passes) - 1 - index:
            runtime.truncate(freed, 0)
    return np.concatenate(parts)
