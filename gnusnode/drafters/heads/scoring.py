"""How well a head guesses some answers. It runs as it does when serving, but for the grammar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnusnode.drafters.drafter import DraftContext
from gnusnode.drafters.heads.architecture import CUE
from gnusnode.drafters.heads.head import Head
from gnusnode.drafters.heads.inference import HeadSession, Hole
from gnusnode.drafters.heads.recent_answers import TrainingSample

ROW_COST = 0.25  # about what a guess's row costs on a CPU, where a right guess saves 1
MIN_MERIT = 0.05  # below this a head does not pay for asking it
_RUNS = (6, 3, 2, 1)  # lengths of match, for a stand-in for the context lookup


class GuessResult(NamedTuple):
    share: float  # of the vote, for the first guess
    first: bool  # whether the first guess was right
    either: bool  # or the second
    new: bool  # whether a lookup would have guessed something else


@dataclass(frozen=True)
class HeadScore:
    positions: int
    first: float
    either: float
    merit: float  # passes saved at each position, by the new guesses that it would bet on

    def beats(self, rival: "HeadScore | None") -> bool:
        return self.merit > max(rival.merit if rival else 0, MIN_MERIT)


def score(head: Head, samples: Iterable[TrainingSample]) -> HeadScore:
    return score_of(head, [attempt for sample in samples for attempt in attempts(head, sample)])


def score_of(head: Head, tried: Sequence[GuessResult]) -> HeadScore:
    """Even an untrained network can copy. It earns nothing by that, as lookups do it for less."""
    likely = (each for each in tried if head.calibrated(each.share) > ROW_COST)
    bets = [each.first - ROW_COST for each in likely if each.new]
    count = max(len(tried), 1)
    first, either = sum(each.first for each in tried), sum(each.either for each in tried)
    return HeadScore(len(tried), first / count, either / count, sum(bets) / count)


def attempts(head: Head, sample: TrainingSample) -> Iterator[GuessResult]:
    """A draft's first guess, at every position where one could begin."""
    transcript = sample.transcript
    tokens, free = transcript.tokens.tolist(), transcript.free.tolist()
    reading, copies = HeadSession(head, transcript.start), _copies(tokens)
    for chosen, at, hidden in zip(free, free[1:], sample.hidden.astype(np.float32), strict=False):
        path = DraftContext(tokens[:at], at, 0, None, hidden, chosen)
        if head.label.denoiser:
            best = reading.choose(reading.denoise(path, [Hole(path.tokens[-CUE:])])[0], 2, None)
        else:
            best = reading.guess(path)
        right = [choice.token == tokens[at] for choice in best]
        if best:
            yield GuessResult(best[0].share, right[0], any(right), best[0].token != copies[at])
        else:
            yield GuessResult(0, False, False, False)


def _copies(tokens: Sequence[int]) -> list[int | None]:
    """For each position, what last followed the longest run of tokens that stands before it."""
    followers: dict[tuple[int, ...], int] = {}
    copies = []
    for at, token in enumerate(tokens):
        runs = [tuple(tokens[at - length : at]) for length in _RUNS if length <= at]
        copies.append(next((followers[run] for run in runs if run in followers), None))
        followers.update(dict.fromkeys(runs, token))
    return copies
