"""Python's end of `c/head.h`: a causal head's guess in one call to the kernels."""

import ctypes
from collections.abc import Mapping
from ctypes import c_float, c_int, c_int32, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.drafters.heads.architecture import BEST, MAX_WIDTH, WINDOW, HeadShape
from gnusnode.inference.drafters.heads.recent_answers import Ints
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.kernels.library import load
from gnusnode.inference.model.kernels.matrix import Matrix

_MATRICES = (
    *("state", "cue", "first.up", "first.down", "glance.query", "glance.value"),
    *("second.up", "second.down", "answer", "words"),
)
_TABLES = (
    *("hidden.mean", "hidden.scale", "age.gain", "age.bias"),
    *("glance.clues", "answer.clues", "answer.bias", "shortlist", "slots"),
)


class NativeHead(ctypes.Structure):
    """A head's weights, as the C kernel sees them. The arrays that it is given must outlive it."""

    _fields_ = (
        ("sizes", c_int * 4),
        ("matrices", c_void_p * len(_MATRICES)),
        ("tables", c_void_p * len(_TABLES)),
    )

    def __init__(
        self, shape: HeadShape, matrices: Mapping[str, Matrix], tables: Mapping[str, NDArray[Any]]
    ) -> None:
        """Raises `NoKernels`."""
        load()
        super().__init__(
            (shape.hidden, shape.rank, shape.width, shape.shortlist),
            tuple(matrices[name].address for name in _MATRICES),
            tuple(tables[name].ctypes.data for name in _TABLES),
        )


class NativeHeadSession(ctypes.Structure):
    """The C kernel's state for one request. It points into the text, and sees later writes."""

    _fields_ = (
        ("arrays", c_void_p * 4),
        ("best", c_int32 * BEST),
        ("shares", c_float * BEST),
        ("state", c_float * MAX_WIDTH),
    )

    def __init__(self, head: NativeHead, tokens: Ints, vectors: Floats) -> None:
        self._listed: int = head.sizes[3]
        self._probabilities = np.empty(self._listed + WINDOW + 1, np.float32)
        arrays = (each.ctypes.data for each in (tokens, vectors, self._probabilities))
        super().__init__((ctypes.addressof(head), *arrays))
        self._guess, self._address = load().head_guess, ctypes.addressof(self)

    def guess(
        self, hidden: Floats | None, age: int, first: int, window: int, answered: int
    ) -> list[tuple[int, float]]:
        """The likeliest tokens, with their probabilities."""
        state = None if hidden is None else hidden.astype(np.float32, copy=False).tobytes()
        self._guess(self._address, state, age, first, window, answered)
        return [pair for pair in zip(self.best[:], self.shares[:], strict=True) if pair[0] >= 0]

    def probabilities(self, window: int) -> Floats:
        return self._probabilities[: self._listed + window + 1]
