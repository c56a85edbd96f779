"""The step: draft, schedule, verify, commit. Every running request shares its one model pass."""

import heapq
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from gnusnode.base import failures
from gnusnode.inference.engine.adapters import Rotation
from gnusnode.inference.engine.batch_entry import BatchEntry
from gnusnode.inference.engine.guide import STATE_ONLY, State, state_of
from gnusnode.inference.engine.kv_cache import CacheKey, KvCache, common_prefix
from gnusnode.inference.engine.queue import WaitingQueue
from gnusnode.inference.engine.sequence import Sequence
from gnusnode.inference.engine.settings import EngineSettings
from gnusnode.inference.engine.speculation.draft_tree import DraftNode
from gnusnode.inference.engine.speculation.speculator import Speculator
from gnusnode.inference.engine.trace_recorder import shadow_of
from gnusnode.inference.model.forward import Adapter, CacheFull, Floats, PassOutput, Row
from gnusnode.inference.model.llama.context import LlamaContext
from gnusnode.inference.policy.scheduler import schedule

# While others decode, prompts get this many rows of a pass, which bounds how long they wait.
SHARED_PROMPT_ROWS = 48
# On every other pass, prompts with more tokens than this to go let the shorter ones by.
LONG_PROMPT = 512
# A request is let in only if every running one has this many cells to grow into.
HEADROOM = 32
# A recurrent model takes a wrong draft back with its whole pass, whose good rows are fed again.
# So a request with more rows than this does not draft.
MAX_REFED_ROWS = 12


