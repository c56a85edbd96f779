"""Python's end of `c/plan.h` and `c/adapter.h`: the kernels' share of one context's graph."""

import ctypes
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.model.forward import MAX_RANKED, Floats, LogitSearch, Tokens
from gnusnode.inference.model.kernels.library import Library, NoKernels, load
from gnusnode.inference.model.kernels.matrix import CACHE_LINE, aligned_bytes, pack_floats
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.lora import LoraWeights

LLAMA_VERSION = "0.3.38"  # the one whose ABI c/ggml_abi.h describes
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


class _Adapters(ctypes.Structure):
    _fields_ = (("segments", ctypes.POINTER(Segment)), ("count", ctypes.c_int))


class _Query(ctypes.Structure):
    _fields_ = (
        ("count", ctypes.c_int),
        ("margin", ctypes.c_float),
        ("unranked", ctypes.c_char_p),
        ("unranked_count", ctypes.c_int),
        ("tokens", ctypes.c_void_p),
        ("logits", ctypes.c_void_p),
    )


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
        ("may_bound", ctypes.c_uint64),
        ("bounded", ctypes.c_uint64),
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
    backend.start()
    if backend.ggml.ggml_backend_reg_by_name(b"BLAS"):
        raise NoKernels("llama.cpp was built with BLAS")


class KernelPlan:
    """Our kernels, hooked into one llama.cpp context."""

    def __init__(
        self,
        params: llama_cpp.llama_context_params,
        weight_bytes: int,
        vocab_size: int,
        kernels: str,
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
        self._found = np.empty(vocab_size, np.intp), np.empty(vocab_size, np.float32)
        self._found_at = [array.ctypes.data for array in self._found]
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

    def spare(self, first_scored: int, masks: list[bytes | None], searched: list[bool]) -> None:
        """Say what the next pass need not compute. The lists have an entry for each scored row."""
        self.shared.first_scored = first_scored
        self.shared.masks = (ctypes.c_char_p * len(masks))(*masks) if any(masks) else None
        self.shared.may_bound = sum(flag << line for line, flag in enumerate(searched))

    def searches(self) -> dict[int, LogitSearch]:
        """For the scored rows that the latest pass has only bounded."""
        bounded = self.shared.bounded
        lines = [line for line in range(bounded.bit_length()) if bounded >> line & 1]
        return {line: partial(self._search, line) for line in lines}

    def _search(
        self, line: int, count: int, margin: float, unranked: Collection[int]
    ) -> tuple[Tokens, Floats]:
        if not 1 <= count <= MAX_RANKED:
            raise ValueError(f"A search ranks 1 to {MAX_RANKED} tokens, not {count}.")
        listed = np.array(sorted(unranked), np.intp).tobytes()
        query = _Query(count, margin, listed, len(unranked), *self._found_at)
        found = self.library.plan_search(self._plan, line, ctypes.byref(query))
        tokens, logits = self._found
        order = tokens[:found].argsort()
        return tokens[order], logits[order]

    def close(self) -> None:
        self.library.plan_free(self._plan)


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
