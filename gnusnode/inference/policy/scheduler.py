"""The confidence scheduler (§24.6): which guesses are worth a place in the next pass.

`best_first` yields a draft tree's nodes, likeliest first, and `schedule` keeps a prefix of them.
The engine and replay both use this pair.

Every token of an answer is fed to the model once, sooner or later, so an accepted row costs nothing
extra. The scheduler maximizes expected tokens / (fixed cost of the pass + cost of rejected rows).
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.decisions import Decisions


class DraftCandidate(Protocol):
    """A node of a draft tree, as the scheduler sees it."""

    @property
    def survival(self) -> float:
        """The chance that this guess and all before it are accepted."""

    @property
    def rows(self) -> int:
        """The guess, and the tokens that it forces."""

    @property
    def rollback_weight(self) -> float: ...


N = TypeVar("N", bound=DraftCandidate)


def best_first(
    children: Callable[[list[N]], Iterable[N]], decisions: Decisions, floor: float, branches: int
) -> Iterator[N]:
    """Yield a tree's nodes in falling order of survival, down to `floor`. Parents come first.

    `children` maps a path from the root to the nodes below it. It is called only when the next
    node is asked for, since it runs the drafters.
    """
    order = itertools.count()
    frontier: list[tuple[float, int, N | None, list[N]]] = []
    rows, leaves = 0, 1
    parents: set[N | None] = set()  # of the nodes yielded so far

    def expand(node: N | None, path: list[N]) -> None:
        for child in children(path) if len(path) < decisions.depth else ():
            if child.survival >= floor:
                heapq.heappush(frontier, (-child.survival, next(order), node, [*path, child]))

    expand(None, [])
    while frontier:
        _, _, parent, path = heapq.heappop(frontier)
        node, forks = path[-1], parent in parents
        if rows + node.rows <= decisions.width and leaves + forks <= branches:
            rows, leaves = rows + node.rows, leaves + forks
            parents.add(parent)
            yield node
            expand(node, path)


def schedule(
    nodes: Iterable[N], costs: CostCurve, *, rows: int, answers: int, room: int
) -> list[N]:
    """The best prefix of `nodes`, which are read only while one more could raise the throughput.

    Without them the pass has `rows` rows and yields `answers` tokens. It can take `room` more rows.
    """
    drawn: list[N] = []
    tokens, useful, penalty = float(answers), 0.0, 0.0
    sunk = costs.row_ms * (rows - answers)
    best, kept = tokens / (costs(rows) - sunk), 0
    for node in nodes:
        room -= node.rows
        if room < 0:
            break
        drawn.append(node)
        rows += node.rows
        tokens += node.survival
        useful += node.survival * (node.rows - 1)
        penalty += (1 - node.survival) * node.rows * (node.rollback_weight - 1)
        spent = costs(rows) - sunk + costs.row_ms * (penalty - useful)
        if tokens > best * spent:
            best, kept = tokens / spent, len(drawn)
        discount = costs.row_ms * (1 - node.survival) * max(1 - node.rollback_weight, 0)
        if node.survival <= best * (costs.cheapest_row(rows) - discount):
            break  # Later nodes are no likelier than this one, so none can raise it.
    return drawn[:kept]
