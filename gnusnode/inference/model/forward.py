"""What goes into a model pass and what comes out."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Tokens = NDArray[np.intp]

MAX_RANKED = 128  # as in kernels/c/output.h


@dataclass(frozen=True, eq=False)
class Adapter:
    """A handle on a LoRA adapter that a model has loaded."""

    name: str
    shares_passes: bool  # whether rows of the bare model and of other adapters may be in its pass


class Row(NamedTuple):
    """One token of a pass. It attends to the earlier positions of its first sequence."""

    token: int
    position: int
    sequences: tuple[int, ...]  # several where branches of a tree share the token
    scored: bool  # whether the logits that follow it are wanted
    adapter: Adapter | None = None  # the same for every row of a sequence
    # A bit for each token, lowest first. Where it is clear, the logit may be left at -inf.
    allowed: bytes | None = None
    searched: bool = False  # whether a `LogitSearch` may stand for its logits, which costs less


class LogitSearch(Protocol):
    """One row's logits, of which only bounds are known until some are asked for."""

    def __call__(
        self, count: int, margin: float, unranked: Collection[int]
    ) -> tuple[Tokens, Floats]:
        """Allowed tokens in rising order, and their exact logits.

        They include all that are both among the `count` best, ties too, and within `margin` of the
        best. `unranked` tokens are found as others are, but never count as one of the best.
        """


@dataclass(frozen=True)
class PassOutput:
    """One line for each scored row, in order. The next pass overwrites all of it."""

    logits: Floats
    hidden: Floats | None  # the output layer's input, if it was asked for
    searches: Mapping[int, LogitSearch] = field(default_factory=dict)  # these lines lack `logits`

    def logits_at(self, line: int) -> Floats | LogitSearch:
        return self.searches.get(line) or self.logits[line]


class CacheFull(Exception):
    """The KV cache has no room for the pass, and is as it was before."""
