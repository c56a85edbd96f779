"""An answer as it grows: the one place that decides what the next token is and when it ends.

Speculative and plain decoding both go through `choose` and `commit`, a token at a time. That is
why a draft can change how soon a token arrives, and never which token it is.
"""

from collections import deque
from typing import Literal

import numpy as np

from gnusnode.base.constants import DrafterName
from gnusnode.base.errors import BadRequest
from gnusnode.inference.drafters.schema_rule import GrammarState
from gnusnode.inference.engine.decoding.detokenizer import Detokenizer
from gnusnode.inference.engine.decoding.sampler import SampledToken, Sampler, logprob_of
from gnusnode.inference.engine.guide import State, SteeredLogits
from gnusnode.inference.engine.request import GenerationRequest, TextChunk, Token
from gnusnode.inference.model.forward import Floats, LogitSearch
from gnusnode.inference.model.loading import Model


class OutputState:
    """The tokens and the text of an answer so far."""

    def __init__(
        self, request: GenerationRequest, rule: GrammarState | None, model: Model, limit: int
    ) -> None:
        self.limit = limit
        self.ids: list[int] = []
        self.tokens: list[Token] = []
        self.forced: set[int] = set()  # indices into `ids`
        self.reason: Literal["stop", "length"] | None = None
        self.logprob = 0.0 if request.score and not request.resume else None
        self._rule = rule
        self._guide = request.guide
        self._piece = model.tokenizer.piece
        self._stop_tokens = model.stop_tokens
        self._sampler = Sampler(request.sampling, request.top_logprobs, request.prompt)
        self._transcript = Detokenizer(request.stop)
        self._stops_at = request.stop_check() if request.stop_check else None
        self._owed = deque(rule.force() if rule else ())
        self._released = 0

    @property
    def text(self) -> str:
        return self._transcript.text

    @property
    def owing(self) -> bool:
        """Whether the grammar forces the next token."""
        return bool(self._owed) and self.reason is None

    @property
    def searches(self) -> bool:
        """Whether `choose` can do with a search, if that keeps to the grammar."""
        return self._sampler.searches and self._guide is None and self.logprob is None

    def choose(
        self, logits: Floats | LogitSearch | None, state: State | None = None
    ) -> SampledToken:
        """The next token, which the caller must then commit. A guide needs the `state`."""
        if self._owed:
            return self._sampler.forced(self._owed[0])
        assert logits is not None
        if callable(logits):
            return self._sampler.search(logits, self.ids)
        logits, logprobs = self._steered(logits, state) or (logits, {})
        choice = self._sampler.choose(logits, self.ids, self._rule)
        if self.logprob is not None:
            known = logprobs.get(choice.token)
            self.logprob += logprob_of(choice.token, logits, self._rule) if known is None else known
        return choice

    def _steered(self, logits: Floats, state: State | None) -> SteeredLogits | None:
        if self._guide is None or state is None:
            return None
        allowed = self._rule.flags(len(logits)) if self._rule else np.ones(len(logits), bool)
        return self._guide.steer(logits, state, allowed, self.ids)

    def commit(self, choice: SampledToken, drafter: DrafterName | None) -> None:
        token = choice.token
        ends = token in self._stop_tokens
        if self._owed:
            self._owed.popleft()
            self.forced.add(len(self.ids))
        elif self._rule and not ends:
            self._owed.extend(self._rule.advance(token))
        piece = b"" if ends else self._piece(token)
        top = tuple((self._piece(rival), logprob) for rival, logprob in choice.top)
        self.ids.append(token)
        self.tokens.append(Token(token, piece, drafter, choice.logprob, top))
        self._transcript.add(piece)
        complete = self._rule and not self._owed and self._rule.complete
        stopped = self._transcript.stopped or (self._stops_at and self._stops_at(self.tokens[-1]))
        if ends or complete or stopped:
            self.reason = "stop"
        elif len(self.ids) >= self.limit:
            self.reason = "length"

    def commit_forced(self) -> None:
        while self.owing:
            self.commit(self.choose(None), "schema_rule")

    def resume(self, tokens: tuple[int, ...]) -> None:
        """Take the answer's start as given."""
        for token in tokens:
            if self.reason or (self._owed and self._owed[0] != token):
                raise BadRequest("The tokens to resume from do not fit this request.")
            self.commit(SampledToken(token), None)

    def release(self) -> TextChunk:
        """What the client has not had yet."""
        tokens, self._released = self.tokens[self._released :], len(self.tokens)
        return TextChunk(self._transcript.release(final=self.reason is not None), tuple(tokens))
