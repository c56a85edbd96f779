"""A trace's drafts as arrays: a tenth of the memory, and the form that `sweep` works on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gnusnode.constants import DrafterName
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
        ("drafters", np.int8, 2),  # columns of GUESSERS: the best, and the one that seconds it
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
    """Node `i` is the root of stop `i`. The links follow."""

    nodes: NDArray[np.void]
    stops: int
    guess_ms: Mapping[DrafterName, float]

    @classmethod
    def of(
        cls, stops: tuple[TracedPosition, ...], guess_ms: Mapping[DrafterName, float], pause: Pause
    ) -> "PackedTrace":
        nodes = [_Node(None, stop.rows, stop.networks) for stop in stops]
        for root, stop in enumerate(stops):
            pause()
            first, paths = len(nodes), 1
            for link in stop.draft:
                above = root if link.parent < 0 else first + link.parent
                parent = nodes[above]
                path = paths if parent.children else parent.path
                paths += bool(parent.children)
                parent.children.append(len(nodes))
                nodes.append(_Node(link, link.rows, link.networks, above, parent.depth + 1, path))
        nodes.append(_Node(None, 0, ()))
        records = np.empty(len(nodes), _NODE)
        for index, node in enumerate(nodes):
            pause()
            records[index] = node.record()
        return cls(records, len(stops), guess_ms)


@dataclass
class _Node:
    link: TracedGuess | None
    rows: int
    networks: tuple[DrafterName, ...]
    parent: int = NOWHERE
    depth: int = 0
    path: int = 0
    children: list[int] = field(default_factory=list)

    def record(self) -> tuple[object, ...]:
        link = self.link
        claim = (link.drafter, link.odds) if link else (GUESSERS[0], _NEVER)
        second = link.seconded if link and link.seconded else claim
        return (
            self.parent,
            (_COLUMNS[claim[0]], _COLUMNS[second[0]]),
            (claim[1], second[1]),
            self.rows,
            link is not None and link.right,
            self.depth,
            self.path,
            [*self.children, NOWHERE, NOWHERE][:2],
            [name in LOOKUPS or name in self.networks for name in GUESSERS],
        )
