"""Guess that text repeats: whatever followed the longest match in the request follows again."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from gnusnode.base.constants import DrafterName
from gnusnode.inference.drafters.drafter import DraftContext, DraftRequest, Guess, Guesser

# Match lengths, and how often an undisputed match of that length is right.
CHANCES = {1: 0.28, 2: 0.45, 3: 0.55, 4: 0.65, 7: 0.8, 12: 0.9, 24: 0.97}
LONGEST = max(CHANCES)
MAX_MATCHES = 8  # the latest of that length
PROMPT, ANSWER, PREDICTION = range(3)


class TokenNormalizer(dict[int, str]):
    """A character for each token, the same for all its variants in case and leading space.

    A value that is copied from a sentence into quotes changes its first token in just that way.
    """

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._first: dict[bytes, int] = {}

    def __missing__(self, token: int) -> str:
        word = self._piece(token).removeprefix(b" ").lower()
        self[token] = chr(self._first.setdefault(word, token) if word.isalpha() else token)
        return self[token]

    def spell(self, tokens: Sequence[int]) -> str:
        return "".join(map(self.__getitem__, tokens))


class ContextLookup:
    """The n-gram drafter, which searches the prompt, the answer so far and any prediction."""

    name: DrafterName = "context_lookup"

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._spellings = TokenNormalizer(piece)

    def open(self, draft_request: DraftRequest) -> Guesser:
        return NgramSearch(draft_request, self._spellings)


class NgramSearch:
    """One request as strings, with a character a token. Searching them beats building an index."""

    def __init__(self, draft_request: DraftRequest, spellings: TokenNormalizer) -> None:
        prompt, prediction = draft_request.prompt, draft_request.prediction
        self._spell, self._start = spellings.spell, len(prompt)
        self._text = self._spell(prompt)  # and then what is committed of the answer
        self._predicted = prompt + prediction if prediction else ()
        self._predicted_text = self._spell(self._predicted)

    def __call__(self, path: DraftContext) -> list[Guess]:
        self._text += self._spell(path.tokens[len(self._text) : path.committed])
        tail = self._text[-LONGEST:] + self._spell(path.tokens[path.committed :])
        # A match needs a token after it, so the last is not searched.
        searched, predicted, longest = self._text[:-1], self._predicted_text[:-1], ""
        for length in CHANCES:
            ngram = tail[-length:]
            if len(ngram) < length or not (ngram in searched or ngram in predicted):
                break
            longest = ngram
        if not longest:
            return []
        latest = islice(self._followers(longest, path.tokens), MAX_MATCHES)
        return _likeliest(list(latest), len(longest))

    def _followers(self, ngram: str, tokens: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The token after each match, the latest first, with its source."""
        for source, text, originals, start, end in (
            (ANSWER, self._text, tokens, self._start, len(self._text)),
            (PREDICTION, self._predicted_text, self._predicted, self._start, len(self._predicted)),
            (PROMPT, self._text, tokens, 0, self._start),
        ):
            while (at := text.rfind(ngram, max(start - len(ngram), 0), end - 1)) >= 0:
                end = at + len(ngram)
                yield originals[end], source


def _likeliest(followers: list[tuple[int, int]], length: int) -> list[Guess]:
    """The commonest followers; among equals, the latest."""
    counts: dict[int, int] = {}
    sources: dict[int, int] = {}
    for token, source in followers:
        counts[token] = counts.get(token, 0) + 1
        sources[token] = max(sources.get(token, PROMPT), source)
    guesses = []
    for token in sorted(counts, key=counts.__getitem__, reverse=True)[:2]:
        undisputed = 1 - (1 - CHANCES[length]) ** counts[token] ** 0.5
        chance = undisputed * counts[token] / len(followers)
        evidence = length * 6 + sources[token] * 2 + (len(counts) > 1)
        guesses.append(Guess(token, chance, evidence, sources[token] == PREDICTION))
    return guesses
