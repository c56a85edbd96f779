"""Adapters in the engine: how long each stays loaded, and whose turn it is at the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakSet

from gnusnode.base.errors import Unavailable
from gnusnode.inference.engine.sequence import Sequence
from gnusnode.inference.model.forward import Adapter

# A turn ends after this many rows. Small passes cost about the same, so each counts as 16.
TURN_ROWS, LEAST_ROWS = 256, 16


class AdapterUsers:
    """A count of each adapter's users, which frees an unloaded one after the last. For trio."""

    def __init__(self, free: Callable[[Adapter], None]) -> None:
        self._free = free
        self._users = Counter[Adapter]()
        self._unloaded = WeakSet[Adapter]()

    @contextmanager
    def using(self, adapter: Adapter | None) -> Iterator[None]:
        if adapter is None:
            yield
            return
        if adapter in self._unloaded and not self._users[adapter]:
            raise Unavailable(f"The adapter {adapter.name} has been unloaded.")
        self._users[adapter] += 1
        try:
            yield
        finally:
            self._users -= Counter([adapter])
            self._free_if_unused(adapter)

    def unload(self, adapter: Adapter) -> None:
        self._unloaded.add(adapter)
        self._free_if_unused(adapter)

    def _free_if_unused(self, adapter: Adapter) -> None:
        if adapter in self._unloaded and not self._users[adapter]:
            self._free(adapter)


class Rotation:
    """Round robin among requests whose adapters cannot share a pass.

    llama.cpp reserves its graph anew at each switch, so a turn lasts several passes.
    """

    def __init__(self) -> None:
        self._line: list[Adapter | None] = []  # None stands for all that can share
        self._rows = 0

    def due(self, running: list[Sequence]) -> list[Sequence]:
        """The requests that the next pass may hold."""
        groups = [_group(sequence.request.adapter) for sequence in running]
        line = [group for group in dict.fromkeys([*self._line, *groups]) if group in groups]
        if line[:1] != self._line[:1]:
            self._rows = 0
        elif self._rows >= TURN_ROWS:
            line, self._rows = line[1:] + line[:1], 0
        self._line = line
        return [one for one, group in zip(running, groups, strict=True) if group is line[0]]

    def spend(self, rows: int) -> None:
        self._rows += max(rows, LEAST_ROWS)


def _group(adapter: Adapter | None) -> Adapter | None:
    return adapter if adapter and not adapter.shares_passes else None
