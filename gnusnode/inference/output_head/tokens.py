"""The head's second part, which corrects the model's logits at each free choice."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gnusnode.inference.engine.decoding.sampler import largest
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.output_head.arithmetic import Array, LinearMap

FLAGS = 3  # the token is in the request; it follows the previous token there; it holds a quote
_FEW = 400  # Where the grammar allows no more tokens than this, all are candidates.
_TOP = 32
_TAIL = 2.0  # how far below the top ones a token is put whose logit was not kept


@dataclass(frozen=True, eq=False)
class TokenCandidates:
    """The tokens that are weighed at one choice, with their logits less the best."""

    tokens: Array  # in rising order
    logits: Array
    tail: float | None  # the logit that stands for any other token; None if there is no other

    @classmethod
    def of(cls, logits: Array, allowed: Array, copied: Array) -> "TokenCandidates":
        """The likeliest tokens of those that the mask `allowed` has, and the request's own."""
        tokens = np.flatnonzero(allowed)
        if len(tokens) <= _FEW:
            return cls(tokens.astype(np.int32), logits[tokens] - logits[tokens].max(), None)
        top = tokens[largest(logits[tokens], _TOP)]
        tokens, best = np.union1d(top, copied[allowed[copied]]), logits[top[0]]
        tail = float(logits[top[-1]] - best) - _TAIL
        return cls(tokens.astype(np.int32), logits[tokens] - best, tail)

    def widened(self, more: Array) -> "TokenCandidates":
        """With these tokens too. They get `tail`, since teaching knows them only after its pass."""
        if self.tail is None:
            return self
        tokens = np.union1d(self.tokens, more).astype(np.int32)
        logits = np.full(len(tokens), self.tail, np.float32)
        logits[np.searchsorted(tokens, self.tokens)] = self.logits
        return TokenCandidates(tokens, logits, self.tail)


@dataclass(frozen=True, eq=False)
class TokenModel:
    """A token's score is its logit times `gain`, plus its own weights' and its flags' terms."""

    gain: float
    common: Array  # the tokens that have weights of their own, in rising order
    weights: LinearMap  # of the state: a column for each of these, one for all others, the flags'

    @classmethod
    def untaught(cls) -> "TokenModel":
        return cls(1.0, np.empty(0, np.int32), LinearMap({}, np.zeros(1 + FLAGS)))

    def scores(self, candidates: TokenCandidates, flags: Array, state: Array) -> Array:
        terms = self.weights({"state": state})
        scores = self.gain * candidates.logits.astype(np.float64)
        scores += terms[columns_of(candidates.tokens, self.common)]
        for flag, term in zip(flags, terms[-FLAGS:], strict=True):
            scores += flag * term
        return scores


def columns_of(tokens: Array, common: Array) -> Array:
    return np.where(np.isin(tokens, common), np.searchsorted(common, tokens), len(common))


def copied_tokens(tokens: Sequence[int], tokenizer: Tokenizer) -> Array:
    """The request's tokens, and how each starts without its space, as it would after a quote."""
    words = {tokenizer.piece(token).strip().decode(errors="ignore") for token in tokens}
    starts = [token for word in words for token in tokenizer.encode(word)[:1]]
    return np.unique([*tokens, *starts])


def flags_of(pieces: Iterable[bytes], previous: bytes, request: bytes) -> Array:
    """A line for each flag. `previous` is the answer's last piece so far."""
    lead = previous.lstrip() if previous else b"\0"
    flags = [(each.strip() in request, lead + each in request, b'"' in each) for each in pieces]
    return np.array(flags, bool).reshape(-1, FLAGS).T
