"""Several sequences as one prefix tree, so that what they share is computed once. No padding."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from gnusnode.train.specialist.sequences import Choice, TrainingSequence

_ROOT = -1


@dataclass
class Pack:
    """The input of one forward pass. A row is a token, and comes after its parent."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # whose positions are rows
    _rows: dict[tuple[int, int], int] = field(default_factory=dict)  # by parent and token

    def add(self, sequence: TrainingSequence) -> None:
        path = self._shared(sequence)
        for token in sequence.inputs[len(path) :]:
            self._rows[path[-1] if path else _ROOT, token] = len(self.tokens)
            self.positions.append(len(path))
            path.append(len(self.tokens))
            self.tokens.append(token)
        self.choices += [replace(each, position=path[each.position]) for each in sequence.choices]

    def growth(self, sequence: TrainingSequence) -> int:
        """The rows that `add` would add."""
        return len(sequence.inputs) - len(self._shared(sequence))

    def visible(self) -> NDArray[np.bool_]:
        """The attention mask: a row sees itself and its ancestors."""
        mask = np.eye(len(self.tokens), dtype=bool)
        for (parent, _), row in self._rows.items():
            if parent != _ROOT:
                mask[row] |= mask[parent]
        return mask

    def _shared(self, sequence: TrainingSequence) -> list[int]:
        path, row = [], _ROOT
        for token in sequence.inputs:
            if (row, token) not in self._rows:
                break
            row = self._rows[row, token]
            path.append(row)
        return path


def packs(sequences: Iterable[TrainingSequence], max_rows: int) -> Iterator[Pack]:
    """At most `max_rows` each, or that many beyond the sequence that opens it if that is longer."""
    pack, limit = Pack(), max_rows
    for sequence in sorted(sequences, key=lambda each: each.inputs):
        if pack.tokens and len(pack.tokens) + pack.growth(sequence) > limit:
            yield pack
            pack = Pack()
        if not pack.tokens:
            length = len(sequence.inputs)
            limit = max_rows if length <= max_rows else length + max_rows
        pack.add(sequence)
    yield pack
