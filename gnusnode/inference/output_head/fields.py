"""The head's first part, which reads the request once and proposes whole answers.

An answer is a set of fields: the tool's name, and the top-level keys or else the whole text. Each
field is one softmax, over its labels and over every span of the request's words.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from gnusnode.inference.chat.prompt.grammar import OutputConstraints
from gnusnode.inference.model.messages import ToolCall
from gnusnode.inference.output_head import arithmetic
from gnusnode.inference.output_head.arithmetic import Array, LinearMap
from gnusnode.inference.output_head.conversation import Conversation
from gnusnode.inference.schemas.shapes import Constants, Value

TOOL, TEXT = "$tool", "$text"  # the fields that are not keys
# A field's value is JSON text, or one of these.
ABSENT = ""  # the key is left out
OPEN = "?"  # a value that is neither a label nor a span: the token model writes it
NO_TOOL = "null"

BEAM = 32
SPAN_TERMS = 5  # the first word, the one before, the last word, the one after, each word inside
IMPOSSIBLE = -1e4
_SPANS = 12  # the likeliest of a field's spans, which the beam tries
_TOOLS = 3
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")

Values = Mapping[str, str]  # by field


class FieldOption(NamedTuple):
    """A value that a field may take."""

    probability: float
    value: str
    words: int = 0  # a bit for each word that it copies


@dataclass(frozen=True)
class AnswerField:
    """What a field was taught."""

    labels: tuple[str, ...]
    copies: Literal["text", "number"] | None  # what a span of the request stands for
    # Labels that their requests nearly always name, and what is left of confidence if one does not.
    # "One mocha" is otherwise a muffin, to a head whose menu has no mocha.
    if_unnamed: dict[str, float]
    notation: str | None = None  # of the requests' numbers; None if its values take them apart


@dataclass(frozen=True, eq=False)
class FieldModel:
    """The columns of its weights are in the order of `fields`."""

    fields: dict[str, AnswerField]
    forms: dict[str, tuple[str, ...]]  # the fields that go with each value of `TOOL`
    labels: LinearMap  # of the whole request
    cues: LinearMap | None  # of each word: how much it speaks for each label
    spans: LinearMap | None  # of each word: the `SPAN_TERMS` of each field that copies
    lengths: Array  # for each field that copies, the score of each length of span

    @property
    def has_only_labels(self) -> bool:
        return all(not each.copies and OPEN not in each.labels for each in self.fields.values())

    @property
    def reads_states(self) -> bool:
        return bool(self.cues or self.spans or {"mean", "last"} & self.labels.matrices.keys())

    def options(
        self, conversation: Conversation, states: Mapping[int, Array]
    ) -> dict[str, list[FieldOption]]:
        """Each field's values, likeliest first. `states` are the prompt's, if it reads them."""
        count, whole, words = len(conversation.words), conversation.text_blocks(), {}
        if self.reads_states:
            word_states, blocks = conversation.states(states)
            whole, words = {**whole, **blocks}, {**conversation.word_blocks(word_states)}
        scores = self.labels(whole)
        if self.cues:
            scores = scores + arithmetic.log_sum_exp(self.cues(words)) - arithmetic.log(count)
        spans: Iterator[Array] = iter(())
        if self.spans:
            terms = self.spans(words).T.reshape(-1, SPAN_TERMS, count)
            spans = iter(span_scores(terms, self.lengths, np.arange(count, 0, -1)))
        options = {}
        for name, field in self.fields.items():
            own, scores = np.split(scores, [len(field.labels)])
            copied = next(spans).ravel() if field.copies else np.empty(0)
            options[name] = _options(field, np.concatenate([own, copied]), conversation)
        return options

    def propose(
        self, options: Mapping[str, list[FieldOption]], forms: Mapping[str, "Form"]
    ) -> list[tuple[float, Values]]:
        """The likeliest whole answers that the request allows. No two fields share a word."""
        tools = [each for each in options[TOOL] if each.value in (*forms, OPEN)]
        answers: list[tuple[float, Values, int]] = []
        for tool in tools[:_TOOLS]:
            beam: list[tuple[float, Values, int]] = [(tool.probability, {TOOL: tool.value}, 0)]
            for name, shape in self._form(tool.value, forms).items():
                taught = options.get(name, [FieldOption(1.0, ABSENT)])
                fitting = [each for each in taught if shape.allows(each.value)][:BEAM]
                grown = [
                    (probability * option.probability, values, used, option)
                    for probability, values, used in beam
                    for option in fitting or [FieldOption(1.0, OPEN)]
                    if not used & option.words
                ]
                grown.sort(key=lambda each: -each[0])
                beam = [
                    (probability, {**values, name: option.value}, used | option.words)
                    for probability, values, used, option in grown[:BEAM]
                ]
            answers += beam
        answers.sort(key=lambda each: -each[0])
        return [(probability, values) for probability, values, _ in answers[:BEAM]]

    def _form(self, tool: str, forms: Mapping[str, "Form"]) -> "Form":
        """The request's fields; or the taught ones, where it lists none, as in JSON mode."""
        return forms.get(tool) or dict.fromkeys(self.forms.get(tool, ()), FieldShape())


