"""What one answer would have cost under other decisions, worked out with no model pass.

This follows the engine step for step, with the same search and scheduler. `vectorized.py` does the
same for many policies at once, and is tested against this.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gnusnode.base.constants import DrafterName
from gnusnode.inference.policy.calibration import sigmoid
from gnusnode.inference.policy.costs import AnswerShape, CostCurve
from gnusnode.inference.policy.decisions import MAX_BLOCK, Decisions
from gnusnode.inference.policy.outcome import DrafterStats, SpeculationStats, tallies
from gnusnode.inference.policy.replay.trace import Trace, TracedGuess, TracedPosition
from gnusnode.inference.policy.scheduler import best_first, schedule

LOOKUPS: tuple[DrafterName, ...] = ("context_lookup", "vtg_lookup")
HEAD: DrafterName = "frozen_micro_mtp"
TREE: DrafterName = "tiny_causal_tree"
DENOISER: DrafterName = "micro_diffusion"


def replay(trace: Trace, decisions: Decisions, costs: CostCurve) -> SpeculationStats:
    """`priced_ms` includes the drafting."""
    stand_in = _tree_stands_in(decisions, trace.guess_ms)
    if stand_in:
        trust = {**decisions.trust, TREE: decisions.trust.get(HEAD, 0.0)}
        decisions = replace(
            decisions, drafters=decisions.drafters | {TREE}, trust=trust, branches=1
        )
    positions = _positions(trace, decisions)
    passes: list[_Pass] = []
    at = 0
    while at < len(positions):
        passes.append(_Pass(positions[at], trace, decisions, costs))
        at += 1 + sum(guess.traced.right for guess in passes[-1].kept)
    drafted = _by_drafter(passes, trace.tail, costs).items()
    return SpeculationStats(
        tokens=trace.tokens,
        passes=len(passes),
        by_drafter={HEAD if stand_in and name == TREE else name: one for name, one in drafted},
        by_position=_by_position([guess for one in passes for guess in one.kept]),
        priced_ms=sum(one.ms for one in passes) - prompt_ms(positions[0].rows, costs, trace.shape)
        if passes
        else 0.0,
        plain_ms=plain_ms(trace, costs),
    )


def plain_ms(trace: Trace, costs: CostCurve) -> float:
    free, shape = len(trace.positions), trace.shape
    ms = free * costs.price(1, 1, shape) + (trace.tokens - free) * costs.price(1, 0, shape)
    return ms - prompt_ms(trace.positions[0].rows if free else 0, costs, shape) if ms else 0.0


def prompt_ms(rows: int, costs: CostCurve, shape: AnswerShape) -> float:
    """Plain decoding's first pass, which needs logits only if the first position has one row."""
    return costs.price(1, rows == 1, shape)


def _positions(trace: Trace, decisions: Decisions) -> tuple[TracedPosition, ...]:
    if trace.lookups and decisions.drafters.intersection(trace.guess_ms).issubset(LOOKUPS):
        return trace.lookups
    if trace.denoised and DENOISER in decisions.drafters:
        return trace.denoised
    return trace.general if trace.general and decisions.head == "general" else trace.positions


def _tree_stands_in(decisions: Decisions, guess_ms: Mapping[DrafterName, float]) -> bool:
    """Whether one branch of the traced tree stands in for the MTP head, which was not traced."""
    as_chain = decisions.branches == 1 or TREE not in decisions.drafters
    return TREE in guess_ms and HEAD in decisions.drafters and as_chain


@dataclass(frozen=True, eq=False)
class _Guess:
    traced: TracedGuess
    index: int
    drafter: DrafterName
    depth: int
    survival: float
    rollback_weight: float

    @property
    def rows(self) -> int:
        return self.traced.rows


class _Pass:
    def __init__(
        self,
        position: TracedPosition,
        trace: Trace,
        decisions: Decisions,
        costs: CostCurve,
    ) -> None:
        self.position = position
        self.drawn: list[_Guess] = []
        self.ms = 0.0
        self._decisions = decisions
        self._guess_ms = trace.guess_ms
        self._head_floor = costs.head_floor
        nodes = self._grow(costs.break_even)
        self.kept = schedule(nodes, costs, rows=position.rows, answers=1, room=MAX_BLOCK)
        self.ms += costs.price(
            position.rows + sum(one.rows for one in self.kept), 1 + len(self.kept), trace.shape
        )

    def _grow(self, floor: float) -> Iterator[_Guess]:
        for guess in best_first(self._children, self._decisions, floor, self._decisions.branches):
            self.drawn.append(guess)
            yield guess

    def _children(self, path: list[_Guess]) -> Iterator[_Guess]:
        decisions, draft = self._decisions, self.position.draft
        parent, survival = (path[-1].index, path[-1].survival) if path else (-1, 1.0)
        ask_heads = parent < 0 or survival >= self._head_floor
        enabled = decisions.drafters if ask_heads else decisions.drafters.intersection(LOOKUPS)
        asked = enabled.intersection(
            LOOKUPS + (self.position if parent < 0 else draft[parent]).heads
        )
        self.ms += sum(ms for name, ms in self._guess_ms.items() if name in asked)
        for index, traced in enumerate(draft):
            if traced.parent != parent:
                continue
            chances = [
                (sigmoid(odds + decisions.trust.get(name, 0.0)), name)
                for name, odds in filter(None, [(traced.drafter, traced.odds), traced.runner_up])
                if name in enabled
            ]
            if chances and (best := max(chances))[0] >= decisions.threshold:
                weight = decisions.rollback_weight
                yield _Guess(traced, index, best[1], len(path) + 1, survival * best[0], weight)


def _by_drafter(
    passes: list[_Pass], tail: int, costs: CostCurve
) -> dict[DrafterName, DrafterStats]:
    kept = [guess for one in passes for guess in one.kept]
    right = [guess for guess in kept if guess.traced.right]
    forced = sum(one.position.rows - 1 for one in passes) + sum(guess.rows - 1 for guess in right)
    proposed = Counter[DrafterName](guess.drafter for one in passes for guess in one.drawn)
    scheduled = Counter[DrafterName](guess.drafter for guess in kept)
    accepted = Counter[DrafterName](guess.drafter for guess in right)
    for counts in (proposed, scheduled, accepted):
        counts["schema_rule"] += forced + tail
    return tallies(proposed, scheduled, accepted, costs)


def _by_position(kept: list[_Guess]) -> tuple[tuple[int, int], ...]:
    scheduled = Counter(guess.depth for guess in kept)
    accepted = Counter(guess.depth for guess in kept if guess.traced.right)
    return tuple((scheduled[depth], accepted[depth]) for depth in sorted(scheduled))
