"""A trace's drafts as arrays: a tenth of the memory, and the form that `replay_batch` takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gnusnode.constants import DrafterName
from gnusnode.policy.costs import USUAL, AnswerShape
from gnusnode.policy.idle import Pause
from gnusnode.policy.replay.single import LOOKUPS
from gnusnode.policy.replay.trace import TracedGuess, TracedPosition
from gnusnode.policy.weights import GUESSERS

NOWHERE = -1  # the last node: it stands for a missing child, and is never drawn
_NEVER = -100.0  # log-odds
_COLUMNS = {name: column for column, name in enumerate(GUESSERS)}

_NODE = np.dtype(
    [
        ("parent", np.int32),
        ("drafters", np.int8, 2),  # columns of GUESSERS: the best, and the runner-up
        ("odds", np.float64, 2),
        ("rows", np.int16),
        ("right", np.bool_),
        ("depth", np.int8),
        ("path", np.int8),  # a first child continues its parent's path; a second starts another
        ("children", np.int32, 2),
        ("asked", np.bool_, len(GUESSERS)),  # for the token after this one
    ]
)


@dataclass(frozen=True, eq=False)
class PackedTrace:
    """A trace's draft trees in one array. Node `i` is position `i`'s root; the guesses follow."""

    nodes: NDArray[np.void]
    positions: int
    guess_ms: Mapping[DrafterName, float]
    shape: AnswerShape

    @classmethod
    def of(
        cls,
        positions: tuple[TracedPosition, ...],
        guess_ms: Mapping[DrafterName, float],
        pause: Pause,
        shape: AnswerShape = USUAL,
    ) -> "PackedTrace":
        nodes = [_Node(None, position.rows, position.heads) for position in positions]
        for root, position in enumerate(positions):
            pause()
            first, paths = len(nodes), 1
            for guess in position.draft:
                above = root if guess.parent < 0 else first + guess.parent
                parent = nodes[above]
                path = paths if parent.children else parent.path
                paths += bool(parent.children)
                parent.children.append(len(nodes))
                nodes.append(_Node(guess, guess.rows, guess.heads, above, parent.depth + 1, path))
        nodes.append(_Node(None, 0, ()))
        records = np.empty(len(nodes), _NODE)
        for index, node in enumerate(nodes):
            pause()
            records[index] = node.record()
        return cls(records, len(positions), guess_ms, shape)


@dataclass
class _Node:
    guess: TracedGuess | None
    rows: int
    heads: tuple[DrafterName, ...]
    parent: int = NOWHERE
    depth: int = 0
    path: int = 0
    children: list[int] = field(default_factory=list)

    def record(self) -> tuple[object, ...]:
        guess = self.guess
        best = (guess.drafter, guess.odds) if guess else (GUESSERS[0], _NEVER)
        second = guess.runner_up if guess and guess.runner_up else best
        return (
            self.parent,
            (_COLUMNS[best[0]], _COLUMNS[second[0]]),
            (best[1], second[1]),
            self.rows,
            guess is not None and guess.right,
            self.depth,
            self.path,
            [*self.children, NOWHERE, NOWHERE][:2],
            [name in LOOKUPS or name in self.heads for name in GUESSERS],
        )
