"""An output head at work on one answer.

A token's score is `w log P(token) + (1 - w) log share(token)`. P is the token model's, and the
share is that of the best proposal that goes on with the token. It depends only on the request and
the answer so far, so no draft can change it.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, islice

import numpy as np

from gnusnode.base.errors import BadRequest
from gnusnode.inference.chat.job import Alternative, Answer, Job
from gnusnode.inference.chat.prompt.builder import PreparedRequest
from gnusnode.inference.drafters.drafter import Guess
from gnusnode.inference.engine.guide import SteeredLogits
from gnusnode.inference.engine.kv_cache import common_prefix
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.loading import Model
from gnusnode.inference.output_head import arithmetic
from gnusnode.inference.output_head.arithmetic import Array
from gnusnode.inference.output_head.conversation import Conversation, words_of
from gnusnode.inference.output_head.fields import (
    ABSENT,
    NO_TOOL,
    OPEN,
    TOOL,
    FieldOption,
    FieldShape,
    Values,
    answer_of,
    as_json,
    forms_of,
    values_of,
)
from gnusnode.inference.output_head.head import OutputHead, example_vector
from gnusnode.inference.output_head.tokens import TokenCandidates, copied_tokens, flags_of
from gnusnode.inference.output_head.vocabulary import labels_of, wording_of

MAX_ALTERNATIVES = 3  # of each field
SHARPNESS = 1.3  # The product of two models is less sure than it should be.
FLOOR = 1e-4  # the share of a token that follows no proposal
_STRICT_FLOOR = 1e-30
_NEGLIGIBLE = 1e-6  # of the best proposal's probability
_UNTAUGHT_ODDS = 1 / 9  # that a value which was never taught is right, before the model is heard
_IF_CUT = 0.25  # what is left of confidence in an answer that cuts a number in two
_RULED_OUT = 30.0  # how far below the candidates all other tokens are put
_MAX_UNTAUGHT = 64
_MAX_LABEL = 200  # characters of an alternative
_SUREST_GUESS = 0.98
_END = b"\xff"  # stands for an end token. No text holds this byte


@dataclass(eq=False)
class Proposal:
    """A whole answer, as the model would write it."""

    probability: float
    text: bytes
    open: bool = False  # the text is only the answer's start, and the token model goes on
    tokens: dict[int, int] = field(default_factory=dict)  # by the bytes from each to the end


class HeadGuide:
    """Make it off the model's thread, since it may run the encoder."""

    def __init__(self, head: OutputHead, job: Job, prepared: PreparedRequest, model: Model) -> None:
        self._head, self._model, self._constraints = head, model, prepared.constraints
        prompt, tokenizer = prepared.request.prompt, model.tokenizer
        conversation = Conversation.of(job, prompt, tokenizer, encode=head.needs_encoder)
        first = int(conversation.positions[0])
        self.first_state = first if head.fields.reads_states else None
        self._familiarity = head.vectors.familiarity(example_vector(conversation, head.variant))
        self._conversation = conversation
        self._copied = copied_tokens(prompt[first:], tokenizer)
        self._marks = {token: text.encode() for text, token in self._constraints.controls.items()}
        self._marks |= dict.fromkeys(model.stop_tokens, _END)
        self._forms = forms_of(self._constraints)
        self._correction = self._corrected()
        self._options: Mapping[str, list[FieldOption]] = {}
        self._proposals: list[Proposal] = []
        self._untaught: list[Proposal] = []  # with a tool or a choice that no example had
        self._floor = FLOOR
        if self.first_state is None:
            self.read({})  # so that the prompt's own pass verifies a draft

    def read(self, states: Mapping[int, Array]) -> None:
        fields = self._head.fields
        self._options = fields.options(self._conversation, states)
        if self._correction:
            self._proposals = [self._correction]
            return
        answers = fields.propose(self._options, self._forms)
        best, values = answers[0] if answers else (0.0, {TOOL: OPEN})
        self._proposals = [
            self._proposal(*each) for each in answers if each[0] > best * _NEGLIGIBLE
        ]
        if any(self._is_marked_number(*each) for each in values.items()):
            self._floor = _STRICT_FLOOR  # The token model would drop a sign, or misread a mark.
        trust = max(best * self._familiarity, _NEGLIGIBLE)
        self._untaught = list(islice(self._untaught_proposals(values, trust), _MAX_UNTAUGHT))

    def steer(
        self, logits: Floats, state: Array, allowed: Array, answer: list[int]
    ) -> SteeredLogits | None:
        written = self._text(answer)
        taught, untaught = _alive(self._proposals, written), _alive(self._untaught, written)
        in_untaught_call = not taught and any(len(one.text) <= len(written) for one in untaught)
        if in_untaught_call or not (self._head.tokens or self._correction):
            return None
        following = [token for one in taught + untaught for token in self._next(one, len(written))]
        more = np.append(self._head.tokens.common if self._head.tokens else [], following).astype(
            int
        )
        candidates = TokenCandidates.of(logits, allowed, self._copied).widened(more[allowed[more]])
        pieces = [self._bytes(token) for token in candidates.tokens.tolist()]
        shares, unspelt = _shares(taught or untaught, len(written), pieces)
        if shares.any() and (self._correction or self._head.ignores_model):
            usual = np.isin(candidates.tokens, following)
            scores = arithmetic.log(shares * _best_cuts(shares, pieces, usual) + _NEGLIGIBLE)
        else:
            own, weight = self._token_logprobs(candidates, state, answer), self._head.token_weight
            proposed = arithmetic.log(shares + unspelt * arithmetic.exp(own) + self._floor)
            if floor := self._head.token_floor:
                own = arithmetic.log(arithmetic.exp(own) + floor * (shares > 0))
            scores = weight * own + (1 - weight) * proposed
        chances = arithmetic.softmax(SHARPNESS * scores)
        if taught and untaught:
            mass = math.fsum(one.probability for one in untaught)
            odds = mass * _shares(untaught, len(written), pieces)[0]
            chances = _yield_to_model(chances, candidates.logits, odds)
        return _steered(candidates.tokens, chances, shares, len(logits))

    def guess(self, answer: list[int]) -> list[Guess]:
        written = self._text(answer)
        alive = _alive(self._proposals, written)
        if not alive:
            return []
        best, mass = alive[0], sum(one.probability for one in alive)
        guesses = []
        for token in self._next(best, len(written)):
            agree = _alive(alive, written + self._bytes(token))
            chance = min(sum(one.probability for one in agree) / mass, _SUREST_GUESS)
            guesses.append(Guess(token, chance, evidence=0))
        return guesses

    def confidence(self, answer: Answer, chance: float) -> float:
        if self._correction:
            return chance
        request, given, fields = self._conversation, self._given(answer), self._head.fields.fields
        chance *= self._familiarity
        for name, value in given.items():
            if name not in fields:
                continue
            taught = fields[name]
            if not request.names(value):
                chance *= taught.if_unnamed.get(value, 1.0)
            if taught.notation and value not in taught.labels:
                chance *= _IF_CUT if request.cuts_number(value, taught.notation) else 1.0
        if self._head.vocabulary is None:
            return chance
        wording = wording_of(request, given)
        return min(chance, self._head.vocabulary.ceiling(wording, labels_of(given, fields)))

    def alternatives(self, answer: Answer, chance: float) -> tuple[Alternative, ...]:
        """For each of the answer's fields that has only labels, the likeliest of the others."""
        given, found = self._given(answer), []
        shapes = {**self._forms.get(given[TOOL], {}), TOOL: FieldShape(tuple(self._forms))}
        for name, options in self._options.items():
            if name not in given or self._head.fields.fields[name].copies:
                continue
            shape = shapes.get(name, FieldShape())
            labels = (one for one in options if _is_label(one.value) and shape.allows(one.value))
            others = [one for one in labels if one.value != given[name]]
            mass = max(math.fsum(one.probability for one in others), _NEGLIGIBLE)
            scale = self._familiarity * min((1 - chance) / mass, 1.0)
            found += [
                Alternative(name, one.value, round(one.probability * scale, 4))
                for one in others[:MAX_ALTERNATIVES]
            ]
        return tuple(found)

    def _is_marked_number(self, name: str, value: str) -> bool:
        """Whether it was copied from a number that has a sign, groups or decimals."""
        taught = self._head.fields.fields.get(name)
        if not (taught and taught.copies and taught.notation):
            return False
        numbers = self._conversation.numbers(taught.notation)
        return any(first < last and as_json(each) == value for first, last, each in numbers)

    def _given(self, answer: Answer) -> Values:
        try:
            return values_of(answer.content, answer.calls[:1], self._constraints)
        except ValueError:  # It was cut short.
            return {TOOL: OPEN}

    def _corrected(self) -> Proposal | None:
        """The answer that this very request was given as a correction, if it still allows it."""
        with suppress(KeyError, ValueError, BadRequest):
            content, calls = self._head.corrected[self._conversation.key]
            values = values_of(content, calls[:1], self._constraints)
            form = {} if values[TOOL] == OPEN else self._forms[values[TOOL]]
            if all(shape.allows(values.get(name, ABSENT)) for name, shape in form.items()):
                return Proposal(1.0, self._constraints.write(content, calls).encode() + _END)
        return None

    def _untaught_proposals(self, best: Values, trust: float) -> Iterator[Proposal]:
        """A call of each tool that no example called, and the best answer with each new choice.

        One that the request names comes first, at even odds, or better if the head is in doubt.
        """
        fields, words = self._head.fields.fields, words_of(self._conversation.text)
        new = [(TOOL, tool) for tool in self._forms if tool not in (*fields[TOOL].labels, NO_TOOL)]
        for name, shape in self._forms.get(best[TOOL], {}).items():
            labels = fields[name].labels if name in fields else ()
            new += [(name, choice) for choice in shape.choices or () if choice not in labels]
        named = {value for _, value in new if set() < words_of(value) <= words}
        for name, value in sorted(new, key=lambda each: each[1] not in named):
            odds = max((1 - trust) / trust, 1.0) if value in named else _UNTAUGHT_ODDS
            if name == TOOL:
                texts = [self._write({TOOL: value, "a": filler}) for filler in (ABSENT, "0")]
                yield Proposal(odds, _common_start(*texts), open=True)
            else:
                yield self._proposal(odds, {**best, name: value})

    def _proposal(self, probability: float, values: Values) -> Proposal:
        if OPEN not in values.values():
            return Proposal(probability, self._write(values) + _END)
        if values[TOOL] == OPEN:
            return Proposal(probability, b"", open=True)
        texts = [
            self._write(
                {name: filler if value == OPEN else value for name, value in values.items()}
            )
            for filler in ('"a"', "0")
        ]
        return Proposal(probability, _common_start(*texts).rstrip(), open=True)

    def _write(self, values: Values) -> bytes:
        return self._constraints.write(*answer_of(values, self._constraints)).encode()

    def _token_logprobs(
        self, candidates: TokenCandidates, state: Array, answer: list[int]
    ) -> Array:
        scores, piece = candidates.logits.astype(np.float64), self._model.tokenizer.piece
        if self._head.tokens:
            previous, request = piece(answer[-1]) if answer else b"", self._conversation.text
            flags = flags_of(map(piece, candidates.tokens.tolist()), previous, request.encode())
            scores = self._head.tokens.scores(candidates, flags, state)
        return np.asarray(scores - arithmetic.log_sum_exp(scores))

    def _next(self, proposal: Proposal, written: int) -> Iterator[int]:
        """The tokenizer's next token; or the rest of one that the grammar has cut."""
        text, encode = proposal.text.removesuffix(_END), self._model.tokenizer.encode
        if written >= len(text):
            yield from () if proposal.open else sorted(self._model.stop_tokens)
            return
        if not proposal.tokens:
            backwards = encode(
                text.decode(errors="ignore"), special=bool(self._constraints.controls)
            )
            backwards.reverse()
            distances = accumulate(len(self._bytes(token)) for token in backwards)
            proposal.tokens.update(zip(distances, backwards, strict=True))
        rest = text[written:]
        if len(rest) in proposal.tokens:
            yield proposal.tokens[len(rest)]
            return
        end = len(rest) - max((at for at in proposal.tokens if at < len(rest)), default=0)
        part = encode(rest[:end].decode(errors="ignore"))
        yield from (token for token in part[:1] if rest.startswith(self._bytes(token)))

    def _bytes(self, token: int) -> bytes:
        return self._marks.get(token) or self._model.tokenizer.piece(token)

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._bytes, tokens))


