"""The protocol that every guessing back end follows. All of it runs on the model's thread."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.policy.decisions import Decisions
from gnusnode.inference.vtg.types import GraphScope


class Guess(NamedTuple):
    """A candidate for the next token."""

    token: int
    chance: float  # the drafter's own estimate; calibration corrects it
    evidence: int  # a small id for the kind of evidence; each kind is calibrated separately
    predicted: bool = False  # it comes from the client's prediction
    from_peers: bool = False  # only peers' edges lead to it


@dataclass(frozen=True)
class DraftRequest:
    """What a drafter is told about a request."""

    topic: GraphScope
    prompt: tuple[int, ...]
    prediction: tuple[int, ...]  # what the client expects the answer to be like
    decisions: Decisions
    # If the answer is sampled: what the draw will add to these tokens' logits, at a position in it.
    noise: Callable[[int, list[int]], list[float]] | None = None


@dataclass(slots=True)
class DraftContext:
    """The text to continue. It is valid for one call, which must leave it unchanged."""

    tokens: list[int]  # the prompt, the answer so far, then this branch of the draft
    committed: int  # how many of them are final; it never falls
    guesses: int  # how many of the rest were guessed, not forced
    rule: GrammarState | None  # the grammar, after `tokens`
    hidden: Floats | None  # the model's state when it chose `tokens[chosen]`, its latest choice
    chosen: int


class Guesser(Protocol):
    """A drafter's state for one request, called at each position of a draft."""

    def __call__(self, path: DraftContext) -> Sequence[Guess]:
        """Candidates for the next token, best first. The engine drops those that break the grammar.

        Only `tiny_causal_tree` has a second candidate tried as a branch.
        """


class Drafter(Protocol):
    """A source of guesses, shared by all requests."""

    @property
    def name(self) -> DrafterName: ...

    def open(self, draft_request: DraftRequest) -> Guesser | None:
        """A guesser for one request, or None if this drafter has nothing to offer it."""


NEURAL: frozenset[DrafterName] = frozenset(
    {"frozen_micro_mtp", "tiny_causal_tree", "micro_diffusion"}
)
