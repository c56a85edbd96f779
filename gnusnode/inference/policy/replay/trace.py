"""What the drafters would have proposed at every position of one answer. It holds no text."""

from dataclasses import dataclass
from typing import NamedTuple

from gnusnode.base.constants import DrafterName
from gnusnode.inference.policy.costs import USUAL, AnswerShape
from gnusnode.inference.policy.decisions import RequestFeatures


class TracedGuess(NamedTuple):
    """One guess of a draft, with the tokens that the grammar would force after it."""

    parent: int  # an earlier guess of the same draft, or -1
    drafter: DrafterName
    odds: float  # calibrated log-odds of acceptance, given its parent's, before the policy's trust
    rows: int  # 1, and the forced tokens
    right: bool  # it and all its ancestors match the answer
    runner_up: tuple[DrafterName, float] | None  # the next best drafter of this token, and its odds
    heads: tuple[DrafterName, ...] = ()  # those that were asked for the token after it


class TracedPosition(NamedTuple):
    """A position where the model is about to choose a token, so that a pass could begin.

    The first is the prompt's end. Plain decoding's pass there is the prompt's cost, not decoding's.
    """

    rows: int  # what that pass must feed in any case: 1, and the tokens forced after it
    draft: tuple[TracedGuess, ...]  # unpruned, parents first. A right guess skips one position
    heads: tuple[DrafterName, ...] = ()  # those that were asked for its first token


@dataclass(frozen=True)
class Trace:
    """The drafts at each position of one answer, from which replay prices any policy."""

    tenant: str
    situation: RequestFeatures
    positions: tuple[TracedPosition, ...]  # one before each free token
    guess_ms: dict[DrafterName, float]  # the mean cost of asking each drafter once
    states: tuple[tuple[int, ...], ...]  # at each, salted hashes of the last 1, 2, 4, 8 tokens
    follows: tuple[int, ...]  # at each, a salted hash of the next token
    # One drafter hides or changes another's guesses. So where heads are loaded, `positions` has
    # the role's head and no denoiser, and these have the other choices. Empty means no different.
    general: tuple[TracedPosition, ...] = ()  # with the general head
    denoised: tuple[TracedPosition, ...] = ()  # with the denoiser too
    lookups: tuple[TracedPosition, ...] = ()  # with no head
    tail: int = 0  # forced tokens after the last position's. They end the answer, with no pass
    shape: AnswerShape = USUAL
    ms: float = 0.0  # what making this trace cost
    held_up: bool = False  # whether a request was waiting by the time that it was made

    @property
    def tokens(self) -> int:
        return sum(position.rows for position in self.positions) + self.tail
