"""A trace's drafts as arrays: a tenth of the memory, and the form that `sweep` works on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gnusnode.policy.matrices import GUESSERS
from gnusnode.policy.pause import Pause
from gnusnode.policy.replay import is_asked
from gnusnode.policy.trace import Link, Stop
from gnusnode.terms import DrafterName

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
class Forest:
    """Node `i` is the root of stop `i`. The links follow."""

    nodes: NDArray[np.void]
    stops: int
    guess_ms: Mapping[DrafterName, float]

    @classmethod
    def of(
        cls, stops: tuple[Stop, ...], guess_ms: Mapping[DrafterName, float], pause: Pause
    ) -> "Forest":
        nodes = [_Node(None, stop.rows) for stop in stops]
        for root, stop in enumerate(stops):
            pause()
            first, paths = len(nodes), 1
            for link in stop.draft:
                above = root if link.parent < 0 else first + link.parent
                parent = nodes[above]
                path = paths if parent.children else parent.path
                paths += bool(parent.children)
                parent.children.append(len(nodes))
                nodes.append(_Node(link, link.rows, above, parent.depth + 1, path))
        nodes.append(_Node(None, 0))
        records = np.empty(len(nodes), _NODE)
        for index, node in enumerate(nodes):
            pause()
            records[index] = node.record(nodes)
        return cls(records, len(stops), guess_ms)


class _Node:
    def __init__(
        self, link: Link | None, rows: int, parent: int = NOWHERE, depth: int = 0, path: int = 0
    ) -> None:
        self.link, self.rows, self.parent, self.depth, self.path = link, rows, parent, depth, path
        self.children: list[int] = []

    def record(self, nodes: "list[_Node]") -> tuple[object, ...]:
        link = self.link
        claim = (link.drafter, link.odds) if link else (GUESSERS[0], _NEVER)
        second = link.seconded if link and link.seconded else claim
        best = nodes[self.children[0]].link if self.children else None
        return (
            self.parent,
            (_COLUMNS[claim[0]], _COLUMNS[second[0]]),
            (claim[1], second[1]),
            self.rows,
            link is not None and link.right,
            self.depth,
            self.path,
            [*self.children, NOWHERE, NOWHERE][:2],
            [is_asked(name, self.depth, best) for name in GUESSERS],
        )
