"""A few passes that show how a back end behaves on this machine."""

import hashlib
import time
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gnusnode.model.forward import Floats, Row
from gnusnode.model.llama.context import LlamaContext

_CUTS = (0, 1, 3, 8)  # passes of 1, 2 and 5 rows, as in decoding
_SCORED = _CUTS[-1]


@dataclass(frozen=True)
class SelfTestResult:
    """The logits and the time of a few fixed passes."""

    logits: Floats
    exact: bool  # whether one long pass and several short ones gave the same bytes
    seconds: float  # for the short ones, of this thread's time, which other programs hardly change

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.logits.tobytes()).hexdigest()

    def distance(self, reference: "SelfTestResult") -> float:
        """The difference, as a share of what tells the reference's rows apart. NaN if broken."""
        with np.errstate(all="ignore"):
            error = _centred(self.logits - reference.logits)
            return float(error.std() / _centred(reference.logits).std())


def probe(context: LlamaContext, *, thorough: bool = False) -> SelfTestResult:
    """Uses sequence 0, and leaves it empty. A thorough probe runs the longest pass there is."""
    length = context.max_rows if thorough else _SCORED
    rows = [Row((1000 + 37 * i) % context.vocab_size, i, (0,), i < _SCORED) for i in range(length)]
    whole = context.run(rows).logits.copy()
    context.truncate(0, 0)
    started = time.thread_time()
    parts = [context.run(rows[first:end]).logits.copy() for first, end in pairwise(_CUTS)]
    seconds = time.thread_time() - started
    context.truncate(0, 0)
    return SelfTestResult(whole, np.concatenate(parts).tobytes() == whole.tobytes(), seconds)


def _centred(logits: Floats) -> Floats:
    """Without each row's level, which softmax ignores, or each token's, which needs no context."""
    by_row: Floats = logits - logits.mean(axis=1, keepdims=True)
    centred: Floats = by_row - by_row.mean(axis=0)
    return centred
