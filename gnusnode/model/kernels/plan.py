"""Python's end of `c/plan.h`: the kernels' share of one context's graph."""

import ctypes
from collections.abc import Iterable
from typing import Any

import llama_cpp
from llama_cpp._ggml import libggml

from gnusnode.model.kernels.adapter import Segment
from gnusnode.model.kernels.library import NoKernels, load

LLAMA_VERSION = "0.3.38"  # the one whose ABI c/ggml_abi.h describes


class _Adapters(ctypes.Structure):
    _fields_ = (("segments", ctypes.POINTER(Segment)), ("count", ctypes.c_int))


class PlanState(ctypes.Structure):
    """`Shared` in c/plan.h: the part of a plan that Python reads and writes."""

    _fields_ = (
        ("logits", ctypes.c_void_p),
        ("rows", ctypes.c_int),
        ("live_rows", ctypes.c_int),
        ("scored", ctypes.c_int),
        ("live_scored", ctypes.c_int),
        ("first_scored", ctypes.c_int),
        ("masks", ctypes.POINTER(ctypes.c_char_p)),
        ("by_row", _Adapters),
        ("by_scored", _Adapters),
        ("adapted_scored", ctypes.c_int),
        ("hidden", ctypes.c_void_p),
        ("packed", ctypes.c_size_t),
        ("declined", ctypes.c_int),
    )


def check(kernels: str) -> None:
    """Raises `NoKernels` unless a plan can be made."""
    load(kernels)
    if llama_cpp.__version__ != LLAMA_VERSION:
        raise NoKernels(f"they need llama-cpp-python {LLAMA_VERSION}, not {llama_cpp.__version__}")
    # A BLAS back end would split the graph, and run its parts before the hook has seen the rest.
    llama_cpp.llama_backend_init()
    find_backend = libggml.ggml_backend_reg_by_name
    find_backend.restype = ctypes.c_void_p
    if find_backend(b"BLAS"):
        raise NoKernels("llama.cpp was built with BLAS")


class KernelPlan:
    """Our kernels, hooked into one llama.cpp context."""

    def __init__(
        self, params: llama_cpp.llama_context_params, weight_bytes: int, kernels: str
    ) -> None:
        """Hook into the context that `params` will make. Its model must be memory-mapped."""
        self.library = load(kernels)
        mapped = llama_cpp.llama_supports_mmap()
        self._plan = self.library.plan_new(
            params.n_ubatch, params.n_ctx, params.n_threads, weight_bytes, mapped
        )
        if not self._plan:
            raise NoKernels("there is not enough memory for them")
        self.shared = PlanState.from_address(self._plan)
        callback: Any = type(params.cb_eval)
        params.cb_eval = ctypes.cast(self.library.plan_hook, callback)
        params.cb_eval_user_data = self._plan

    @property
    def covers_all(self) -> bool:
        """Whether a pass has run, and left llama.cpp no matrix product and no attention."""
        return bool(self.shared.packed and not self.shared.declined)

    def weight_indices(self, names: Iterable[str]) -> dict[str, int] | None:
        """None unless the kernels multiply all of these. A pass with a scored row must have run."""
        find = self.library.plan_weight_index
        indices = {name: find(self._plan, name.encode()) for name in names}
        return indices if min(indices.values()) >= 0 else None

    def adapt(self, by_row: list[Segment], by_scored: list[Segment], scored: int) -> None:
        """Set the adapters of the next pass's rows, and of those among them that are scored."""
        shared = self.shared  # ctypes keeps alive what it points to
        shared.by_row, shared.by_scored = (
            _Adapters((Segment * len(segments))(*segments), len(segments))
            for segments in (by_row, by_scored)
        )
        shared.adapted_scored = scored

    def spare(self, first_scored: int, masks: list[bytes | None]) -> None:
        """Say what the next pass need not compute. `masks` has one for each scored row."""
        self.shared.first_scored = first_scored
        self.shared.masks = (ctypes.c_char_p * len(masks))(*masks) if any(masks) else None

    def close(self) -> None:
        self.library.plan_free(self._plan)
