"""The architectures that can be converted, one row each, and where their tensors go in GGUF."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from gnusnode.base.constants import Json
from gnusnode.inference.model.files.checkpoint import read_json, read_optional, unsupported
from gnusnode.inference.model.forward import Floats

Array = NDArray[Any]
Describe = Callable[[gguf.GGUFWriter, Json, Path], None]  # takes config.json and its folder

# Keys of our own, for what GGUF has no standard key for.
NORMALISE_KEY = "gnusnode.embedding.normalise"  # only marks the file as ours: length is always 1
MAX_TOKENS_KEY = "gnusnode.embedding.max_tokens"  # the longest text that it was trained to embed
DIMENSIONS_KEY = "gnusnode.embedding.dimensions"  # that vectors are cut to
LOWERCASE_KEY = "gnusnode.embedding.lowercase"  # whatever the tokenizer does
PROMPT_KEY = "gnusnode.embedding.prompt"  # goes before every text
SKIP_PROMPT_KEY = "gnusnode.embedding.skip_prompt"  # the prompt's tokens are not pooled


@dataclass(frozen=True)
class Architecture:
    """How a family of transformers checkpoints becomes one of llama.cpp's architectures."""

    gguf: gguf.MODEL_ARCH
    model_types: tuple[str, ...]
    describe: tuple[Describe, ...]  # write the metadata that not every network has
    # llama.cpp builds in these values of config.json, so no others can be converted.
    assumes: Mapping[str, object] = field(default_factory=lambda: {"hidden_act": "silu"})
    layer_types: tuple[str, ...] = ("attention", "full_attention")
    rope_types: tuple[str, ...] = ("default",)
    interleaves: bool = False  # llama.cpp wants the rows of queries and keys in another order
    # Modules that the gguf package does not know, as those that it does. Several share the rows.
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    norm_offset: float = 0  # transformers adds this to the weights of every norm
    needs_8_bits: bool = False  # a coarser precision is converted as q8_0
    unused: tuple[str, ...] = (".inv_freq",)  # parts of the keys that llama.cpp has no use for

    @property
    def name(self) -> str:
        """As in a GGUF file's `general.architecture`."""
        return gguf.MODEL_ARCH_NAMES[self.gguf]


@dataclass(frozen=True)
class TensorPlacement:
    """One GGUF tensor, as a share of the rows of a transformers tensor."""

    name: str
    part: int  # which of `parts` equal runs of rows
    parts: int
    rotary_heads: int  # heads whose rows are interleaved; else 0

    def take(self, whole: Array) -> Array:
        """Its rows in GGUF's order. This serves a weight, a bias or a LoRA's B matrix."""
        rows = np.split(whole, self.parts)[self.part]
        if not self.rotary_heads:
            return rows
        # transformers rotates a head's first half with its second; llama.cpp rotates neighbours.
        halves = rows.reshape(self.rotary_heads, 2, -1, *rows.shape[1:])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    def restore(self, rows: Array) -> Array:
        """Its rows in transformers' order."""
        if not self.rotary_heads:
            return rows
        pairs = rows.reshape(self.rotary_heads, -1, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)


class Layout:
    """The map between one model's tensors in transformers and in GGUF.

    It moves rows and changes no value, so `Architecture.norm_offset` is left to the caller.
    """

    def __init__(self, architecture: Architecture, layers: int, heads: int, kv_heads: int) -> None:
        self.architecture = architecture
        self._names = gguf.get_tensor_name_map(architecture.gguf, layers)
        self._rotary = {"attn_q": heads, "attn_k": kv_heads} if architecture.interleaves else {}

    def placements(self, key: str) -> list[TensorPlacement]:
        """For a key such as `model.layers.0.self_attn.q_proj.weight`; none if it is unknown."""
        keys = [key]
        for module, known_as in self.architecture.aliases.items():
            if f".{module}." in key:
                keys = [key.replace(module, alias) for alias in known_as]
        names = [self._names.get_name(each, try_suffixes=(".weight", ".bias")) for each in keys]
        return [
            TensorPlacement(name, part, len(names), self._rotary.get(name.split(".")[-2], 0))
            for part, name in enumerate(names)
            if name
        ]


def architecture_of(config: Json) -> Architecture:
    """The row for a `config.json`. Refuses what llama.cpp would compute differently."""
    model_type = config.get("model_type")
    row = next((row for row in ARCHITECTURES if model_type in row.model_types), None)
    if row is None:
        raise unsupported(f"a model of type {model_type!r}")
    for feature in "quantization_config", "use_sliding_window":
        if config.get(feature):
            raise unsupported(f"a model with {feature}")
    for key, assumed in row.assumes.items():
        if config.get(key, assumed) != assumed:
            raise unsupported(f"a model whose {key} is {config[key]!r}")
    for layer in config.get("layer_types") or ():
        if layer not in row.layer_types:
            raise unsupported(f"a model with {layer} layers")
    if (scaling := _rope(config)["rope_type"]) not in row.rope_types:
        raise unsupported(f"a model with rope_scaling of type {scaling!r}")
    return row


def head_counts(config: Json) -> tuple[int, int]:
    """Of queries, and of keys and values."""
    heads = config["num_attention_heads"]
    return heads, config.get("num_key_value_heads") or heads


