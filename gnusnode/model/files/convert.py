"""Turn a transformers checkpoint into a GGUF file, one tensor at a time and without torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gnusnode.constants import Json
from gnusnode.errors import ModelError
from gnusnode.model.files.precisions import Recipe, TensorType
from gnusnode.model.files.quantise import BLOCK, quantise
from gnusnode.model.progress import Progress, unreported

_ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp's name for each way of splitting text into words.
_PRE_TOKENIZERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_QWEN2_WORDS, "ByteLevel"): "qwen2",
}
_WEIGHTS_AT_ONCE = 50_000
_open_shard: Callable[[Path, str], Any] = safe_open


@dataclass(frozen=True)
class _Tensor:
    shard: Path
    key: str
    name: str  # in the GGUF file
    shape: tuple[int, ...]
    kind: TensorType | None  # vectors stay float32
    rotary_heads: int  # heads whose rows must be interleaved; else 0


def convert(folder: Path, target: Path, recipe: Recipe, progress: Progress = unreported) -> None:
    """Write `target`. Equal checkpoints and recipes give equal bytes, wherever the folder is."""
    config = read_config(folder)
    writer = gguf.GGUFWriter(target, config["model_type"])
    try:
        _describe_network(writer, config)
        _describe_tokenizer(writer, folder, config)
        _write_tensors(writer, _plan(folder, config, recipe), progress)
    except KeyError as error:
        raise ModelError(f"The checkpoint in {folder} does not define {error}.") from None
    except (SafetensorError, ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"The checkpoint in {folder} is damaged: {error}") from None
    finally:
        writer.close()


def read_config(folder: Path) -> Json:
    """The checkpoint's `config.json`, if it describes an architecture that can be converted."""
    config = _read_json(folder / "config.json")
    if str(config.get("model_type")) not in _ARCHITECTURES:
        raise _unsupported(f"a model of type {config.get('model_type')!r}")
    for feature in ("rope_scaling", "quantization_config", "use_sliding_window"):
        if config.get(feature):
            raise _unsupported(f"a model with {feature}")
    if (config.get("rope_parameters") or {}).get("rope_type", "default") != "default":
        raise _unsupported("a model with rope_scaling")
    return config


def _unsupported(what: str) -> ModelError:
    return ModelError(
        f"Cannot convert {what}. Name a GGUF file or a GGUF repository of it instead."
    )


def _read_json(path: Path) -> Json:
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ModelError(f"{path} is not JSON: {error}.") from None
    if not isinstance(contents, dict):
        raise ModelError(f"{path} does not hold a JSON object.")
    return contents


def _describe_network(writer: gguf.GGUFWriter, config: Json) -> None:
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base((config.get("rope_parameters") or config).get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def _describe_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    tokenizer = _read_json(folder / "tokenizer.json")
    options = _read_json(folder / "tokenizer_config.json")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(tokenizer))
    texts, types = _vocabulary(tokenizer, config["vocab_size"])
    writer.add_token_list(texts)
    writer.add_token_types(types)
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    for role, add in ("bos", writer.add_bos_token_id), ("eos", writer.add_eos_token_id):
        if token := options.get(f"{role}_token"):
            add(texts.index(token if isinstance(token, str) else token["content"]))
        elif isinstance(config.get(f"{role}_token_id"), int):
            add(config[f"{role}_token_id"])
    writer.add_add_bos_token(bool(options.get("add_bos_token")))
    if (template := folder / "chat_template.jinja").exists():
        writer.add_chat_template(template.read_text(encoding="utf-8"))
    elif options.get("chat_template"):
        writer.add_chat_template(options["chat_template"])


def _pre_tokenizer(tokenizer: Json) -> str:
    whole = tokenizer.get("pre_tokenizer") or {}
    steps = whole.get("pretokenizers", [whole])
    shape = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if tokenizer["model"].get("type") != "BPE" or shape not in _PRE_TOKENIZERS:
        raise _unsupported("this kind of tokenizer")
    return _PRE_TOKENIZERS[shape]


def _vocabulary(tokenizer: Json, size: int) -> tuple[list[str], list[gguf.TokenType]]:
    kinds = gguf.TokenType
    known = {token: (text, kinds.NORMAL) for text, token in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens", ()):
        kind = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
        known[added["id"]] = added["content"], kind
    tokens = [known.get(token, (f"[PAD{token}]", kinds.UNUSED)) for token in range(size)]
    return [text for text, _ in tokens], [kind for _, kind in tokens]


def _plan(folder: Path, config: Json, recipe: Recipe) -> list[_Tensor]:
    architecture = _ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotary = {"q_proj": heads, "k_proj": config.get("num_key_value_heads") or heads}
    tensors = []
    for shard in folder.glob("model*.safetensors"):
        with _open_shard(shard, "np") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            if key.endswith(".inv_freq"):  # llama.cpp computes these itself
                continue
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise _unsupported(f"the tensor {key}")
            kind = recipe.type_of(name) if shape[-1] % BLOCK == 0 else "F16"
            turned = rotary.get(key.split(".")[-2], 0) if config["model_type"] == "llama" else 0
            tensors.append(_Tensor(shard, key, name, shape, kind if shape[1:] else None, turned))
    if not tensors:
        raise ModelError(f"{folder} holds no model*.safetensors file with weights.")
    return sorted(tensors, key=lambda tensor: tensor.name)


def _write_tensors(writer: gguf.GGUFWriter, tensors: list[_Tensor], progress: Progress) -> None:
    sizes = []
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType[tensor.kind or "F32"]
        weights_a_block, bytes_a_block = gguf.GGML_QUANT_SIZES[kind]
        sizes.append(prod(tensor.shape) // weights_a_block * bytes_a_block)
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[-1], kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for index, tensor in enumerate(tensors):
        writer.write_tensor_data(_stored_form(tensor))
        progress("Converting", sum(sizes[: index + 1]), sum(sizes))


def _stored_form(tensor: _Tensor) -> NDArray[Any]:
    # Opened for each tensor, so that the pages of those before it do not stay in memory.
    with _open_shard(tensor.shard, "np") as file:
        weights: NDArray[Any] = file.get_tensor(tensor.key)
    if tensor.rotary_heads:
        # transformers rotates a head's first half with its second; llama.cpp rotates neighbours.
        halves = weights.reshape(tensor.rotary_heads, 2, -1, *tensor.shape[1:])
        weights = halves.swapaxes(1, 2).reshape(tensor.shape)
    if tensor.kind is None:
        return weights.astype(np.float32)
    step = max(1, _WEIGHTS_AT_ONCE // tensor.shape[1])
    pieces = (weights[row : row + step] for row in range(0, len(weights), step))
    return np.concatenate([quantise(piece.astype(np.float32), tensor.kind) for piece in pieces])
