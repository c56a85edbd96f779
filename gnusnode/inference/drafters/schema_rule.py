"""The rule drafter: tokens that a grammar leaves no choice about (§24.5).

It does not guess. Plain decoding forces the same tokens, so they need no logits and are never
rejected. Whether a token is forced depends on the tokens before it alone, however they arrived.
"""

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from gnusnode.base.errors import BadRequest


class GrammarState:
    """A position in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self._start = matcher  # Only copies move on.
        self._tokens: list[int] = []
        self._masked = 0  # how many tokens the matcher's cached mask may depend on

    @classmethod
    def compile(cls, grammar: str, tokenizer: LLTokenizer) -> "GrammarState":
        rule = cls(LLMatcher(tokenizer, grammar, log_level=0))
        rule._check()
        return rule

    def copy(self) -> "GrammarState":
        other = GrammarState(self._matcher.deep_copy())
        other._start, other._tokens, other._masked = self._start, self._tokens.copy(), self._masked
        return other

    @property
    def complete(self) -> bool:
        """Nothing may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> bytes:
        """A bit for each token that may come next, lowest first."""
        mask = self._matcher.compute_bitmask()
        self._masked = max(self._masked, len(self._tokens))
        self._check()
        return mask

    def allowed(self, vocab_size: int) -> NDArray[np.intp]:
        """Every token that may come next, in rising order."""
        return np.flatnonzero(self.flags(vocab_size))

    def flags(self, vocab_size: int) -> NDArray[np.bool_]:
        """For each token, whether it may come next."""
        mask = np.frombuffer(self.mask(), np.uint8)
        return np.unpackbits(mask, count=vocab_size, bitorder="little").view(bool)

    def advance(self, token: int) -> list[int]:
        """Move past a chosen token and all that it forces, and return the forced ones."""
        self.follow([token])
        return self.force()

    def force(self) -> list[int]:
        forced: list[int] = []
        while not self._matcher.is_stopped() and (run := self._matcher.compute_ff_tokens()):
            self.follow(run)
            forced += run
        self._check()
        return forced

    def follow(self, tokens: list[int]) -> None:
        """Move past tokens that are known to fit, the forced ones among them."""
        if self._masked > len(self._tokens):
            self._replace_cached_mask()
        self._matcher.consume_tokens(tokens)
        self._tokens += tokens

    def rewind(self, tokens: int) -> None:
        self._matcher.rollback(tokens)
        del self._tokens[len(self._tokens) - tokens :]

    def _replace_cached_mask(self) -> None:
        """llguidance keeps its latest mask through a rollback, and would serve it on another path
        that looks alike. Only a mask computed where no bytes are forced takes its place.
        """
        kept = len(self._tokens)
        while kept and self._matcher.compute_ff_bytes():
            self._matcher.rollback(1)
            kept -= 1
        if kept:
            self._matcher.compute_bitmask()
        else:
            self._matcher = self._start.deep_copy()
        self._matcher.consume_tokens(self._tokens[kept:])
        self._masked = kept

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n<state>")[0]
            raise BadRequest(f"The grammar cannot be enforced: {cause}", code="invalid_grammar")
