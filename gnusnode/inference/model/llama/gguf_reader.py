"""Reads GGUF files: the header through ggml's own reader, and tensors as floats.

The `gguf` package's reader takes seconds over a vocabulary, and never returns from a damaged count.
"""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np
from numpy.typing import ArrayLike

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.llama import backend

_BOOL, _STRING, _ARRAY = 7, 8, 9  # `enum gguf_type`
_SCALARS = {4: ("u32", c_uint32), 5: ("i32", c_int), 6: ("f32", c_float), _BOOL: ("bool", c_bool)}
_MAX_DIMENSIONS = 4
_ROWS_AT_ONCE = 4096  # Dequantising takes several times the memory of its result.


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor lies in its file."""

    shape: tuple[int, ...]  # as numpy has it, with at least two dimensions
    ggml_type: int
    offset: int
    size: int  # in bytes

    def read(self, file: BinaryIO) -> Floats:
        file.seek(self.offset)
        return self.dequantise(file.read(self.size), self.shape[0])

    def dequantise(self, data: bytes, count: int) -> Floats:
        """`count` of its rows, from their bytes."""
        values = np.empty((count, *self.shape[1:]), np.float32)
        try:
            kind = gguf.GGMLQuantizationType(self.ggml_type)
            stored = np.frombuffer(data, np.uint8).reshape(count, self.size // self.shape[0])
            for first in range(0, count, _ROWS_AT_ONCE):
                rows = slice(first, first + _ROWS_AT_ONCE)
                values[rows] = gguf.dequantize(stored[rows], kind).reshape(values[rows].shape)
        except (NotImplementedError, ValueError, ZeroDivisionError) as error:
            raise ModelError(f"Cannot read the weights: {error}.") from None
        return values


@dataclass(frozen=True)
class GgufHeader:
    """A file's metadata and its list of tensors."""

    metadata: dict[str, Any]  # text, 32-bit numbers, bools and lists of them; else None
    tensors: dict[str, TensorInfo]


class OutputLayer:
    """Reads rows of a model's output layer. Heads reuse it, and so need not carry it.

    It does not map the file: the kernels keep their own copy of the layer, and a mapping would
    make all of it resident a second time.
    """

    def __init__(self, path: Path) -> None:
        header = read_header(path)
        tensors, architecture = header.tensors, header.metadata["general.architecture"]
        self.divisor: float = header.metadata.get(f"{architecture}.logit_scale", 1.0)  # of logits
        # A model with tied weights has only the second.
        self._info = tensors.get("output.weight") or tensors["token_embd.weight"]
        self.count, self.width = self._info.shape
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def __call__(self, tokens: ArrayLike) -> Floats:
        start, size = self._info.offset, self._info.size // self.count
        rows = [os.pread(self._file, size, start + size * at) for at in np.asarray(tokens).tolist()]
        return self._info.dequantise(b"".join(rows), len(rows))


class _Params(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("ctx", c_void_p))


def read_header(path: Path) -> GgufHeader:
    with _opened(path) as file:
        keys, tensors = (range(_call(f"get_n_{what}", c_int64, file)) for what in ("kv", "tensors"))
        return GgufHeader(
            dict(_entry(file, c_int64(index)) for index in keys),
            dict(_tensor(file, c_int64(index)) for index in tensors),
        )


def read_vocabulary(path: Path) -> list[str]:
    """Of a model that this package converted. ggml aborts on a file that has none."""
    with _opened(path) as file:
        key = c_int64(_call("find_key", c_int64, file, gguf.Keys.Tokenizer.LIST.encode()))
        tokens = range(_call("get_arr_n", c_size_t, file, key))
        return [_text("get_arr_str", file, key, c_size_t(token)) for token in tokens]


@contextmanager
def _opened(path: Path) -> Iterator[c_void_p]:
    backend.listen()
    file = c_void_p(_call("init_from_file", c_void_p, os.fsencode(path), _Params(no_alloc=True)))
    if not file:
        raise ModelError(f"{path} is damaged, or is not a GGUF file: {backend.cause()}.")
    try:
        yield file
    finally:
        _call("free", None, file)


def _entry(file: c_void_p, index: c_int64) -> tuple[str, Any]:
    key, kind = _text("get_key", file, index), _call("get_kv_type", c_int, file, index)
    if kind == _STRING:
        return key, _text("get_val_str", file, index)
    if kind in _SCALARS:
        suffix, result = _SCALARS[kind]
        return key, _call(f"get_val_{suffix}", result, file, index)
    if kind == _ARRAY and _call("get_arr_type", c_int, file, index) == _BOOL:
        count = _call("get_arr_n", c_size_t, file, index)
        return key, tuple(_call("get_arr_data", POINTER(c_bool), file, index)[:count])
    return key, None


def _tensor(file: c_void_p, index: c_int64) -> tuple[str, TensorInfo]:
    sizes = _call("get_tensor_ne", POINTER(c_int64), file, index)[:_MAX_DIMENSIONS]
    while len(sizes) > 2 and sizes[-1] == 1:
        sizes.pop()
    start = _call("get_data_offset", c_size_t, file)
    return _text("get_tensor_name", file, index), TensorInfo(
        tuple(reversed(sizes)),
        _call("get_tensor_type", c_int, file, index),
        start + _call("get_tensor_offset", c_size_t, file, index),
        _call("get_tensor_size", c_size_t, file, index),
    )


def _text(name: str, *arguments: object) -> str:
    return str(_call(name, c_char_p, *arguments), errors="replace")


def _call(name: str, result: Any, *arguments: object) -> Any:
    function = getattr(backend.ggml, f"gguf_{name}")
    function.restype = result
    return function(*arguments)
