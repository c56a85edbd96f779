"""The adapters that a context has loaded, and which of them a pass applies.

Our kernels apply an adapter to the rows that have it. Where they do not multiply every weight that
it changes, llama.cpp applies it, to a whole pass; it reserves its graph anew at each switch.
"""

import ctypes
import os
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import llama_cpp

from gnusnode.base.errors import ModelError
from gnusnode.inference.model.forward import Adapter, Row
from gnusnode.inference.model.kernels.plan import KernelPlan, PackedAdapter, Segment
from gnusnode.inference.model.llama import backend
from gnusnode.inference.model.llama.gguf_reader import GgufHeader
from gnusnode.inference.model.lora import check_fit, read_lora


class LoadedAdapters:
    """One model's adapters. llama.cpp frees its share of them with the model."""

    def __init__(
        self,
        model: llama_cpp.llama_model_p,
        header: GgufHeader,
        plan: KernelPlan | None,
        *,
        rows_in_order: bool,
    ) -> None:
        """llama.cpp reorders the rows of a recurrent model, whose passes so take one adapter."""
        self._model = model
        self._header = header
        self._plan = plan
        self._rows_in_order = rows_in_order
        self._packed: dict[Adapter, PackedAdapter] = {}
        self._stock: dict[Adapter, llama_cpp.llama_adapter_lora_p] = {}

    def load(self, path: Path) -> Adapter:
        weights, _ = read_lora(path)
        check_fit(weights, self._header, str(path))
        if self._plan and (indices := self._plan.weight_indices(weights.tensors)):
            adapter = Adapter(path.name, shares_passes=self._rows_in_order)
            self._packed[adapter] = PackedAdapter(self._plan.library, weights, indices)
            return adapter
        backend.listen()
        loaded = llama_cpp.llama_adapter_lora_init(self._model, os.fsencode(path))
        if not loaded:
            raise ModelError(f"Cannot load {path}: {backend.cause()}.")
        adapter = Adapter(path.name, shares_passes=False)
        self._stock[adapter] = loaded
        return adapter

    def unload(self, adapter: Adapter, context: llama_cpp.llama_context_p) -> None:
        self._packed.pop(adapter, None)
        if loaded := self._stock.pop(adapter, None):
            self._set_stock(context, None)
            llama_cpp.llama_adapter_lora_free(loaded)

    def apply(self, rows: Sequence[Row], context: llama_cpp.llama_context_p) -> None:
        """Make the next pass use these rows' adapters."""
        adapters = {row.adapter for row in rows}
        for adapter in filter(None, adapters):
            if adapter not in self._packed and adapter not in self._stock:
                raise ModelError(f"The adapter {adapter.name} is not loaded.")
            if len(adapters) > 1 and not adapter.shares_passes:
                raise ValueError(f"The adapter {adapter.name} needs a pass of its own.")
        if self._stock:
            self._set_stock(context, rows[0].adapter)
        if self._plan:
            scored = [row for row in rows if row.scored]
            self._plan.adapt(self._segments(rows), self._segments(scored), len(scored))

    def _segments(self, rows: Sequence[Row]) -> list[Segment]:
        segments, first = [], 0
        for adapter, group in groupby(row.adapter for row in rows):
            count = len(list(group))
            if adapter and (packed := self._packed.get(adapter)):
                segments.append(packed.segment(first, count))
            first += count
        return segments

    def _set_stock(self, context: llama_cpp.llama_context_p, adapter: Adapter | None) -> None:
        chosen: list[Any] = [self._stock[adapter]] if adapter in self._stock else []
        pointers = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(*chosen)
        llama_cpp.llama_set_adapters_lora(context, pointers, len(chosen), (ctypes.c_float * 1)(1))
