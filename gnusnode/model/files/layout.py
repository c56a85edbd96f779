"""Which GGUF tensors hold a transformers tensor, and in what order of rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from gnusnode.model.files.architectures import Architecture

Array = NDArray[Any]


@dataclass(frozen=True)
class Placement:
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

    def placements(self, key: str) -> list[Placement]:
        """For a key such as `model.layers.0.self_attn.q_proj.weight`; none if it is unknown."""
        keys = [key]
        for module, known_as in self.architecture.aliases.items():
            if f".{module}." in key:
                keys = [key.replace(module, alias) for alias in known_as]
        names = [self._names.get_name(each, try_suffixes=(".weight", ".bias")) for each in keys]
        return [
            Placement(name, part, len(names), self._rotary.get(name.split(".")[-2], 0))
            for part, name in enumerate(names)
            if name
        ]

    def to_gguf(self, key: str, whole: Array) -> dict[str, Array]:
        return {place.name: place.take(whole) for place in self.placements(key)}

    def from_gguf(self, key: str, tensors: Mapping[str, Array]) -> Array:
        """The transformers tensor `key`, from the GGUF tensors that hold it."""
        parts = [place.restore(tensors[place.name]) for place in self.placements(key)]
        return np.concatenate(parts)
