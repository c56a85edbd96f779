"""How well a head guesses some answers. It runs as in serving, but without the grammar."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gnusnode.inference.drafters.drafter import DraftContext
from gnusnode.inference.drafters.heads.architecture import CUE
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.inference import HeadSession, Hole
from gnusnode.inference.drafters.heads.recent_answers import TrainingSample

ROW_COST = 0.25  # about what a guess's row costs on a CPU, where a right guess saves 1
MIN_GAIN = 0.05  # below this a head does not pay for asking it
_RUNS = (6, 3, 2, 1)  # lengths of match, for a stand-in for the context lookup


class GuessResult(NamedTuple):
    """How a head did at one position."""

    probability: float  # of the first guess, uncalibrated
    first: bool  # whether the first guess was right
    either: bool  # or the second
    new: bool  # whether a lookup would have guessed something else


@dataclass(frozen=True)
class HeadScore:
    """A head's top-1 and top-2 accuracy on some answers, and the passes that it would save."""

    positions: int
    first: float
    either: float
    gain: float  # sum(right - ROW_COST) / positions, over new guesses with a chance > ROW_COST

    def beats(self, incumbent: "HeadScore | None") -> bool:
        return self.gain > max(incumbent.gain if incumbent else 0, MIN_GAIN)


def score(head: Head, samples: Iterable[TrainingSample]) -> HeadScore:
    return score_of(head, [result for sample in samples for result in first_guesses(head, sample)])


def score_of(head: Head, results: Sequence[GuessResult]) -> HeadScore:
    """Guesses that a lookup would also make add no gain, since a lookup is cheaper."""
    likely = (each for each in results if head.calibrated(each.probability) > ROW_COST)
    gains = [each.first - ROW_COST for each in likely if each.new]
    count = max(len(results), 1)
    first, either = sum(each.first for each in results), sum(each.either for each in results)
    return HeadScore(len(results), first / count, either / count, sum(gains) / count)


def first_guesses(head: Head, sample: TrainingSample) -> Iterator[GuessResult]:
    """A draft's first guess, at every position where one could begin."""
    recorded = sample.recorded
    tokens, free = recorded.tokens.tolist(), recorded.free.tolist()
    session, copies = HeadSession(head, recorded.start), _copies(tokens)
    for chosen, at, hidden in zip(free, free[1:], sample.hidden.astype(np.float32), strict=False):
        path = DraftContext(tokens[:at], at, 0, None, hidden, chosen)
        if head.label.denoiser:
            best = session.choose(session.denoise(path, [Hole(path.tokens[-CUE:])])[0], 2, None)
        else:
            best = session.guess(path)[:2]
        right = [choice.token == tokens[at] for choice in best]
        if best:
            yield GuessResult(
                best[0].probability, right[0], any(right), best[0].token != copies[at]
            )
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