def computed_tensors(config: Json) -> dict[str, Floats]:
    """What llama.cpp reads as a tensor where transformers derives it from `config.json`."""
    rope = _rope(config)
    if rope["rope_type"] != "llama3":
        return {}
    # Llama 3 slows the frequencies that turn only a few times in its original context.
    size, low, high = _head_size(config), rope["low_freq_factor"], rope["high_freq_factor"]
    frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return {"rope_freqs.weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def _head_size(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Json) -> Json:
    """transformers 5 has `rope_parameters`, where 4 had `rope_theta` and `rope_scaling`."""
    given: Json = config.get("rope_parameters") or config.get("rope_scaling") or {}
    given = given.get("full_attention", given)
    scaled = "unnamed" if "factor" in given else "default"
    older = {"rope_type": given.get("type", scaled), "rope_theta": config.get("rope_theta", 10_000)}
    return {**older, **given}


def _decoder(writer: gguf.GGUFWriter, config: Json, _: Path) -> None:
    head_size = _head_size(config)
    writer.add_head_count_kv(head_counts(config)[1])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(_rope(config)["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _granite(writer: gguf.GGUFWriter, config: Json, _: Path) -> None:
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])


def _gemma3(writer: gguf.GGUFWriter, config: Json, _: Path) -> None:
    if config["query_pre_attn_scalar"] != _head_size(config):
        raise unsupported("a model whose query_pre_attn_scalar is not its head_dim")
    sliding = [layer == "sliding_attention" for layer in config.get("layer_types") or ()]
    local = (config.get("rope_parameters") or {}).get("sliding_attention", {})
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(sliding or config.get("sliding_window_pattern", 6))
    writer.add_rope_freq_base_swa(local.get("rope_theta") or config["rope_local_base_freq"])
    if limit := config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(limit)


def _bert(writer: gguf.GGUFWriter, config: Json, _: Path) -> None:
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_token_type_count(config["type_vocab_size"])


_POOLINGS = {
    "mean": gguf.PoolingType.MEAN,
    "mean_tokens": gguf.PoolingType.MEAN,
    "cls": gguf.PoolingType.CLS,
    "cls_token": gguf.PoolingType.CLS,
}


def _sentence_embedding(writer: gguf.GGUFWriter, config: Json, folder: Path) -> None:
    """As sentence-transformers reads a checkpoint: one that declares no modules takes the mean."""
    listing = folder / "modules.json"
    listed = read_json(listing, list) if listing.exists() else []
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise unsupported(f"an embedding model with a {min(others)} module")
    declared = {"pooling_mode": "mean"}
    if "Pooling" in modules:
        declared = read_json(folder / modules["Pooling"] / "config.json")
    flags = [key for key, on in declared.items() if key.startswith("pooling_mode_") and on]
    modes = " and ".join(flag.removeprefix("pooling_mode_") for flag in flags)
    pooling = str(declared.get("pooling_mode") or modes)
    if pooling not in _POOLINGS:
        raise unsupported(f"an embedding model that pools by {pooling!r}")
    writer.add_pooling_type(_POOLINGS[pooling])
    writer.add_bool(NORMALISE_KEY, "Normalize" in modules)

    encoder = read_optional(folder / "sentence_bert_config.json")
    whole = read_optional(folder / "config_sentence_transformers.json")
    if limit := _max_tokens(encoder, folder):
        writer.add_uint32(MAX_TOKENS_KEY, int(min(limit, config["max_position_embeddings"])))
    if dimensions := whole.get("truncate_dim"):
        writer.add_uint32(DIMENSIONS_KEY, min(dimensions, config["hidden_size"]))
    if encoder.get("do_lower_case"):
        writer.add_bool(LOWERCASE_KEY, True)
    if prompt := (whole.get("prompts") or {}).get(whole.get("default_prompt_name")):
        writer.add_string(PROMPT_KEY, prompt)
        writer.add_bool(SKIP_PROMPT_KEY, not declared.get("include_prompt", True))


def _max_tokens(encoder: Json, folder: Path) -> float | None:
    """Since version 6, sentence-transformers saves its limit with the tokenizer."""
    calls = encoder.get("processing_kwargs") or {}
    limits = (
        calls.get("text", {}).get("max_length"),
        calls.get("common", {}).get("max_length"),
        encoder.get("max_seq_length"),
        read_json(folder / "tokenizer_config.json").get("model_max_length"),
    )
    return next(filter(None, limits), None)


ARCHITECTURES = (
    Architecture(
        gguf.MODEL_ARCH.LLAMA,
        ("llama",),
        (_decoder,),
        rope_types=("default", "llama3"),
        interleaves=True,
    ),
    Architecture(gguf.MODEL_ARCH.QWEN2, ("qwen2",), (_decoder,)),
    Architecture(gguf.MODEL_ARCH.QWEN3, ("qwen3",), (_decoder,)),
    Architecture(
        gguf.MODEL_ARCH.GRANITE,
        ("granite", "granitemoehybrid"),  # Granite 4 has the second type even where it is dense
        (_decoder, _granite),
        assumes={"hidden_act": "silu", "num_local_experts": 0, "position_embedding_type": "rope"},
        interleaves=True,
        aliases={
            "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
            "shared_mlp.output_linear": ("mlp.down_proj",),
        },
    ),
    Architecture(
        gguf.MODEL_ARCH.GEMMA3,
        ("gemma3_text",),
        (_decoder, _gemma3),
        assumes={
            "hidden_activation": "gelu_pytorch_tanh",
            "attn_logit_softcapping": None,
            "use_bidirectional_attention": False,
        },
        layer_types=("full_attention", "sliding_attention"),
        norm_offset=1,
    ),
    Architecture(
        gguf.MODEL_ARCH.BERT,
        ("bert",),
        (_bert, _sentence_embedding),
        assumes={"hidden_act": "gelu", "position_embedding_type": "absolute"},
        needs_8_bits=True,  # at 5, all-MiniLM's vectors fall below a cosine of 0.99
        unused=("position_ids", "pooler."),
    ),
)
