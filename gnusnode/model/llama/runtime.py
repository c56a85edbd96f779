"""A loaded model and its KV cache, on the best kernels for it. One thread uses it at a time."""

from collections.abc import Sequence
from pathlib import Path

import structlog

from gnusnode.model.forward import PassOutput, Row
from gnusnode.model.llama.kernel_selection import open_context
from gnusnode.model.settings import ModelSettings

log = structlog.get_logger()


class Runtime:
    def __init__(
        self,
        path: Path,
        settings: ModelSettings,
        *,
        sequences: int = 64,
        record: Path | None = None,
    ) -> None:
        """`record` is the file in which a node keeps its choice of kernels across restarts."""
        context, choice = open_context(path, settings, sequences, record)
        self._context = context
        self.vocab = context.vocab
        self.vocab_size = context.vocab_size
        self.hidden_size = context.hidden_size
        self.context = context.context  # cells of KV cache, shared by all sequences
        self.sequences = sequences
        self.max_rows = context.max_rows  # in a pass
        self.max_scored = context.max_scored
        self.threads = context.threads
        self.can_rewind = context.can_rewind  # false for recurrent and hybrid models
        self.kernels = context.plan.name if context.plan else "gpu" if context.on_gpu else "stock"
        self.fallback = choice.fallback  # why not our kernels
        self.exact = choice.exact  # whether logits ignore the size of the pass
        if settings.gpu_layers and not context.on_gpu:
            log.warning(
                "model.gpu_layers is ignored: llama.cpp finds no GPU, or was built for none"
            )

    def metadata(self, key: str) -> str | None:
        return self._context.metadata(key)

    def run(self, rows: Sequence[Row], hidden: bool = False) -> PassOutput:
        """One pass. Raises `CacheFull`, and then leaves the cache as it was.

        A model that cannot rewind cannot be drafted for, and gives no hidden states.
        """
        return self._context.run(rows, hidden)

    def truncate(self, sequence: int, length: int) -> None:
        """Keep the first `length` positions. Unless `can_rewind`, that must be all or none."""
        self._context.truncate(sequence, length)

    def share(self, source: int, target: int, length: int) -> None:
        """Empty `target`, and let it share the first `length` cells of `source`."""
        self._context.share(source, target, length)

    def reusable(self, sequence: int, length: int) -> int:
        """`length`, or 0 if a sliding window has let go of cells that the next row would need."""
        return self._context.reusable(sequence, length)

    def close(self) -> None:
        """Free everything, `vocab` and the latest `PassOutput` included."""
        self._context.close()
