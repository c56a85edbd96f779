"""How well a head guesses some answers. It runs as it does when serving, but for the grammar."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnusnode.drafters.drafter import Path
from gnusnode.drafters.heads.head import Head
from gnusnode.drafters.heads.journal import Sample
from gnusnode.drafters.heads.network import CUE
from gnusnode.drafters.heads.reading import Hole, Reading

ROW_COST = 0.25  # about what a guess's row costs on a CPU, where a right guess saves 1
MIN_MERIT = 0.05  # below this a head does not pay for asking it


class Attempt(NamedTuple):
    share: float  # of the vote, for the first guess
    first: bool  # whether the first guess was right
    either: bool  # or the second


@dataclass(frozen=True)
class Score:
    positions: int
    first: float
    either: float
    merit: float  # passes saved at each position, by the guesses that the head would bet on

    def beats(self, rival: "Score | None") -> bool:
        return self.merit > max(rival.merit if rival else 0, MIN_MERIT)


def score(head: Head, samples: Iterable[Sample]) -> Score:
    tried = [attempt for sample in samples for attempt in attempts(head, sample)]
    bets = [each.first - ROW_COST for each in tried if head.calibrated(each.share) > ROW_COST]
    count = max(len(tried), 1)
    first, either = sum(each.first for each in tried), sum(each.either for each in tried)
    return Score(len(tried), first / count, either / count, sum(bets) / count)


def attempts(head: Head, sample: Sample) -> Iterator[Attempt]:
    """A draft's first guess, at every position where one could begin."""
    transcript = sample.transcript
    tokens, free = transcript.tokens.tolist(), transcript.free.tolist()
    reading = Reading(head, transcript.start)
    for chosen, at, hidden in zip(free, free[1:], sample.hidden.astype(np.float32), strict=False):
        path = Path(tokens[:at], at, 0, None, hidden, chosen)
        if head.label.denoiser:
            votes = reading.denoise(path, [Hole(path.tokens[-CUE:])])[0]
        else:
            votes = reading.predict(path)
        best = reading.choose(votes, 2, None)
        right = [choice.token == tokens[at] for choice in best]
        yield Attempt(best[0].share, right[0], any(right)) if best else Attempt(0, False, False)
