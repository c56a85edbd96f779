"""Tiny random models of several architectures, and passes that exercise a KV cache."""

from dataclasses import dataclass

import gguf
import numpy as np

from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.lora import LoraWeights, write_lora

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
    vocab: int = VOCAB
    width: int = WIDTH
    feed: int = FEED
    layers: int = LAYERS
    state: int = 16  # a recurrent layer's, for each of its channels
    attends_every: int = 2  # layers, in a hybrid

    def __str__(self):
        return "-".join(map(str, list(vars(self).values())[:5]))


COVERED = (
    Shape("llama", 4, 4, 64, "Q4_0"),
    Shape("qwen2", 8, 1, 32, "Q5_1"),
    Shape("qwen3", 4, 2, 128, "Q8_0"),
    Shape("gemma3", 4, 1, 256, "Q5_0"),
    Shape("granite", 4, 2, 64, "Q5_0"),
    Shape("lfm2", 4, 2, 64, "Q4_1"),
)
HYBRIDS = (COVERED[-1], Shape("granitehybrid", 4, 2, 64, "Q5_0"), Shape("qwen35", 4, 2, 64, "Q8_0"))
_SSM_HEAD, _CONVOLUTION = 32, 4


def write_model(path, shape, in_halves=None):
    writer = gguf.GGUFWriter(path, shape.architecture)
    _describe(writer, shape)
    random = np.random.default_rng(0)
    for name, size in _tensors(shape).items():
        values = random.standard_normal(size, np.float32)
        if name.endswith("ssm_a"):  # a rate of decay, slow enough for the state to matter
            writer.add_tensor(name, -np.abs(values) / 20)
        elif len(size) == 2 and size[1] % 32 == 0 and "norm" not in name:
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
    writer.add_vocab_size(shape.vocab)
    writer.add_context_length(256)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.feed)
    writer.add_head_count(shape.heads)
    kv_heads = [shape.kv_heads * _attends(shape, layer) for layer in range(shape.layers)]
    writer.add_head_count_kv(shape.kv_heads if shape.architecture == "qwen35" else kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(50_000)
    if shape.architecture == "gemma3":
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if shape.architecture.startswith("granite"):
        writer.add_embedding_scale(12)
        writer.add_residual_scale(0.7)
        writer.add_attention_scale(0.1)
        writer.add_logit_scale(4)
    if shape.architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    if shape.architecture in ("granitehybrid", "qwen35"):
        inner, heads, _ = _state_space(shape)
        writer.add_ssm_conv_kernel(_CONVOLUTION)
        writer.add_ssm_inner_size(inner)
        writer.add_ssm_state_size(shape.state)
        writer.add_ssm_time_step_rank(heads)
        writer.add_ssm_group_count(1)
    if shape.architecture == "qwen35":
        writer.add_full_attention_interval(shape.attends_every)
        writer.add_rope_dimension_sections([11, 11, 10, 0])


def _attends(shape, layer):
    hybrid = shape.architecture in {one.architecture for one in HYBRIDS}
    return not hybrid or (layer + 1) % shape.attends_every == 0


def _state_space(shape):
    """A recurrent layer's channels, its heads, and the channels of its convolution."""
    inner = 2 * shape.width
    head = shape.state if shape.architecture == "qwen35" else _SSM_HEAD
    return inner, inner // head, inner + 2 * shape.state


def _tensors(shape):
    width, feed = shape.width, shape.feed
    last_norm = "token_embd_norm" if shape.architecture == "lfm2" else "output_norm"
    feed_norm = "post_attention_norm" if shape.architecture == "qwen35" else "ffn_norm"
    sizes = {"token_embd.weight": (shape.vocab, width), f"{last_norm}.weight": (width,)}
    if shape.architecture == "llama":
        sizes["output.weight"] = (shape.vocab, width)
    for layer in range(shape.layers):
        parts = {"attn_norm": (width,), feed_norm: (width,)}
        parts |= {"ffn_gate": (feed, width), "ffn_up": (feed, width), "ffn_down": (width, feed)}
        parts |= _attention(shape) if _attends(shape, layer) else _recurrence(shape)
        for name, size in parts.items():
            plain = name.endswith(("bias", "ssm_a", "ssm_d"))
            sizes[f"blk.{layer}.{name}" + ("" if plain else ".weight")] = size
    return sizes


def _attention(shape):
    width, architecture = shape.width, shape.architecture
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    gated = 2 if architecture == "qwen35" else 1
    sizes = {"attn_q": (gated * queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    sizes["attn_output"] = (width, queries)
    if architecture == "qwen2":
        sizes |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    if architecture in ("qwen3", "gemma3", "lfm2", "qwen35"):
        sizes |= {"attn_q_norm": (shape.head_size,), "attn_k_norm": (shape.head_size,)}
    if architecture == "gemma3":
        sizes |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    return sizes


def _recurrence(shape):
    width = shape.width
    if shape.architecture == "lfm2":
        parts = {"conv": (width, 3), "in_proj": (3 * width, width), "out_proj": (width, width)}
        return {f"shortconv.{name}": size for name, size in parts.items()}
    inner, heads, mixed = _state_space(shape)
    sizes = {
        "ssm_conv1d": (mixed, _CONVOLUTION),
        "ssm_dt.bias": (heads,),
        "ssm_out": (width, inner),
    }
    if shape.architecture == "qwen35":
        sizes |= {"attn_qkv": (mixed, width), "attn_gate": (inner, width), "ssm_a": (heads,)}
        sizes |= {"ssm_alpha": (heads, width), "ssm_beta": (heads, width)}
        return sizes | {"ssm_norm": (shape.state,)}
    sizes |= {"ssm_in": (inner + mixed + heads, width), "ssm_norm": (1, inner)}
    return sizes | {"ssm_conv1d.bias": (mixed,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}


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