@dataclass(frozen=True)
class FieldShape:
    """What a request's schema says of a field."""

    choices: tuple[str, ...] | None = None  # if it allows only these
    required: bool = False

    @classmethod
    def of(cls, value: Value, *, required: bool) -> "FieldShape":
        listed = [shape for shape in value.shapes if isinstance(shape, Constants)]
        if len(listed) < len(value.shapes):
            return cls(None, required)
        return cls(tuple(as_json(each) for shape in listed for each in shape.values), required)

    def allows(self, value: str) -> bool:
        if value == ABSENT:
            return not self.required
        return self.choices is None or value in (*self.choices, OPEN)


Form = Mapping[str, FieldShape]


def forms_of(constraints: OutputConstraints) -> dict[str, Form]:
    """The fields of each answer that a request allows, by the value of `TOOL`."""
    shapes = {as_json(name): value for name, value in constraints.parameters.items()}
    forms: dict[str, Form] = {}
    if not constraints.must_call:
        if constraints.schema is None:
            forms[NO_TOOL] = {TEXT: FieldShape(required=True)}
        else:
            shapes[NO_TOOL] = constraints.content_shape
    for tool, value in shapes.items():
        if not value.objects:
            forms[tool] = {TEXT: FieldShape.of(value, required=True)}
            continue
        first, *others = value.objects
        listed = {} if others else first.properties
        forms[tool] = {
            key: FieldShape.of(each, required=key in first.required) for key, each in listed.items()
        }
    return forms


def values_of(content: str, calls: Sequence[ToolCall], constraints: OutputConstraints) -> Values:
    """An answer's fields. Raises `ValueError` if it is not the JSON that it should be."""
    if len(calls) > 1 or (calls and content and constraints.mixed):
        return {TOOL: OPEN}
    given: object
    if calls:
        tool, given = as_json(calls[0].name), calls[0].parsed_arguments()
    else:
        tool, given = NO_TOOL, content if constraints.schema is None else json.loads(content)
    keys = given if isinstance(given, dict) else {TEXT: given}
    return {name: as_json(value) for name, value in keys.items()} | {TOOL: tool}


def answer_of(values: Values, constraints: OutputConstraints) -> tuple[str, list[ToolCall]]:
    """The inverse of `values_of`, for values of which none is `OPEN`."""
    given = {name: json.loads(value) for name, value in values.items() if value != ABSENT}
    tool = given.pop(TOOL)
    if tool is not None:
        return "", [ToolCall("", tool, as_json(given))]
    whole = given.get(TEXT, given)
    plain = constraints.schema is None and isinstance(whole, str)
    return whole if plain else as_json(whole), []


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def span_scores(terms: Array, lengths: Array, left: Array) -> Array:
    """By field, length and first word. `left` counts the words from each to its request's end."""
    count, goes_on = len(left), left[:-1] > 1
    first, last, inside = terms[:, 0].copy(), terms[:, 2].copy(), np.zeros_like(terms[:, 4])
    first[:, 1:] += terms[:, 1, :-1] * goes_on
    last[:, :-1] += terms[:, 3, 1:] * goes_on
    scores = np.full((*lengths.shape, count), IMPOSSIBLE, terms.dtype)
    for extra in range(min(lengths.shape[1], count)):
        fit = count - extra
        inside[:, :fit] += terms[:, 4, extra:]
        score = first[:, :fit] + inside[:, :fit] + last[:, extra:] + lengths[:, extra, None]
        scores[:, extra, :fit] = np.where(left[:fit] > extra, score, IMPOSSIBLE)
    return scores


def _options(field: AnswerField, scores: Array, conversation: Conversation) -> list[FieldOption]:
    """From the scores of its labels, then of its spans. Spans that spell one value add up."""
    of_labels, of_spans = np.split(arithmetic.softmax(scores), [len(field.labels)])
    found = {
        label: FieldOption(probability, label)
        for label, probability in zip(field.labels, of_labels.tolist(), strict=True)
    }
    text, words = conversation.text, conversation.words
    numbers = conversation.numbers(field.notation) if field.copies and field.notation else []
    for index in np.argsort(-of_spans, kind="stable")[:_SPANS].tolist():
        extra, first = divmod(index, len(words))
        last = first + extra
        if last >= len(words):
            continue
        value = text[words[first, 0] : words[last, 1]]
        around = [(a, b, as_json(whole)) for a, b, whole in numbers if a <= first and last <= b]
        if field.copies == "text":
            value = as_json(value)
        elif around:  # A part of a number stands for all of it.
            [(first, last, value)] = around
        elif not _NUMBER.fullmatch(value):
            continue
        known = found.get(value, FieldOption(0.0, value, (2 << last) - (1 << first)))
        found[value] = known._replace(probability=known.probability + float(of_spans[index]))
    return sorted(found.values(), key=lambda option: -option.probability)
