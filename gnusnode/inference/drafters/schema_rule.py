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

    @classmethod
    def compile(cls, grammar: str, tokenizer: LLTokenizer) -> "GrammarState":
        rule = cls(LLMatcher(tokenizer, grammar, log_level=0))
        rule._check()
        return rule

    def copy(self) -> "GrammarState":
        return GrammarState(self._matcher.deep_copy())

    @property
    def complete(self) -> bool:
        """Nothing may follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> bytes:
        """A bit for each token that may come next, lowest first."""
        mask = self._matcher.compute_bitmask()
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
        self._matcher.consume_token(token)
        return self.force()

    def force(self) -> list[int]:
        forced: list[int] = []
        while not self._matcher.is_stopped() and (run := self._matcher.compute_ff_tokens()):
            self._matcher.consume_tokens(run)
            forced += run
        self._check()
        return forced

    def follow(self, tokens: list[int]) -> None:
        """Move past tokens that are known to fit, the forced ones among them."""
        self._matcher.consume_tokens(tokens)

    def rewind(self, tokens: int) -> None:
        self._matcher.rollback(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n<state>")[0]
            raise BadRequest(f"The grammar cannot be enforced: {cause}", code="invalid_grammar")
