"""The structure that a specialist's examples share, which warms the graph when it is installed."""

from collections import Counter
from collections.abc import Iterator, Sequence

MAX_RUNS = 256
MAX_RUN_TOKENS = 128
MIN_ANSWERS = 3  # what fewer answers have is one example's text, and not structure
_NGRAM = 3

Tokens = tuple[int, ...]


def recurring_runs(answers: Sequence[Sequence[int]]) -> tuple[Tokens, ...]:
    """The runs of tokens in which every trigram occurs in several different answers."""
    distinct = dict.fromkeys(map(tuple, answers))
    counts = Counter(ngram for answer in distinct for ngram in set(_ngrams(answer)))
    runs = [run[:MAX_RUN_TOKENS] for answer in distinct for run in _runs(answer, counts)]
    return tuple(runs[:: -(-len(runs) // MAX_RUNS) or 1])  # evenly, since a file may be sorted


def _ngrams(answer: Tokens) -> list[Tokens]:
    return [answer[at : at + _NGRAM] for at in range(len(answer) - _NGRAM + 1)]


def _runs(answer: Tokens, counts: Counter[Tokens]) -> Iterator[Tokens]:
    run: Tokens = ()
    for ngram in _ngrams(answer):
        if counts[ngram] >= MIN_ANSWERS:
            run = (*run, ngram[-1]) if run else ngram
        elif run:
            yield run
            run = ()
    if run:
        yield run
