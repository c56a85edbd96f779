"""The served GGUF file as a frozen transformers model, so that training needs no other download."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import torch
import transformers

from gnusnode.base.constants import MB, Json
from gnusnode.base.errors import ModelError
from gnusnode.inference.model.files.architectures import ARCHITECTURES, Architecture, Layout
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.llama.gguf_reader import GgufHeader, TensorInfo, read_header
from gnusnode.inference.model.llama.threads import usable_memory

_OVERHEAD = 1500 * MB  # the libraries, the activations and the adapter
_ROPE_FACTORS, _OUTPUT, _EMBEDDINGS = "rope_freqs.weight", "output.weight", "token_embd.weight"
TEACHABLE = {row.name: row for row in ARCHITECTURES if row.gguf != gguf.MODEL_ARCH.BERT}


@dataclass(frozen=True)
class BaseModel:
    """A decoder, and the output layer that turns its hidden states into logits."""

    decoder: Any  # a transformers model without a head
    output: torch.Tensor  # [vocabulary, width]
    logit_scale: float
    layout: Layout


def load_base_model(
    path: Path, device: torch.device, dtype: torch.dtype = torch.float32
) -> BaseModel:
    """With the values that the engine computes with, rounded to `dtype`. Raises `ModelError`."""
    header = read_header(path)
    architecture = _architecture(header)
    facts = _facts(header, architecture)
    config = transformers.AutoConfig.for_model(architecture.model_types[0], **facts)
    layout = Layout(
        architecture,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    with torch.device("meta"):
        decoder_class: Any = transformers.MODEL_MAPPING[type(config)]
        decoder = decoder_class(config)
    with path.open("rb") as file:
        reader = _TensorReader(file, header.tensors)
        weights = {
            key: reader.weight(key, layout).to(device, dtype) for key in decoder.state_dict()
        }
        decoder.load_state_dict(weights, assign=True)
        _make_buffers(decoder, reader)
        output = weights["embed_tokens.weight"]
        if _OUTPUT in header.tensors:
            output = torch.from_numpy(reader.take(_OUTPUT)).to(device, dtype)
    if reader.unread:
        raise _unteachable(f"a model with the tensor {min(reader.unread)}")
    decoder = decoder.to(device).requires_grad_(False)
    return BaseModel(decoder, output, 1 / facts.get("logits_scaling", 1), layout)


def check_teachable(header: GgufHeader) -> None:
    """Raises `ModelError` for a kind of model that cannot be taught, or one too large to be."""
    _architecture(header)
    needed = _OVERHEAD + 4 * sum(math.prod(info.shape) for info in header.tensors.values())
    if needed > (memory := usable_memory()):
        raise ModelError(
            f"An adapter for this model takes about {needed / 1e9:.1f} GB of memory, and there "
            f"are {memory / 1e9:.1f}. Teach on a larger machine, and copy the result with "
            "`gnusnode specialist export` and `import`."
        )


def _architecture(header: GgufHeader) -> Architecture:
    name = header.metadata.get("general.architecture")
    if name not in TEACHABLE:
        raise _unteachable(f"a {name} model")
    for key in "rope.scaling.type", "expert_count", "final_logit_softcapping":
        if header.metadata.get(f"{name}.{key}") not in (None, 0, "none"):
            raise _unteachable(f"a model with {key}")
    return TEACHABLE[name]


def _unteachable(what: str) -> ModelError:
    return ModelError(
        f"Cannot teach {what}. Teaching takes dense models of these architectures: "
        f"{', '.join(TEACHABLE)}. An adapter made elsewhere can be added with "
        "`gnusnode specialist import`."
    )


def _facts(header: GgufHeader, architecture: Architecture) -> Json:
    """What `config.json` would say."""
    own = {
        key.removeprefix(f"{architecture.name}."): value for key, value in header.metadata.items()
    }
    width, heads = own["embedding_length"], own["attention.head_count"]
    head_size = own.get("attention.key_length", width // heads)
    facts = {
        "vocab_size": header.tensors[_EMBEDDINGS].shape[0],
        "hidden_size": width,
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(own.get("rope.freq_base", 10_000.0)),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "use_cache": False,
    } | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])
    if architecture.gguf == gguf.MODEL_ARCH.GRANITE:
        return facts | _granite(own, head_size)
    if architecture.gguf == gguf.MODEL_ARCH.GEMMA3:
        return facts | _gemma3(own, facts)
    return facts


def _granite(own: Json, head_size: int) -> Json:
    return {
        "attention_multiplier": own.get("attention.scale") or head_size**-0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own["logit_scale"],
    }


def _gemma3(own: Json, facts: Json) -> Json:
    sliding = own.get("attention.sliding_window_pattern", 6)
    if isinstance(sliding, int):  # The last layer of each run of so many sees everything.
        sliding = [(layer + 1) % sliding != 0 for layer in range(own["block_count"])]
    return {
        "query_pre_attn_scalar": facts["head_dim"],
        "sliding_window": own["attention.sliding_window"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in sliding],
        "rope_parameters": {
            "full_attention": facts["rope_parameters"],
            "sliding_attention": _rope(own.get("rope.freq_base_swa", 10_000.0)),
        },
    }


def _rope(base: float) -> Json:
    return {"rope_type": "default", "rope_theta": base}


class _TensorReader:
    """A reader of dequantised tensors that knows which ones nobody has asked for."""

    def __init__(self, file: BinaryIO, tensors: Mapping[str, TensorInfo]) -> None:
        self.unread = dict(tensors)
        self._file = file

    def weight(self, key: str, layout: Layout) -> torch.Tensor:
        """The tensor that transformers calls `key`."""
        (place,) = layout.placements(f"model.{key}")
        if place.name not in self.unread:
            raise _unteachable(f"a model without the tensor {place.name}")
        values = place.restore(self.take(place.name))
        if place.name.endswith("norm.weight"):
            values -= layout.architecture.norm_offset
        return torch.from_numpy(values)

    def take(self, name: str) -> Floats:
        values = self.unread.pop(name).read(self._file)
        return values[0] if len(values) == 1 else values


def _make_buffers(decoder: Any, reader: _TensorReader) -> None:
    """A model that was built without memory lacks the constants that it computes for itself."""
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config)
    if _ROPE_FACTORS in reader.unread:
        decoder.rotary_emb.inv_freq /= torch.from_numpy(reader.take(_ROPE_FACTORS))
    if hasattr(decoder.embed_tokens, "embed_scale"):
        decoder.embed_tokens.embed_scale = torch.tensor(decoder.config.hidden_size**0.5)
