"""The model's output layer, read from its file. Heads reuse it, and so need not carry it."""

import ctypes
import os
import weakref
from functools import cache
from pathlib import Path

import llama_cpp
import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import ArrayLike

from gnusnode.errors import ModelError
from gnusnode.model.forward import Floats

_NAMES = (b"output.weight", b"token_embd.weight")  # a model with tied weights has only the second


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class Embeddings:
    """A reader of rows of the model's output layer.

    It does not map the file: the kernels keep their own copy of the layer, and a mapping would
    make all of it resident a second time.
    """

    def __init__(self, path: Path) -> None:
        self._offset, self._kind, self.width, self.count = _locate(path)
        weights, size = GGML_QUANT_SIZES[self._kind]
        self._row_bytes = self.width // weights * size
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def __call__(self, tokens: ArrayLike) -> Floats:
        size, wanted = self._row_bytes, np.asarray(tokens).tolist()
        data = b"".join(os.pread(self._file, size, self._offset + size * row) for row in wanted)
        stored = np.frombuffer(data, np.uint8).reshape(len(wanted), size)
        try:
            rows: Floats = quants.dequantize(stored, self._kind)
        except NotImplementedError:
            raise ModelError(f"Heads cannot read an output layer of {self._kind.name}.") from None
        return rows


def _locate(path: Path) -> tuple[int, GGMLQuantizationType, int, int]:
    """ggml's reader takes milliseconds where the `gguf` package takes seconds."""
    ggml = _ggml()
    file = ctypes.c_void_p(ggml.gguf_init_from_file(os.fsencode(path), _Options(no_alloc=True)))
    if not file:
        raise ModelError(f"Cannot read the output layer of {path}.")
    try:
        for name in _NAMES:
            index = ctypes.c_int64(ggml.gguf_find_tensor(file, name))
            if index.value >= 0:
                offset = ggml.gguf_get_data_offset(file) + ggml.gguf_get_tensor_offset(file, index)
                width, count = ggml.gguf_get_tensor_ne(file, index)[:2]
                kind = GGMLQuantizationType(ggml.gguf_get_tensor_type(file, index))
                return offset, kind, width, count
    finally:
        ggml.gguf_free(file)
    raise ModelError(f"{path} has no output layer that a head could use.")


@cache
def _ggml() -> ctypes.CDLL:
    # A handle of our own, so that these declarations reach nobody else's calls.
    ggml = ctypes.CDLL(llama_cpp.llama_cpp._lib._name)
    ggml.gguf_init_from_file.restype = ctypes.c_void_p
    ggml.gguf_find_tensor.restype = ctypes.c_int64
    ggml.gguf_get_data_offset.restype = ggml.gguf_get_tensor_offset.restype = ctypes.c_size_t
    ggml.gguf_get_tensor_ne.restype = ctypes.POINTER(ctypes.c_int64)
    return ggml
