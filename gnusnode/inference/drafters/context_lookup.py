"""Guess that text repeats: whatever followed the longest match in the request follows again."""

from collections.abc import Callable, Sequence

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser

# Match lengths, longest first, and how often an undisputed match of that length is right.
CHANCES = {24: 0.97, 12: 0.9, 7: 0.8, 4: 0.65, 3: 0.55, 2: 0.45, 1: 0.28}
LONGEST = max(CHANCES)
PROMPT, ANSWER, PREDICTION = range(3)


class TokenNormalizer(dict[int, int]):
    """A map from each token to one that stands for all its variants in case and leading space.

    A value that is copied from a sentence into quotes changes its first token in just that way.
    """

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._first: dict[bytes, int] = {}

    def __missing__(self, token: int) -> int:
        word = self._piece(token).removeprefix(b" ").lower()
        self[token] = self._first.setdefault(word, token) if word.isalpha() else token
        return self[token]


class ContextLookup:
    """The n-gram drafter, which searches the prompt, the answer so far and any prediction."""

    name: DrafterName = "context_lookup"

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._spellings = TokenNormalizer(piece)

    def open(self, draft_request: DraftRequest) -> Guesser:
        return NgramIndex(draft_request, self._spellings)


class NgramIndex:
    """An index of what followed each n-gram in one request, oldest first, with its source."""

    def __init__(self, draft_request: DraftRequest, spellings: TokenNormalizer) -> None:
        self._spelling = spellings.__getitem__
        self._followers: dict[tuple[int, ...], list[tuple[int, int]]] = {}
        self._indexed = len(draft_request.prompt)
        self._add(draft_request.prompt, 1, len(draft_request.prompt), PROMPT)
        if draft_request.prediction:
            predicted = draft_request.prompt + draft_request.prediction
            self._add(predicted, len(draft_request.prompt), len(predicted), PREDICTION)

    def __call__(self, path: DraftContext) -> list[Guess]:
        if self._indexed < path.committed:
            self._add(path.tokens, self._indexed, path.committed, ANSWER)
            self._indexed = path.committed
        tail = tuple(map(self._spelling, path.tokens[-LONGEST:]))
        for length in CHANCES:
            if length <= len(tail) and (followers := self._followers.get(tail[-length:])):
                return _likeliest(followers[-8:], length)
        return []

    def _add(self, tokens: Sequence[int], start: int, end: int, source: int) -> None:
        first = max(start - LONGEST, 0)
        spelt = tuple(map(self._spelling, tokens[first:end]))
        for at in range(start - first, end - first):
            follower = (tokens[first + at], source)
            for length in CHANCES:
                if length <= at:
                    self._followers.setdefault(spelt[at - length : at], []).append(follower)


def _likeliest(followers: list[tuple[int, int]], length: int) -> list[Guess]:
    """The commonest followers; among equals, the latest."""
    counts: dict[int, int] = {}
    sources: dict[int, int] = {}
    for token, source in reversed(followers):
        counts[token] = counts.get(token, 0) + 1
        sources[token] = max(sources.get(token, PROMPT), source)
    guesses = []
    for token in sorted(counts, key=counts.__getitem__, reverse=True)[:2]:
        undisputed = 1 - (1 - CHANCES[length]) ** counts[token] ** 0.5
        chance = undisputed * counts[token] / len(followers)
        evidence = length * 6 + sources[token] * 2 + (len(counts) > 1)
        guesses.append(Guess(token, chance, evidence, sources[token] == PREDICTION))
    return guesses
