"""Python's end of `c/adapter.h`: a LoRA adapter, laid out for the kernels."""

import ctypes
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from gnusnode.model.forward import Floats
from gnusnode.model.kernels.library import Library
from gnusnode.model.kernels.matrix import CACHE_LINE, aligned_bytes, pack_floats
from gnusnode.model.lora import LoraWeights

_STRIP = 16


class _LowRank(ctypes.Structure):
    _fields_ = (("a", ctypes.c_void_p), ("b", ctypes.c_void_p), ("scale", ctypes.c_float))


class Segment(ctypes.Structure):
    """Consecutive rows of a pass that have one adapter."""

    _fields_ = (
        ("changes", ctypes.POINTER(_LowRank)),
        ("weights", ctypes.c_int),
        ("first", ctypes.c_int),
        ("rows", ctypes.c_int),
    )


class PackedAdapter:
    """An adapter's matrices: A in 8 bits and B in 16, in the order of their use."""

    def __init__(self, library: Library, weights: LoraWeights, indices: Mapping[str, int]) -> None:
        """`indices` has the plan's index of each weight that the adapter changes."""
        names = sorted(indices, key=indices.__getitem__)
        pairs = [weights.tensors[name] for name in names]
        parts = [part for a, b in pairs for part in (pack_floats(library, a), _strips(b))]
        # One block, which is large enough for numpy to ask for huge pages.
        self._memory = aligned_bytes(sum(map(len, parts)))
        np.concatenate(parts, out=self._memory)
        starts = (np.cumsum([0, *map(len, parts[:-1])]) + self._memory.ctypes.data).tolist()
        self._changes = (_LowRank * (indices[names[-1]] + 1))()
        for name, a, b in zip(names, starts[::2], starts[1::2], strict=True):
            self._changes[indices[name]] = _LowRank(a, b, weights.scale(name))

    def segment(self, first: int, rows: int) -> Segment:
        return Segment(self._changes, len(self._changes), first, rows)


def _strips(b: Floats) -> NDArray[np.uint8]:
    """In whole cache lines."""
    padded = np.pad(b.astype(np.float16), ((0, -len(b) % _STRIP), (0, 0)))
    data = padded.reshape(-1, _STRIP, b.shape[1]).transpose(0, 2, 1).flatten().view(np.uint8)
    return np.pad(data, (0, -len(data) % CACHE_LINE))
