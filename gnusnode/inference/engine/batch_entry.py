"""One sequence's part in one pass: its draft, its rows, and what it makes of the logits."""

from collections.abc import Iterator

import numpy as np

from gnusnode.inference.engine.guide import STATE_ONLY, state_of
from gnusnode.inference.engine.kv_cache import Slot
from gnusnode.inference.engine.sequence import Sequence
from gnusnode.inference.engine.speculation.draft_tree import DraftNode, DraftPosition
from gnusnode.inference.model.forward import PassOutput, Row


class BatchEntry:
    """One sequence's part in one pass."""

    def __init__(self, sequence: Sequence, slot: Slot, rows: int) -> None:
        self.sequence = sequence
        self.slot = slot
        self.rows = rows  # final tokens to feed
        self._answered = len(sequence.output.ids)
        self.chooses = rows == sequence.unfed  # false in the middle of a long prompt
        self.unread = sequence.unread(rows)
        self._state_lines: dict[int, int] = {}  # where in the scores each of those will be
        self.root = DraftPosition()
        self._drawn: list[DraftNode] = []
        self._lines: dict[DraftPosition, int] = {}  # where in the scores each position's logits are
        self._masks: dict[DraftPosition, bytes | None] = {}
        self.accepted: list[DraftNode] = []
        self.branch: int | None = None
        self.backup: int | None = None  # the slot as it was, if the model cannot take tokens back
        self._second: set[DraftPosition] = set()

    def draft(self) -> Iterator[DraftNode]:
        with self.sequence.guard_drafting():
            for node in self.sequence.draft(self.root) if self.chooses else ():
                self._drawn.append(node)
                yield node

    @property
    def drafted(self) -> int:
        """How many guesses are in the pass."""
        return sum(node.scheduled for node in self._drawn)

    @property
    def forks(self) -> bool:
        return any(len(position.kept()) > 1 for position in (self.root, *self._drawn))

    @property
    def branch_won(self) -> bool:
        return not self._second.isdisjoint(self.accepted)

    def lay_out(self, rows: list[Row], line: int) -> int:
        """Add this entry's rows, whose scores will start at `line`; return the next free line."""
        fed, adapter = len(self.slot.tokens), self.slot.key.adapter
        ids = (self.slot.id,) if self.branch is None else (self.slot.id, self.branch)
        stack = [(self.root, tuple(self.sequence.tokens[fed : fed + self.rows]), fed, ids)]
        while stack:
            position, tokens, offset, ids = stack.pop()
            rows += [Row(token, offset + i, ids, False, adapter) for i, token in enumerate(tokens)]
            chooses = self.chooses and not (position is self.root and self.sequence.output.owing)
            for at in self.unread if position is self.root else ():
                self._state_lines[at], index = line, at - fed - len(tokens)
                if not (chooses and index == -1):  # which is scored below
                    rows[index] = rows[index]._replace(
                        scored=True, allowed=STATE_ONLY, searched=True
                    )
                    line += 1
            if chooses:
                mask = self._masks[position] = self.sequence.mask(position)
                searched = self.sequence.searches(mask)
                rows[-1] = rows[-1]._replace(scored=True, allowed=mask, searched=searched)
                self._lines[position], line = line, line + 1
            if ids == (self.branch,):
                self._second.add(position)
            children = position.kept()
            for index, child in enumerate(children):
                own = ids if len(children) == 1 else (ids[index],)
                stack.append((child, child.tokens, offset + len(tokens), own))
        return line

    def verify(self, scores: PassOutput) -> None:
        """Decode as plain decoding would, for as long as the draft foresaw each token."""
        sequence, position = self.sequence, self.root
        self.slot.states |= {at: state_of(scores, line) for at, line in self._state_lines.items()}
        while self.chooses and not sequence.output.reason:
            choice = sequence.choose(scores, self._lines.get(position))
            sequence.stats.narrow += _narrow(self._masks.get(position))
            sequence.calibrate(position, choice.token)
            node = next((node for node in position.kept() if node.tokens[0] == choice.token), None)
            committed = sequence.commit(choice, node.proposal.drafter if node else None)
            if node is None or committed != node.tokens:
                return
            self.accepted.append(node)
            position = node

    def record(self, row_s: float, *, shared: bool) -> None:
        """Enter the pass, whose rows took `row_s` seconds each, in the sequence's accounts."""
        if self.chooses:
            rows = min(self.rows, self._answered + 1)  # Of the prompt, only the last token counts.
            rows += sum(node.rows for node in self._drawn if node.scheduled)
            self.sequence.stats.enter(rows, self.root in self._lines, self._drawn, self.accepted)
            self.sequence.stats.shared += shared
            self.sequence.clock.produced((rows - 1) * row_s)


def _narrow(mask: bytes | None) -> bool:
    """Whether the kernels skip most of the output layer, which they take in runs of tokens."""
    if mask is None:
        return False
    runs = np.frombuffer(mask, np.uint16)
    return int(np.count_nonzero(runs)) < len(runs) / 2