class RunningBatch:
    """The running requests, oldest first. It lives on the model's thread."""

    def __init__(
        self,
        runtime: LlamaContext,
        speculator: Speculator,
        queue: WaitingQueue,
        settings: EngineSettings,
    ) -> None:
        self.running: list[Sequence] = []
        self.cache = KvCache(runtime, settings.slots, settings.cached_prefixes)
        self._runtime = runtime
        self._speculator = speculator
        self._queue = queue
        self._full = False  # the cache overflowed, and no request has ended since
        self._short_first = False
        self._rotation = Rotation()
        self._adapters: set[Adapter] = set()

    def step(self) -> None:
        self._admit()
        if not (entries := self._allocate_rows(self._rotation.due(self.running))):
            return
        self._schedule(entries, self._draft(entries))
        try:
            row_s = self._verify(entries)
        except CacheFull:
            if len(self.running) == 1:
                raise  # A request alone always fits, so something else holds the cells.
            self._preempt(entries)
        else:
            self._commit(entries, row_s)

    def abort(self, error: Exception) -> None:
        """End every running request, and start again from an empty cache."""
        for sequence in self.running:
            sequence.deliver(error)
        self.running.clear()
        self._full = False
        self.cache.clear()

    def close(self, error: Exception) -> None:
        """Leave the model as it was found: after a reload, another engine takes it over."""
        self.abort(error)
        for adapter in list(self._adapters):
            self.unload(adapter)

    def load(self, path: Path) -> Adapter:
        self._adapters.add(adapter := self._runtime.load_adapter(path))
        return adapter

    def unload(self, adapter: Adapter) -> None:
        """Free an adapter that no request wants any longer, and its kept prompts."""
        self._retire_dropped()
        self.cache.forget(adapter)
        self._adapters.discard(adapter)
        self._runtime.unload_adapter(adapter)

    def _retire_dropped(self) -> None:
        for sequence in [sequence for sequence in self.running if sequence.dropped]:
            self._retire(sequence)

    def _admit(self) -> None:
        self._retire_dropped()
        slots = self.cache.slots
        while len(self.running) < slots and (next_up := self._queue.peek(self.running)):
            if self._full or (self.running and not self._fits([*self.running, next_up])):
                break
            if not next_up.dropped:  # It may have been dropped while it was being preempted.
                self.running.append(next_up)
            self._queue.remove(next_up)

    def _fits(self, sequences: list[Sequence]) -> bool:
        """At best: equal tokens that were computed side by side do not share their cells."""
        cells = 0
        earlier: dict[CacheKey, list[list[int]]] = {}
        for sequence in sequences:
            tokens, kin = sequence.tokens, earlier.setdefault(sequence.cache_key, [])
            shared = max((common_prefix(tokens, other) for other in kin), default=0)
            cells += len(tokens) - shared + HEADROOM
            kin.append(tokens)
        return cells <= self._runtime.context

    def _allocate_rows(self, due: list[Sequence]) -> list[BatchEntry]:
        """Share out the pass's rows: to those that decode, then to prompts in order of arrival."""
        decoding = [s for s in due if s.stats.passes and s.unfed < SHARED_PROMPT_ROWS]
        prompting = [sequence for sequence in due if sequence not in decoding]
        self._short_first = not self._short_first
        if self._short_first:
            prompting.sort(key=lambda sequence: sequence.unfed > LONG_PROMPT)
        entries: list[BatchEntry] = []
        room = self._runtime.max_rows
        for sequence in decoding:
            entries += self._entry(sequence, room - sum(entry.rows for entry in entries))
        room -= sum(entry.rows for entry in entries)
        room = min(room, SHARED_PROMPT_ROWS) if decoding else room
        states = self._runtime.max_scored - len(due)  # The others are kept for the choices.
        for sequence in prompting:
            for entry in self._entry(sequence, room, states):
                entries.append(entry)
                room, states = room - entry.rows, states - len(entry.unread)
        return entries

    def _entry(self, sequence: Sequence, room: int, states: int = 0) -> list[BatchEntry]:
        """It takes up to `room` rows, of which up to `states` give a guide their state."""
        if room <= 0 or (states <= 0 and sequence.first_state is not None):
            return []
        # Opened only now, so that it can share what the prompt before it has just fed.
        slot = sequence.slot or self.cache.open(
            sequence.cache_key, sequence.tokens[:-1], sequence.first_state
        )
        with sequence.guard():
            if sequence.slot is None:
                sequence.start(slot)
            if not sequence.output.reason:
                rows = slot.room(min(sequence.unfed, room))
                if too_many := sequence.unread(rows)[states:]:
                    rows = too_many.start - len(slot.tokens)
                return [BatchEntry(sequence, slot, rows)]
            self._report(sequence)
        return []

    def _draft(self, entries: list[BatchEntry]) -> Iterator[DraftNode]:
        """All requests' guesses, likeliest first. Each is made only when it is asked for."""
        if not self._runtime.can_rewind:
            short = [entry for entry in entries if entry.chooses and entry.rows <= MAX_REFED_ROWS]
            entries = short[: self.cache.spare]  # each needs a backup
        return heapq.merge(*(entry.draft() for entry in entries), key=lambda node: -node.survival)

    def _schedule(self, entries: list[BatchEntry], nodes: Iterator[DraftNode]) -> None:
        runtime = self._runtime
        rows, answers = (
            sum(entry.rows for entry in entries),
            sum(entry.chooses for entry in entries),
        )
        if answers:
            scored = answers + sum(len(entry.unread) for entry in entries)
            room = min(runtime.max_rows - rows, runtime.max_scored - scored)
            costs = self._speculator.costs
            with failures.contain("the scheduler"):
                for node in schedule(nodes, costs, rows=rows, answers=answers, room=room):
                    node.scheduled = True

    def _verify(self, entries: list[BatchEntry]) -> float:
        """Run the pass and let each request judge its draft. Returns the seconds for each row."""
        rows: list[Row] = []
        line = 0
        for entry in entries:
            if entry.forks:
                entry.branch = self.cache.fork(entry.slot)
            elif entry.drafted and not self._runtime.can_rewind:
                entry.backup = self.cache.fork(entry.slot)
            line = entry.lay_out(rows, line)
        self._rotation.spend(len(rows))
        began = time.perf_counter()
        sequences = [entry.sequence for entry in entries]
        scores = self.run(rows, hidden=any(s.keeps_hidden or s.request.guide for s in sequences))
        row_s = (time.perf_counter() - began) / len(rows)
        for entry in entries:
            with entry.sequence.guard():
                entry.verify(scores)
        return row_s

    def run(self, rows: list[Row], *, hidden: bool) -> PassOutput:
        """One model pass, for which kept prompts make way."""
        while True:
            try:
                return self._runtime.run(rows, hidden)
            except CacheFull:
                if not self.cache.evict():
                    raise

    def replay(
        self,
        key: CacheKey,
        tokens: list[int],
        first_state: int,
        masks: Mapping[int, bytes],
        look: Callable[[int, Floats], None],
    ) -> dict[int, State]:
        """Feed known tokens, and show `look` the logits after each position that has a mask.

        Returns the states from `first_state` on.
        """
        slot = self.cache.open(key, tokens[: min(masks, default=len(tokens))], first_state)
        try:
            while (fed := len(slot.tokens)) < len(tokens):
                end = fed + slot.room(min(len(tokens) - fed, self._runtime.max_scored))
                rows = [
                    Row(
                        tokens[at],
                        at,
                        (slot.id,),
                        at >= first_state,
                        key.adapter,
                        masks.get(at, STATE_ONLY),
                        searched=at not in masks,
                    )
                    for at in range(fed, end)
                ]
                scores = self.run(rows, hidden=True)
                for line, at in enumerate(range(max(fed, first_state), end)):
                    slot.states[at] = state_of(scores, line)
                    if at in masks:
                        look(at, scores.logits[line])
                slot.tokens = tokens[:end]
                self.cache.settle(slot)
        finally:
            self.cache.close(slot)
        return slot.states

    def _commit(self, entries: list[BatchEntry], row_s: float) -> None:
        for entry in entries:
            sequence = entry.sequence
            self._roll_back(entry)
            entry.record(row_s, shared=len(entries) > 1)
            if entry.chooses and not sequence.dropped:
                with sequence.guard():
                    self._report(sequence)

    def _roll_back(self, entry: BatchEntry) -> None:
        """Leave only final tokens in the entry's slot."""
        slot, fed = entry.slot, entry.rows + sum(node.rows for node in entry.accepted)
        if entry.branch is not None:
            self.cache.join(slot, entry.branch, won=entry.branch_won)
        if entry.backup is not None:
            rejected = len(entry.accepted) < entry.drafted
            self.cache.join(slot, entry.backup, won=rejected)
            fed = 0 if rejected else fed
        slot.tokens = entry.sequence.tokens[: len(slot.tokens) + fed]
        self.cache.settle(slot)

    def _report(self, sequence: Sequence) -> None:
        output = sequence.output
        if output.reason or sequence.request.stream:
            sequence.deliver(output.release())
        if output.reason:
            timings, shadow = sequence.clock.stop(), None
            with failures.contain("tracing"):
                shadow = shadow_of(sequence, self._speculator)
            self._retire(sequence)
            sequence.deliver(sequence.complete(timings, shadow))

    def _preempt(self, entries: list[BatchEntry]) -> None:
        """Send the youngest request back to the queue. It goes on once another has ended."""
        for entry in entries:
            for fork in entry.branch, entry.backup:
                if fork is not None:
                    self.cache.join(entry.slot, fork, won=False)
        youngest = self.running[-1]
        self._queue.put_back(youngest)
        self._retire(youngest)
        self._full = True

    def _retire(self, sequence: Sequence) -> None:
        if sequence.slot:
            self.cache.close(sequence.slot)
        sequence.slot = None
        self.running.remove(sequence)
        self._full = False
