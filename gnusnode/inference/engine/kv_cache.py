"""Who holds what in the KV cache: running requests, their branches, and prompts kept for reuse.

Sequences share cells, so a kept prompt costs only the tokens that no other sequence has, and it
gives way as soon as a running request needs the room.

A recurrent model cannot take tokens back, so only the whole of a sequence can be reused. When a
prompt parts from an earlier one, it leaves a checkpoint there for the prompts that follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gnusnode.inference.engine.guide import State
from gnusnode.inference.model.forward import Adapter
from gnusnode.inference.model.llama.context import LlamaContext

MIN_CHECKPOINT_GAIN = 16  # tokens. A checkpoint costs a state, and often a pass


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
    checkpoint: bool = False  # it is one, and was never a request's
    checkpoint_at: int = 0  # the length at which it will leave one
    states: dict[int, State] = field(default_factory=dict)  # by position, where a guide read them

    def with_states(self, first: int | None) -> list[int]:
        """Its tokens, up to the first that lacks a state, counting from position `first`."""
        end = len(self.tokens) if first is None else first
        while end in self.states:
            end += 1
        return self.tokens[:end]

    def room(self, rows: int) -> int:
        """How many of these rows one pass may feed."""
        ahead = self.checkpoint_at - len(self.tokens)
        return min(rows, ahead) if ahead > 0 else rows


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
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

    def __init__(self, runtime: LlamaContext, slots: int, prefixes: int) -> None:
        """A recurrent model may afford fewer `slots` and `prefixes` than these."""
        runtime.resize(2 * slots + prefixes)  # each slot may fork
        self.slots = min(slots, runtime.sequences // 2)
        self._prefixes = min(prefixes, runtime.sequences - self.slots - 1)
        self._runtime = runtime
        self._free = list(range(runtime.sequences))
        self._open: list[Slot] = []
        self._kept: list[Slot] = []  # least recently used first

    @property
    def spare(self) -> int:
        """How many forks can be made now."""
        return len(self._free)

    def open(self, key: CacheKey, tokens: list[int], first_state: int | None = None) -> Slot:
        """A slot that already holds as long a start of `tokens` as was computed under `key`.

        From position `first_state` on, it holds only tokens whose states were kept too.
        """
        slot = Slot(self._free.pop(), key, [])
        sources = [other for other in self._kept + self._open if other.key == key]
        if sources and self._prefixes:
            self._reuse(sources, slot, tokens, first_state)
        self._open.append(slot)
        return slot

    def _reuse(
        self, sources: list[Slot], slot: Slot, tokens: list[int], first_state: int | None
    ) -> None:
        runtime = self._runtime
        common = {other: common_prefix(other.with_states(first_state), tokens) for other in sources}
        usable = {other: runtime.reusable(other.id, length) for other, length in common.items()}
        source = max(usable, key=usable.__getitem__)
        slot.tokens = tokens[: usable[source]]
        slot.states = {at: state for at, state in source.states.items() if at < len(slot.tokens)}
        runtime.share(source.id, slot.id, len(slot.tokens))
        for other, length in (usable if runtime.can_rewind else common).items():
            other.outlived |= 2 * length > len(other.tokens) and not other.checkpoint
        if source.checkpoint and slot.tokens:
            self._kept.remove(source)
            self._kept.append(source)
        longest = max(common.values())
        if not runtime.can_rewind and longest >= len(slot.tokens) + MIN_CHECKPOINT_GAIN:
            slot.checkpoint_at = longest

    def fork(self, slot: Slot) -> int:
        """A second sequence with the same cells, for a branch or a backup. `join` takes it back."""
        branch = self._free.pop()
        self._runtime.share(slot.id, branch, len(slot.tokens))
        return branch

    def join(self, slot: Slot, branch: int, *, won: bool) -> None:
        if won:
            slot.id, branch = branch, slot.id
        self._release(branch)

    def settle(self, slot: Slot) -> None:
        """Roll back whatever a pass wrote beyond the slot's tokens, and leave its checkpoint."""
        self._runtime.truncate(slot.id, len(slot.tokens))
        if 0 < slot.checkpoint_at == len(slot.tokens):
            slot.checkpoint_at = 0
            known = any(kept.key == slot.key and kept.tokens == slot.tokens for kept in self._kept)
            if not known and (self._free or self.evict()):
                self._keep(
                    replace(
                        slot,
                        id=self.fork(slot),
                        states={**slot.states},
                        checkpoint=True,
                        outlived=False,
                    )
                )

    def close(self, slot: Slot) -> None:
        self._open.remove(slot)
        self._keep(slot)

    def _keep(self, slot: Slot) -> None:
        self._kept.append(slot)
        if len(self._kept) > self._prefixes:
            self.evict()

    def evict(self) -> bool:
        """Drop the kept prompt that will be missed least. False if there is none."""
        if not self._kept:
            return False
        # The latest prompt must stay, or no later one could part from it and leave a checkpoint.
        prompts = [slot for slot in self._kept if not slot.checkpoint]
        oldest = prompts[0] if len(prompts) > 1 else self._kept[0]
        self._drop(next((slot for slot in self._kept if slot.outlived), oldest))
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
