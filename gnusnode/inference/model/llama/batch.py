"""Rows, laid out as llama.cpp reads them."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from gnusnode.inference.model.forward import Row

_Ids = ctypes.POINTER(ctypes.c_int32)


class LlamaBatch:
    """A `llama_batch` over arrays of our own, so that filling it takes a few slice assignments."""

    def __init__(self, rows: int, sequences: int) -> None:
        self._columns = np.zeros((3, rows), np.int32)
        self._steps = np.arange(1, rows + 1, dtype=np.int32)
        self._scored = np.zeros(rows, np.int8)
        self._ids = np.zeros((rows, sequences), np.int32)
        self._id_lists = (_Ids * (rows + 1))(*(ids.ctypes.data_as(_Ids) for ids in self._ids))
        tokens, positions, counts = (column.ctypes.data_as(_Ids) for column in self._columns)
        self._batch = llama_cpp.llama_batch(
            token=tokens,
            pos=positions,
            n_seq_id=counts,
            seq_id=self._id_lists,
            logits=self._scored.ctypes.data_as(ctypes.POINTER(ctypes.c_int8)),
        )

    def fill(self, rows: Sequence[Row]) -> llama_cpp.llama_batch:
        count = self._batch.n_tokens = len(rows)
        tokens, positions, sequences, scored, *_ = zip(*rows, strict=True)
        self._columns[:, :count] = tokens, positions, [len(ids) for ids in sequences]
        self._scored[:count] = scored
        self._ids[:count, 0] = [ids[0] for ids in sequences]
        for index, ids in enumerate(sequences):
            if len(ids) > 1:
                self._ids[index, : len(ids)] = ids
        return self._batch

    def pad(self, rows: int, scored: int, apart: int | None) -> llama_cpp.llama_batch:
        """Continue the last row's sequence up to `rows`, and score `scored` of the new ones.

        The very last begins the sequence `apart`, if one is given.
        """
        live, self._batch.n_tokens = self._batch.n_tokens, rows
        tokens, positions, counts = self._columns
        tokens[live:rows], counts[live:rows] = 0, 1
        positions[live:rows] = self._steps[: rows - live] + positions[live - 1]
        self._ids[live:rows, 0] = self._ids[live - 1, 0]
        self._scored[live:rows] = 0
        self._scored[live : live + scored] = 1
        if apart is not None:
            self._ids[rows - 1, 0], positions[rows - 1] = apart, 0
        return self._batch
