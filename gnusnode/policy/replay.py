"""What one answer would have cost under other decisions, worked out with no model pass.

This follows the engine step for step, and uses its scheduler. `sweep.py` does the same for many
policies at once, and is tested against this.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gnusnode.policy.calibration import log_odds, sigmoid
from gnusnode.policy.costs import CostCurve
from gnusnode.policy.decisions import MAX_BLOCK, MAX_NEURAL_DEPTH, Decisions
from gnusnode.policy.outcome import Account, Tally, tallies
from gnusnode.policy.scheduler import schedule
from gnusnode.policy.trace import Link, Stop, Trace
from gnusnode.terms import DrafterName

LOOKUPS: tuple[DrafterName, ...] = ("context_lookup", "vtg_lookup")
HEAD: DrafterName = "frozen_micro_mtp"
TREE: DrafterName = "tiny_causal_tree"
SURE_ODDS = log_odds(0.9)  # the engine asks no network where a lookup is this sure


def replay(trace: Trace, decisions: Decisions, costs: CostCurve) -> Account:
    """`priced_ms` includes the drafting."""
    stops = trace.general if trace.general and decisions.head == "general" else trace.stops
    stand_in = _tree_stands_in(decisions, trace.guess_ms)
    if stand_in:
        trust = {**decisions.trust, TREE: decisions.trust.get(HEAD, 0.0)}
        decisions = replace(
            decisions, drafters=decisions.drafters | {TREE}, trust=trust, branches=1
        )
    passes: list[_Pass] = []
    at = 0
    while at < len(stops):
        passes.append(_Pass(stops[at], trace.guess_ms, decisions, costs))
        at += 1 + sum(guess.link.right for guess in passes[-1].kept)
    drafted = _by_drafter(passes, costs).items()
    return Account(
        tokens=sum(stop.rows for stop in stops),
        passes=len(passes),
        by_drafter={HEAD if stand_in and name == TREE else name: one for name, one in drafted},
        by_position=_by_position([guess for one in passes for guess in one.kept]),
        priced_ms=sum(one.ms for one in passes) - costs(1) if passes else 0.0,
        plain_ms=plain_ms(stops, costs),
    )


def plain_ms(stops: tuple[Stop, ...], costs: CostCurve) -> float:
    forced = sum(stop.rows - 1 for stop in stops)
    return max(len(stops) + forced - 1, 0) * costs(1) - forced * costs.logits_ms


def is_asked(drafter: DrafterName, guesses: int, best: Link | None) -> bool:
    """Whether the engine asks a drafter, after some guesses, where `best` is the best next one."""
    if drafter in LOOKUPS:
        return True
    if best and best.drafter in LOOKUPS and best.odds >= SURE_ODDS:
        return False
    return guesses < MAX_NEURAL_DEPTH or drafter == "micro_diffusion"


def _tree_stands_in(decisions: Decisions, guess_ms: Mapping[DrafterName, float]) -> bool:
    """The engine asks the head or the tree, and a trace the tree. One branch of it is the head."""
    as_chain = decisions.branches == 1 or TREE not in decisions.drafters
    return TREE in guess_ms and HEAD in decisions.drafters and as_chain


@dataclass(frozen=True)
class _Guess:
    link: Link
    index: int
    drafter: DrafterName
    depth: int
    survival: float
    rollback_weight: float

    @property
    def rows(self) -> int:
        return self.link.rows


class _Pass:
    def __init__(
        self,
        stop: Stop,
        guess_ms: Mapping[DrafterName, float],
        decisions: Decisions,
        costs: CostCurve,
    ) -> None:
        self.stop = stop
        self.drawn: list[_Guess] = []
        self.ms = 0.0
        self._decisions = decisions
        self._guess_ms = guess_ms
        bids = self._grow(costs.break_even)
        self.kept = schedule(bids, costs, rows=stop.rows, answers=1, room=MAX_BLOCK)
        self.ms += costs(stop.rows + sum(guess.rows for guess in self.kept))

    def _grow(self, floor: float) -> Iterator[_Guess]:
        decisions, order = self._decisions, itertools.count()
        frontier: list[tuple[float, int, _Guess]] = []
        rows, leaves = 0, 1
        fertile: set[int] = set()

        def offer(parent: int, depth: int, survival: float) -> None:
            for guess in self._ask(parent, depth, survival) if depth < decisions.depth else ():
                if guess.survival >= floor:
                    heapq.heappush(frontier, (-guess.survival, next(order), guess))

        offer(-1, 0, 1.0)
        while frontier:
            guess = heapq.heappop(frontier)[2]
            forks = guess.link.parent in fertile
            if rows + guess.rows > decisions.width or leaves + forks > decisions.branches:
                continue
            rows, leaves = rows + guess.rows, leaves + forks
            fertile.add(guess.link.parent)
            self.drawn.append(guess)
            yield guess
            offer(guess.index, guess.depth, guess.survival)

    def _ask(self, parent: int, depth: int, survival: float) -> Iterator[_Guess]:
        decisions = self._decisions
        children = [(i, link) for i, link in enumerate(self.stop.draft) if link.parent == parent]
        self.ms += sum(
            ms
            for name, ms in self._guess_ms.items()
            if name in decisions.drafters
            and is_asked(name, depth, children[0][1] if children else None)
        )
        for index, link in children:
            claims = [
                (sigmoid(odds + decisions.trust.get(name, 0.0)), name)
                for name, odds in filter(None, [(link.drafter, link.odds), link.seconded])
                if name in decisions.drafters
            ]
            if claims and (best := max(claims))[0] >= decisions.threshold:
                weight = decisions.rollback_weight
                yield _Guess(link, index, best[1], depth + 1, survival * best[0], weight)


def _by_drafter(passes: list[_Pass], costs: CostCurve) -> dict[DrafterName, Tally]:
    kept = [guess for one in passes for guess in one.kept]
    right = [guess for guess in kept if guess.link.right]
    forced = sum(one.stop.rows - 1 for one in passes) + sum(guess.rows - 1 for guess in right)
    proposed = Counter[DrafterName](guess.drafter for one in passes for guess in one.drawn)
    scheduled = Counter[DrafterName](guess.drafter for guess in kept)
    accepted = Counter[DrafterName](guess.drafter for guess in right)
    for counts in (proposed, scheduled, accepted):
        counts["schema_rule"] += forced
    return tallies(proposed, scheduled, accepted, costs)


def _by_position(kept: list[_Guess]) -> tuple[tuple[int, int], ...]:
    scheduled = Counter(guess.depth for guess in kept)
    accepted = Counter(guess.depth for guess in kept if guess.link.right)
    return tuple((scheduled[depth], accepted[depth]) for depth in sorted(scheduled))
