"""llama.cpp's model and context. One thread uses it at a time."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from gnusnode.base.constants import MB
from gnusnode.base.errors import ModelError
from gnusnode.inference.model.forward import Adapter, CacheFull, Floats, PassOutput, Row
from gnusnode.inference.model.kernels.plan import KernelPlan
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.adapters import LoadedAdapters
from gnusnode.inference.model.llama.batch import LlamaBatch
from gnusnode.inference.model.llama.gguf_reader import read_header
from gnusnode.inference.model.llama.hidden_states import StateCopier
from gnusnode.inference.model.llama.mapped_file import MappedFile
from gnusnode.inference.model.llama.threads import default_threads
from gnusnode.inference.model.settings import ModelSettings

MAX_STATES_MB = 200  # of all the sequences of a recurrent model, unless two take more
_CELL_STEP = 256  # llama.cpp rounds its cache up to this
_STOCK_ROWS = 48  # from 64 rows on, llama.cpp's attention takes a kernel that rounds differently
# llama.cpp takes a millisecond to rebuild its graph whenever a pass has another shape, so small
# passes are padded to one shape. Primes, which no other dimension of a model is likely to equal.
_PADDED_ROWS, _PADDED_SCORED = 37, 19


class LlamaContext:
    """A loaded model and its KV cache. `open_context` makes one, and runs its self-test."""

    max_rows = 128  # in a pass
    max_scored = 64
    exact = False  # whether the self-test found that logits ignore the size of the pass
    fallback: str | None = None  # why our kernels do not run

    def __init__(self, path: Path, settings: ModelSettings, sequences: int, *, ours: bool) -> None:
        if not 1 <= sequences <= self.max_rows:
            raise ValueError(f"A context holds 1 to {self.max_rows} sequences, not {sequences}.")
        self._path = path
        self.threads = settings.threads or default_threads()
        self.on_gpu = bool(settings.gpu_layers and backend.gpu())
        self.plan: KernelPlan | None = None
        self._batch = LlamaBatch(self.max_rows, sequences)
        self._open = False
        with ExitStack() as owned:
            self.file = MappedFile(path)
            owned.callback(self.file.close)
            self._load(path, settings, ours, owned)
            self._start(sequences, settings.kernels if ours else None, owned)
            self.header = read_header(path)
            self._adapters = LoadedAdapters(
                self._model, self.header, self.plan, rows_in_order=self.can_rewind
            )
            self._owned = owned.pop_all()
        self._open = True

    def _load(self, path: Path, settings: ModelSettings, ours: bool, owned: ExitStack) -> None:
        params = backend.model_params(settings.gpu_layers)
        if ours:  # the plan packs the weights its own way, and lets the file's pages go
            params.use_extra_bufts, params.load_mode = False, llama_cpp.LLAMA_LOAD_MODE_MMAP
        model = backend.load_weights(path, params, owned)
        vocab = llama_cpp.llama_model_get_vocab(model)
        if not vocab or llama_cpp.llama_model_has_encoder(model):
            raise ModelError(f"Cannot use {path}: it is not a decoder-only language model.")
        self._model, self.vocab = model, vocab
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(vocab)
        self.hidden_size = llama_cpp.llama_model_n_embd(model)
        trained = llama_cpp.llama_model_n_ctx_train(model)
        self.context = min(settings.context, trained or settings.context)
        self.can_rewind = not (
            llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model)
        )
        self.window = llama_cpp.llama_model_n_swa(model)  # of sliding attention; 0 for none

    def _start(self, sequences: int, ours: str | None, owned: ExitStack) -> None:
        params = self._params = llama_cpp.llama_context_default_params()
        params.n_ctx = -(-self.context // _CELL_STEP) * _CELL_STEP
        params.kv_unified = True
        params.n_batch = params.n_ubatch = self.max_rows
        params.n_threads = params.n_threads_batch = self.threads
        params.pooling_type = llama_cpp.LLAMA_POOLING_TYPE_NONE
        params.no_perf = True
        if not self.on_gpu:  # the other kind rounds one row differently from several
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        if not self.on_gpu and not ours:
            params.n_ubatch = _STOCK_ROWS
        if ours:
            weight_bytes = llama_cpp.llama_model_size(self._model)
            self.plan = KernelPlan(params, weight_bytes, self.vocab_size, ours)
            owned.callback(self.plan.close)
            self.release_file()
        else:
            self._states = StateCopier(params, self.max_scored, self.hidden_size)
        owned.callback(self._free_context)
        self._most_sequences = sequences
        if self.can_rewind:  # this sizes the buffer of logits too, which then never has to move
            self._spare_sequence = max(sequences, self.max_scored)
            self._make_context(self._spare_sequence + 1)
            self.sequences = sequences
        else:
            affordable = MAX_STATES_MB * MB // self._state_size()
            self._most_sequences = min(sequences, max(affordable, 2))
            self.resize(sequences)
        if self.plan and self.can_rewind:  # llama.cpp runs a recurrent model's pass in parts
            logits = llama_cpp.llama_get_logits(self._context)
            self.plan.shared.logits = ctypes.cast(logits, ctypes.c_void_p)
            self.plan.library.release_pages(logits, 4 * self.max_scored * self.vocab_size)

    def release_file(self) -> None:
        """llama.cpp reads the whole file in. Our kernels read each weight once, to pack it."""
        if self.plan:
            for address, size in self.file.ranges():
                self.plan.library.release_pages(address, size)

    def _state_size(self) -> int:
        """The bytes of a sequence's recurrent state. llama.cpp tells only of one that is in use."""
        self._make_context(1)
        self._decode(self._batch.fill([Row(0, 0, (0,), True)]))
        recurrent = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        return max(llama_cpp.llama_state_seq_get_size_ext(self._context, 0, recurrent), 1)

    def _make_context(self, sequences: int) -> None:
        self._free_context()
        self.sequences = self._params.n_seq_max = sequences
        self._context = backend.new_context(self._path, self._model, self._params)
        cache = llama_cpp.llama_get_memory(self._context)
        if not cache:
            raise ModelError(f"Cannot use {self._path}: it does not generate text.")
        self._cache = cache

    def _free_context(self) -> None:
        if hasattr(self, "_context"):
            llama_cpp.llama_free(self._context)
            del self._context

    def resize(self, sequences: int) -> None:
        """Give a recurrent model this many sequences, or as many as it can afford, all empty.

        Each has a state of its own, in use or not. Other models' sequences cost nothing, and stay.
        """
        if not self.can_rewind:
            self._make_context(min(sequences, self._most_sequences))

    @property
    def kernels(self) -> str:
        return self.plan.library.name if self.plan else "gpu" if self.on_gpu else "stock"

    def load_adapter(self, path: Path) -> Adapter:
        """Load a GGUF LoRA for rows to name. Raises `ModelError` if it does not fit the model."""
        self._check_open()
        return self._adapters.load(path)

    def unload_adapter(self, adapter: Adapter) -> None:
        if self._open:
            self._adapters.unload(adapter, self._context)

    def _check_open(self) -> None:
        if not self._open:
            raise ModelError("The model is closed.")

    def run(self, rows: Sequence[Row], hidden: bool = False) -> PassOutput:
        """One pass. Raises `CacheFull`, and then leaves the cache as it was."""
        scored = [index for index, row in enumerate(rows) if row.scored]
        self._check_open()
        if not 1 <= len(rows) <= self.max_rows or len(scored) > self.max_scored:
            raise ValueError(
                f"A pass takes 1 to {self.max_rows} rows and scores up to {self.max_scored}, "
                f"not {len(rows)} and {len(scored)}."
            )
        self._adapters.apply(rows, self._context)
        if self.plan and self.takes_masks:
            masks = [self._mask(rows[at]) for at in scored]
            searched = [rows[at].searched for at in scored]
            self.plan.spare(min(scored, default=len(rows)), masks, searched)
        hidden = hidden and self.can_rewind  # only drafters want them
        if not self.plan:
            self._states.begin(wanted=hidden)
        if not self._decode_padded(rows, len(scored)):
            self._decode(self._batch.fill(rows))
        logits = _view(llama_cpp.llama_get_logits(self._context), len(scored), self.vocab_size)
        address = self.plan.shared.hidden if self.plan else self._states.address(len(scored))
        states = _view(address, len(scored), self.hidden_size) if hidden else None
        return PassOutput(logits, states, self.plan.searches() if self.plan else {})

    @property
    def takes_masks(self) -> bool:
        """Whether a row's `allowed` makes a pass cheaper. llama.cpp reorders recurrent rows."""
        return bool(self.plan) and self.can_rewind

    def _mask(self, row: Row) -> bytes | None:
        return (row.allowed and row.allowed.ljust(-(-self.vocab_size // 32) * 4, b"\0")) or None

    def _decode_padded(self, rows: Sequence[Row], scored: int) -> bool:
        """False if the pass must run as it is. Padding takes cells, which a window would evict."""
        spare_rows, spare_scored = _PADDED_ROWS - len(rows), _PADDED_SCORED - scored
        if not (self.plan and self.plan.covers_all and self.can_rewind and not self.window):
            return False
        if not 0 <= spare_scored <= spare_rows:
            return False
        shared = self.plan.shared
        shared.rows, shared.live_rows = _PADDED_ROWS, len(rows)
        shared.scored, shared.live_scored = _PADDED_SCORED, scored
        # The number of sequences is part of the shape, and a draft's branch comes and goes.
        odd = len({sequence for row in rows for sequence in row.sequences}) % 2
        apart = self._spare_sequence if odd and spare_rows else None
        self._batch.fill(rows)
        try:
            self._decode(self._batch.pad(_PADDED_ROWS, spare_scored, apart))
        except CacheFull:
            return False
        finally:
            shared.rows = shared.scored = -1
        self.truncate(rows[-1].sequences[0], rows[-1].position + 1)
        self.truncate(self._spare_sequence, 0)
        return True

    def _decode(self, batch: llama_cpp.llama_batch) -> None:
        self.file.check()
        status = llama_cpp.llama_decode(self._context, batch)
        self.file.check()
        if status == 1:
            raise CacheFull
        if status:
            raise ModelError(f"A model pass failed: {backend.cause()}.")

    def truncate(self, sequence: int, length: int) -> None:
        """Keep the first `length` positions. Unless `can_rewind`, that must be all or none."""
        if not llama_cpp.llama_memory_seq_rm(self._cache, sequence, length, -1):
            raise ModelError("This model cannot take tokens back.")

    def share(self, source: int, target: int, length: int) -> None:
        """Empty `target`, and let it share the first `length` cells of `source`, if `reusable`."""
        self.truncate(target, 0)
        if length:
            llama_cpp.llama_memory_seq_cp(self._cache, source, target, 0, length)

    def reusable(self, sequence: int, length: int) -> int:
        """`length`, or 0 if a recurrent state or a sliding window has moved on from there."""
        cache = self._cache
        if not self.can_rewind and length <= llama_cpp.llama_memory_seq_pos_max(cache, sequence):
            return 0
        oldest = llama_cpp.llama_memory_seq_pos_min(cache, sequence) if self.window else 0
        return length if oldest <= max(0, length - self.window) else 0

    def close(self) -> None:
        """Free everything, `vocab` and the latest `PassOutput` included."""
        self._open = False
        self._owned.close()


def _view(pointer: Any, rows: int, columns: int) -> Floats:
    if not rows:
        return np.empty((0, columns), np.float32)
    address = ctypes.cast(pointer, ctypes.c_void_p).value
    if not address:
        raise ModelError("This model does not give the output that was asked of it.")
    floats = (ctypes.c_float * (rows * columns)).from_address(address)
    return np.ndarray((rows, columns), np.float32, memoryview(floats))
