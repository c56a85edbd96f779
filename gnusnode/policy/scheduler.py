"""The confidence scheduler (§24.6): which guesses are worth a place in the next pass.

Every token of an answer is fed to the model once, sooner or later, so an accepted row costs
nothing extra. What a pass really spends is its fixed cost and its rejected rows. The scheduler
keeps the prefix of the likeliest guesses that spends least for each token that it expects.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from gnusnode.policy.costs import CostCurve


class DraftCandidate(Protocol):
    @property
    def survival(self) -> float:
        """The chance that this guess and all before it are accepted."""

    @property
    def rows(self) -> int:
        """The guess, and the tokens that it forces."""

    @property
    def rollback_weight(self) -> float: ...


B = TypeVar("B", bound=DraftCandidate)


def schedule(bids: Iterable[B], costs: CostCurve, *, rows: int, answers: int, room: int) -> list[B]:
    """Choose from `bids`, likeliest first, for a pass that has `rows` rows and yields `answers`
    tokens in any case, and has `room` for more. Bids are drawn only while they may pay.
    """
    drawn: list[B] = []
    tokens, useful, penalty = float(answers), 0.0, 0.0
    sunk = costs.row_ms * (rows - answers)
    best, kept = tokens / (costs(rows) - sunk), 0
    for bid in bids:
        room -= bid.rows
        if room < 0:
            break
        drawn.append(bid)
        rows += bid.rows
        tokens += bid.survival
        useful += bid.survival * (bid.rows - 1)
        penalty += (1 - bid.survival) * bid.rows * (bid.rollback_weight - 1)
        spent = costs(rows) - sunk + costs.row_ms * (penalty - useful)
        if tokens > best * spent:
            best, kept = tokens / spent, len(drawn)
        discount = costs.row_ms * (1 - bid.survival) * max(1 - bid.rollback_weight, 0)
        if bid.survival <= best * (costs.cheapest_row(rows) - discount):
            break  # No later bid is likelier than this one, so none can pay.
    return drawn[:kept]
