"""Running a head for one request."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gnusnode.inference.drafters.drafter import DraftContext
from gnusnode.inference.drafters.heads import architecture
from gnusnode.inference.drafters.heads.architecture import (
    AGES,
    BEST,
    CUE,
    HOLES,
    WINDOW,
    CopyWindow,
)
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.native import NativeHeadSession
from gnusnode.inference.drafters.heads.recent_answers import Ints
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.model.forward import Floats

_CAPACITY = 2 * WINDOW
_DISTANCES = np.arange(WINDOW, 0, -1, dtype=np.float32)


class TokenProbability(NamedTuple):
    """A token, with the softmax's total over its shortlist entry and its places in the text."""

    token: int
    probability: float  # before `Head.calibrated`


class Hole(NamedTuple):
    """The denoiser's input for one free choice of its block."""

    cue: Sequence[int] = ()  # the tokens before it, as far as they are known
    fill: int | None = None


class HeadSession:
    """A head's state for one request: the text that it may copy from, and its token vectors."""

    def __init__(self, head: Head, start: int) -> None:
        """The answer begins at position `start` of every path."""
        self.head = head
        self._start = start
        self._tokens = np.full(_CAPACITY, -1, np.int32)
        self._vectors = np.zeros((_CAPACITY, head.label.shape.rank), np.float32)
        self._first = -_CAPACITY  # the position that these two begin with
        self._final = 0  # up to this position they cannot change
        self._chosen = -1
        self._state = np.zeros(0, np.float32)
        self._window = self._tokens[:0]
        self._by_token = np.empty(head.vocab_size, np.float32)  # only candidates' entries are set
        self._native = head.native and NativeHeadSession(head.native, self._tokens, self._vectors)

    def guess(self, path: DraftContext) -> list[TokenProbability]:
        """The likeliest few next tokens. The grammar allows the first."""
        span = self._follow(path)
        if not self._native:
            cues = self._tokens[span][None, : -CUE - 1 : -1]
            cue_vectors = self._vectors[span][None, : -CUE - 1 : -1]
            text = self._text(path, span, cues)
            logits = architecture.predict(
                self.head, self._absorb(path), _age(path), cue_vectors, text
            )
            return self.choose(_softmax(logits[0]), BEST, path.rule)
        hidden = path.hidden if path.chosen != self._chosen else None
        self._chosen, window = path.chosen, len(self._window)
        answered = len(path.tokens) - self._start
        best = self._native.guess(hidden, _age(path), span.start, window, answered)
        if best and path.rule and not path.rule.allows(best[0][0]):
            return self.choose(self._native.probabilities(window), BEST, path.rule)
        return [TokenProbability(*each) for each in best]

    def denoise(self, path: DraftContext, holes: Sequence[Hole]) -> Floats:
        """The probabilities for each hole of a block that begins where the path ends."""
        cues = np.full((HOLES, CUE), -2, np.int32)
        cue_vectors = np.zeros((HOLES, CUE, self.head.label.shape.rank), np.float32)
        fills = np.zeros_like(cue_vectors[:, 0])
        for index, hole in enumerate(holes):
            for back, token in enumerate(hole.cue[: -CUE - 1 : -1]):
                cues[index, back], cue_vectors[index, back] = token, self.head.vector(token)
            if hole.fill is not None:
                fills[index] = self.head.vector(hole.fill)
        state, text = self._absorb(path), self._text(path, self._follow(path), cues)
        return _softmax(
            architecture.denoise(self.head, state, _age(path), cue_vectors, fills, text)
        )

    def choose(
        self, probabilities: Floats, count: int, rule: GrammarState | None
    ) -> list[TokenProbability]:
        """The likeliest tokens that the grammar allows, by the latest call's probabilities."""
        shortlist, by_token = self.head.shortlist, self._by_token
        candidates = np.concatenate([shortlist, self._window])
        by_token[self._window] = 0
        by_token[shortlist] = probabilities[: len(shortlist)]
        np.add.at(by_token, self._window, probabilities[len(shortlist) : -1])
        shares = by_token[candidates]
        best = _best(candidates, shares.copy(), count)
        if rule is None or not best or rule.allows(best[0].token):
            return best
        # The mask costs more than the head's last layer, so it is a last resort.
        mask = rule.mask()
        allowed = np.frombuffer(mask, np.uint8)[candidates >> 3] >> (candidates & 7) & 1
        shares *= allowed
        others = int.from_bytes(mask).bit_count() / len(by_token)
        left = probabilities[:-1] @ allowed + probabilities[-1] * others
        return _best(candidates, shares / max(left, 1e-30), count)

    def _absorb(self, path: DraftContext) -> Floats:
        if path.chosen != self._chosen:
            self._chosen, self._state = path.chosen, architecture.absorb(self.head, path.hidden)
        return self._state

    def _follow(self, path: DraftContext) -> slice:
        """Catch up with the path, and say where its window lies, with the CUE tokens before it."""
        end = len(path.tokens)
        begin = max(end - WINDOW, 0) - CUE
        if begin < self._first or end - self._first > _CAPACITY:
            self._restart(path, begin)
        for position in range(max(self._final, self._first, 0), end):
            token = self._tokens[position - self._first] = path.tokens[position]
            self._vectors[position - self._first] = self.head.vector(token)
        self._final = path.committed
        span = slice(begin - self._first, end - self._first)
        self._window = self._tokens[span][CUE:]
        return span

    def _restart(self, path: DraftContext, begin: int) -> None:
        self._first = begin - WINDOW // 4  # leaves room for the path to fall back after a draft
        self._final = len(path.tokens)
        blank = max(-self._first, 0)
        tokens = path.tokens[self._first + blank :]
        self._tokens[:blank], self._vectors[:blank] = -1, 0
        self._tokens[blank : blank + len(tokens)] = tokens
        self._vectors[blank : blank + len(tokens)] = self.head.vectors(tokens)

    def _text(self, path: DraftContext, span: slice, cues: Ints) -> CopyWindow:
        tokens, vectors = self._tokens[span], self._vectors[span]
        distance = np.tile(_DISTANCES[CUE - len(tokens) :], (len(cues), 1))
        answered = distance <= len(path.tokens) - self._start
        return CopyWindow(vectors, architecture.find_clues(tokens, cues, distance, answered), 0)


def _age(path: DraftContext) -> int:
    return min(len(path.tokens) - 1 - path.chosen, AGES - 1)


def _softmax(logits: Floats) -> Floats:
    probabilities: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities /= probabilities.sum(axis=-1, keepdims=True)
    return probabilities


def _best(candidates: Ints, shares: Floats, count: int) -> list[TokenProbability]:
    """The likeliest distinct tokens; a candidate may repeat. It overwrites `shares`."""
    best: list[TokenProbability] = []
    while len(best) < count and shares[top := shares.argmax()] > 0:
        best.append(TokenProbability(int(candidates[top]), float(shares[top])))
        shares[candidates == candidates[top]] = 0
    return best
