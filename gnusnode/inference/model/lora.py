"""LoRA adapters, and the GGUF files that llama.cpp keeps them in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

from gnusnode.base.errors import ModelError, explained
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.llama.gguf_reader import GgufHeader, read_header

MAX_RANK = 256  # `MAX_LORA_RANK` in kernels/c/adapter.h
_ARCHITECTURE, _TYPE = gguf.Keys.General.ARCHITECTURE, gguf.Keys.General.TYPE
_KIND, _ALPHA = gguf.Keys.Adapter.TYPE, gguf.Keys.Adapter.LORA_ALPHA
_INVOCATION = "adapter.alora.invocation_tokens"
_SUFFIXES = (".lora_a", ".lora_b")
_LARGEST = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class LoraWeights:
    """A LoRA adapter, in GGUF's names and layout: each weight gains `alpha / rank * b @ a`."""

    architecture: str
    alpha: float  # 0 means a scale of 1, as in llama.cpp
    tensors: Mapping[str, tuple[Floats, Floats]]  # by weight: a [rank, in] and b [out, rank]

    def scale(self, name: str) -> float:
        return self.alpha / len(self.tensors[name][0]) if self.alpha else 1.0


def write_lora(path: Path, weights: LoraWeights, metadata: Mapping[str, str]) -> None:
    """In half precision. Equal arguments give equal bytes. Empty metadata values are left out."""
    _check(weights, metadata, "The adapter")
    writer = gguf.GGUFWriter(path, weights.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(_KIND, "lora")
    writer.add_float32(_ALPHA, weights.alpha)
    for key, value in sorted(metadata.items()):
        writer.add_string(key, value)
    for name, pair in sorted(weights.tensors.items()):
        for suffix, matrix in zip(_SUFFIXES, pair, strict=True):
            writer.add_tensor(name + suffix, np.ascontiguousarray(matrix, np.float16))
    with explained(f"Cannot write {path}", ModelError):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def read_lora(path: Path) -> tuple[LoraWeights, dict[str, str]]:
    """The weights as float32, and the text values that `write_lora` was given."""
    with explained(f"Cannot read {path}", ModelError), path.open("rb") as file:
        header = _read_lora_header(path)
        with np.errstate(all="ignore"):  # `_check` names what is infinite
            read = {name: info.read(file) for name, info in header.tensors.items()}
    names = dict.fromkeys(name.rpartition(".")[0] for name in header.tensors)
    if odd := sorted({name + end for name in names for end in _SUFFIXES} ^ header.tensors.keys()):
        stray = next((name for name in odd if name in header.tensors), None)
        fault = f"has {stray}, which is no LoRA matrix" if stray else f"lacks {odd[0]}"
        raise ModelError(f"{path} {fault}.")
    weights = LoraWeights(
        str(header.metadata[_ARCHITECTURE]),
        float(header.metadata.get(_ALPHA) or 0),
        {name: (read[name + _SUFFIXES[0]], read[name + _SUFFIXES[1]]) for name in names},
    )
    metadata = _own_metadata(header)
    _check(weights, metadata, str(path))
    return weights, metadata


def check_fit(weights: LoraWeights, model: GgufHeader, what: str) -> None:
    """Raises `ModelError`, which calls the adapter `what`, unless it fits this model's shapes."""
    if (architecture := model.metadata.get(_ARCHITECTURE)) != weights.architecture:
        raise ModelError(f"{what} is for a {weights.architecture} model, not a {architecture} one.")
    for name, (a, b) in weights.tensors.items():
        if name not in model.tensors:
            raise ModelError(f"{what} is for another model: this one has no {name}.")
        if (shape := model.tensors[name].shape) != (len(b), a.shape[1]):
            raise ModelError(
                f"{what} is for another model: its {name} is {len(b)} by {a.shape[1]}, "
                f"and this one's is {' by '.join(map(str, shape))}."
            )


def _own_metadata(header: GgufHeader) -> dict[str, str]:
    return {
        key: value
        for key, value in header.metadata.items()
        if isinstance(value, str) and key not in (_ARCHITECTURE, _TYPE, _KIND)
    }


def _read_lora_header(path: Path) -> GgufHeader:
    size, header = path.stat().st_size, read_header(path)
    values = header.metadata
    if (values.get(_TYPE), values.get(_KIND)) != (gguf.GGUFType.ADAPTER, "lora"):
        raise ModelError(f"{path} is a GGUF file, but not a LoRA adapter.")
    for key, kind, default in (_ARCHITECTURE, str, None), (_ALPHA, float, 0.0):
        if not isinstance(values.get(key, default), kind):
            raise ModelError(f"{path} is damaged: its {key} is missing or of the wrong type.")
    if _INVOCATION in values:
        raise ModelError(f"{path} is an activated LoRA. Only plain ones are served.")
    if any(info.offset + info.size > size for info in header.tensors.values()):
        raise ModelError(f"{path} is damaged: it ends before its weights do.")
    return header


def _check(weights: LoraWeights, metadata: Mapping[str, str], what: str) -> None:
    if not weights.tensors and not any(key.startswith("gnusnode.") for key in metadata):
        raise ModelError(f"{what} has no weights.")
    if not math.isfinite(weights.alpha):
        raise ModelError(f"{what} has an alpha of {weights.alpha}.")
    for name, (a, b) in weights.tensors.items():
        if name == "token_embd.weight":
            raise ModelError(f"{what} changes {name}. Only linear layers can be adapted.")
        if (a.ndim, b.ndim) != (2, 2) or len(a) != b.shape[1] or not (a.size and b.size):
            raise ModelError(
                f"{what} has matrices of {a.shape} and {b.shape} for {name}, "
                "not (rank, inputs) and (outputs, rank)."
            )
        if len(a) > MAX_RANK:
            raise ModelError(f"{what} has rank {len(a)} for {name}, and the limit is {MAX_RANK}.")
        if not (np.abs(a).max() <= _LARGEST and np.abs(b).max() <= _LARGEST):
            raise ModelError(f"{what} has weights for {name} that are huge or are not numbers.")
