"""The matrix kernel on its own, for the drafters' heads."""

import ctypes

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.kernels.library import Library, NoKernels, load

CACHE_LINE = 64
_BLOCK = 32
_Q8_0 = 8
_Q8_0_BLOCK = np.dtype([("scale", np.float16), ("weights", np.int8, _BLOCK)])


class Matrix:
    """Weights `[out, in]`, kept in 8 bits; in floats where the kernels cannot run."""

    def __init__(self, weights: Floats) -> None:
        self.shape = weights.shape
        self._padding = -self.shape[1] % _BLOCK
        try:
            self._apply = load().matrix_apply
        except NoKernels:
            self._plain: Floats | None = np.array(weights.T, np.float32)
            return
        self._plain = None
        self._packed = pack_floats(load(), np.pad(weights, ((0, 0), (0, self._padding))))
        self.address = self._packed.ctypes.data

    def __matmul__(self, x: Floats) -> Floats:
        """`[in]` gives `[out]`, and `[n, in]` gives `[n, out]`. Runs on the calling thread."""
        lines, columns = self.shape
        if x.shape[-1] != columns:
            raise ValueError(f"Cannot apply a {lines} by {columns} matrix to shape {x.shape}.")
        if self._plain is not None:
            return x @ self._plain
        if self._padding:
            x = np.concatenate([x, np.zeros((*x.shape[:-1], self._padding), x.dtype)], axis=-1)
        out = np.empty((*x.shape[:-1], lines), np.float32)
        if rows := out.size // lines:
            # `.ctypes` would cost more than a small product does.
            target = ctypes.byref(ctypes.c_char.from_buffer(out.data))
            source = x.astype(np.float32, copy=False).tobytes()
            if not self._apply(self.address, source, rows, target):
                raise MemoryError
        return out


def pack(
    library: Library, ggml_type: int, lines: int, columns: int, data: bytes
) -> NDArray[np.uint8]:
    """A tensor in one of ggml's types, as these kernels read it."""
    size = library.matrix_size(ggml_type, lines, columns)
    if not size:
        raise ValueError(f"Cannot pack {lines} by {columns} weights of ggml type {ggml_type}.")
    packed = aligned_bytes(size)
    library.matrix_pack(packed.ctypes.data, ggml_type, lines, columns, data)
    return packed


def pack_floats(library: Library, weights: Floats) -> NDArray[np.uint8]:
    """In 8 bits."""
    lines, columns = weights.shape
    return pack(library, _Q8_0, lines, columns, _quantise(weights).tobytes())


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    room = np.empty(size + CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % CACHE_LINE :][:size]


def _quantise(weights: Floats) -> NDArray[np.void]:
    groups = weights.reshape(-1, _BLOCK)
    scales = np.abs(groups).max(axis=1) / 127
    blocks = np.empty(len(groups), _Q8_0_BLOCK)
    blocks["scale"] = scales
    blocks["weights"] = np.rint(groups / np.where(scales, scales, 1)[:, None])
    return blocks
