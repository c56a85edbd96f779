"""Who holds what in the KV cache: running requests, their branches, and prompts kept for reuse.

Sequences share cells, so a kept prompt costs only the tokens that no other sequence has, and it
gives way as soon as a running request needs the room.
"""

from dataclasses import dataclass
from typing import NamedTuple

from gnusnode.model.forward import Adapter
from gnusnode.model.llama.context import LlamaContext


class CacheKey(NamedTuple):
    """Only sequences with equal keys share cells."""

    tenant: str
    adapter: Adapter | None


@dataclass(eq=False)
class Slot:
    """One of the runtime's sequences, and the tokens that it holds."""

    id: int
    key: CacheKey
    tokens: list[int]
    outlived: bool = False  # a later slot has most of its tokens


def common_prefix(first: list[int], second: list[int]) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class KvCache:
    """The KV cache's sequences, and which tokens each holds."""

    def __init__(self, runtime: LlamaContext, prefixes: int) -> None:
        self._runtime = runtime
        self._prefixes = prefixes if runtime.can_rewind else 0
        self._free = list(range(runtime.sequences))
        self._open: list[Slot] = []
        self._kept: list[Slot] = []  # least recently used first

    def open(self, key: CacheKey, tokens: list[int]) -> Slot:
        """A slot that already holds as long a start of `tokens` as was computed under `key`."""
        slot = Slot(self._free.pop(), key, [])
        sources = [other for other in self._kept + self._open if other.key == key]
        if sources and self._prefixes:
            reusable = self._runtime.reusable
            lengths = [reusable(other.id, common_prefix(other.tokens, tokens)) for other in sources]
            slot.tokens = tokens[: max(lengths)]
            self._runtime.share(sources[lengths.index(max(lengths))].id, slot.id, max(lengths))
            for other, length in zip(sources, lengths, strict=True):
                other.outlived |= 2 * length > len(other.tokens)
        self._open.append(slot)
        return slot

    def fork(self, slot: Slot) -> int:
        """A second sequence with the same cells, for a branch. `join` takes it back."""
        branch = self._free.pop()
        self._runtime.share(slot.id, branch, len(slot.tokens))
        return branch

    def join(self, slot: Slot, branch: int, *, won: bool) -> None:
        if won:
            slot.id, branch = branch, slot.id
        self._release(branch)

    def settle(self, slot: Slot) -> None:
        """Roll back whatever a pass wrote beyond the slot's tokens."""
        self._runtime.truncate(slot.id, len(slot.tokens))

    def close(self, slot: Slot) -> None:
        self._open.remove(slot)
        self._kept.append(slot)
        if len(self._kept) > self._prefixes:
            self.evict()

    def evict(self) -> bool:
        """Drop the kept prompt that will be missed least. False if there is none."""
        if not self._kept:
            return False
        self._drop(next((slot for slot in self._kept if slot.outlived), self._kept[0]))
        return True

    def forget(self, owner: str | Adapter) -> None:
        """Drop the kept prompts of a tenant, or of an adapter."""
        for slot in [slot for slot in self._kept if owner in slot.key]:
            self._drop(slot)

    def clear(self) -> None:
        self._free, self._open, self._kept = [], [], []
        for sequence in range(self._runtime.sequences):
            self._release(sequence)

    def _drop(self, slot: Slot) -> None:
        self._kept.remove(slot)
        self._release(slot.id)

    def _release(self, sequence: int) -> None:
        self._runtime.truncate(sequence, 0)
        self._free.append(sequence)
