"""What goes into a model pass and what comes out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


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


@dataclass(frozen=True)
class PassOutput:
    """One line for each scored row, in order. The next pass overwrites both arrays."""

    logits: Floats
    hidden: Floats | None  # the output layer's input, if it was asked for


class CacheFull(Exception):
    """The KV cache has no room for the pass, and is as it was before."""
