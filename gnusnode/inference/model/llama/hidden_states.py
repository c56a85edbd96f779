"""A pass's hidden states on llama.cpp's own kernels, copied from whichever device has them.

llama.cpp's embeddings mode would score every row, and reserve its graph anew at each switch.
"""

import ctypes
from contextlib import suppress

import llama_cpp
import numpy as np

from gnusnode.inference.model.kernels.library import NoKernels, states_filter
from gnusnode.inference.model.llama.backend import ggml

_Hook = llama_cpp.ggml_backend_sched_eval_callback
ggml.ggml_get_name.restype = ctypes.c_char_p
ggml.ggml_nbytes.restype = ctypes.c_size_t


class StateCopier:
    """Hooks into the context that `params` will make."""

    def __init__(self, params: llama_cpp.llama_context_params, rows: int, width: int) -> None:
        self._states = np.empty((rows, width), np.float32)
        self.begin(wanted=False)
        params.cb_eval = self._hook = _Hook(self._see)
        with suppress(NoKernels):  # without the filter it is only slower
            params.cb_eval = ctypes.cast(states_filter(), _Hook)
            params.cb_eval_user_data = ctypes.cast(self._hook, ctypes.c_void_p)

    def begin(self, *, wanted: bool) -> None:
        self._wanted, self._bytes = wanted, 0

    def address(self, scored: int) -> int | None:
        """None unless the pass gave a state for each scored row."""
        return self._states.ctypes.data if self._bytes == self._states[:scored].nbytes else None

    def _see(self, address: int, asking: bool, _: int | None) -> bool:
        """llama.cpp asks which nodes are wanted, and shows those after each part of a pass."""
        node = ctypes.c_void_p(address)
        if asking:
            return self._wanted and bool(ggml.ggml_get_name(node) == b"result_norm")
        target = ctypes.c_void_p(self._states.ctypes.data + self._bytes)
        size = ggml.ggml_nbytes(node)
        self._bytes += size
        if self._bytes <= self._states.nbytes:
            ggml.ggml_backend_tensor_get(node, target, ctypes.c_size_t(0), ctypes.c_size_t(size))
        return True
