"""What the engine asks of a specialist's output head. All of it runs on the model's thread."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.drafters.drafter import Guess
from gnusnode.inference.model.forward import Floats, PassOutput

State = NDArray[np.float16]  # the output layer's input at one position
STATE_ONLY = b"\1"  # a row's mask, which spares the output layer where only the state is wanted


class SteeredLogits(NamedTuple):
    """What replaces the model's logits at one choice."""

    logits: Floats
    logprobs: Mapping[int, float]  # what each likely token adds to the answer's log-probability


class Guide(Protocol):
    """An output head, at work on one answer."""

    first_state: int | None  # where in the prompt the states that it reads begin, if it reads any

    def read(self, states: Mapping[int, State]) -> None:
        """Called once, before the first choice, if it has a `first_state`."""

    def steer(
        self, logits: Floats, state: State, allowed: NDArray[np.bool_], answer: list[int]
    ) -> SteeredLogits | None:
        """None leaves the logits as they are. It must depend on nothing but what it has read."""

    def guess(self, answer: list[int]) -> Sequence[Guess]:
        """The token that it would have follow this start of an answer."""


def state_of(scores: PassOutput, line: int) -> State:
    """A recurrent model gives none, so its heads have states of no width."""
    if scores.hidden is None:
        return np.empty(0, np.float16)
    return np.asarray(np.clip(scores.hidden[line], -60_000, 60_000), np.float16)