def _yield_to_model(chances: Array, logits: Array, odds: Array) -> Array:
    """Only the model can judge what was never taught. `odds` are 0 for tokens that lead to none."""
    models = arithmetic.softmax(logits.astype(np.float64)) * (odds > 0)
    mixed = max(1 - float(arithmetic.total(models)), _NEGLIGIBLE) * chances + odds * models
    return np.asarray(mixed / arithmetic.total(mixed))


def _common_start(first: bytes, second: bytes) -> bytes:
    return first[: common_prefix(first, second)]


def _is_label(value: str) -> bool:
    return value not in (OPEN, ABSENT) and value[0] not in "[{" and len(value) <= _MAX_LABEL


def _alive(proposals: Sequence[Proposal], written: bytes) -> list[Proposal]:
    return [
        one
        for one in proposals
        if one.text.startswith(written) or (one.open and written.startswith(one.text))
    ]


def _shares(alive: Sequence[Proposal], written: int, pieces: list[bytes]) -> tuple[Array, float]:
    """Each piece's share, and the share of the proposals that leave the rest to the token model."""
    spelt = [one for one in alive if len(one.text) > written]
    if not spelt:
        return np.zeros(len(pieces)), 1.0
    longest = max(map(len, pieces))
    best: dict[bytes, float] = {}
    for one in spelt:  # likeliest first
        rest = one.text[written : written + longest]
        followers = [rest[:size] for size in range(1, len(rest) + 1)]
        followers += [piece for piece in pieces if piece.startswith(rest)] if one.open else []
        for piece in followers:
            best.setdefault(piece, one.probability)
    mass = math.fsum(one.probability for one in alive)
    unspelt = math.fsum(one.probability for one in alive if len(one.text) <= written)
    return np.array([best.get(piece, 0.0) for piece in pieces]) / mass, unspelt / mass


def _best_cuts(shares: Array, pieces: list[bytes], usual: Array) -> Array:
    """For each proposal, flags one of the tokens that follow it: the usual, else the longest."""
    worst_first = np.lexsort(np.array([[len(piece) for piece in pieces], usual]))
    best = dict(zip(shares[worst_first].tolist(), worst_first.tolist(), strict=True))
    return np.isin(np.arange(len(pieces)), list(best.values()))


def _steered(tokens: Array, chances: Array, shares: Array, vocab_size: int) -> SteeredLogits:
    """Tokens of equal share follow one proposal: they are other cuts of the same answer."""
    _, groups = np.unique(shares, return_inverse=True)
    of_answer = np.where(shares > 0, np.bincount(groups, chances)[groups], chances)
    scores, logprobs = arithmetic.log(np.array([chances, of_answer]) + 1e-300)
    logits = np.full(vocab_size, scores.min() - _RULED_OUT, np.float32)
    logits[tokens] = scores
    return SteeredLogits(logits, dict(zip(tokens.tolist(), logprobs.tolist(), strict=True)))
