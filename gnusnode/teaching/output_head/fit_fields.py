"""Fitting the field model: for each field, a softmax regression over its labels and the spans."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from gnusnode.base.numerals import NOTATIONS, number, numerals
from gnusnode.inference.output_head.arithmetic import Array
from gnusnode.inference.output_head.conversation import Conversation
from gnusnode.inference.output_head.fields import (
    ABSENT,
    IMPOSSIBLE,
    OPEN,
    SPAN_TERMS,
    TOOL,
    AnswerField,
    FieldModel,
    span_scores,
)
from gnusnode.inference.output_head.head import HeadVariant
from gnusnode.teaching.output_head.features import ExampleFeatures
from gnusnode.teaching.output_head.regression import CONSTANT, DesignMatrix, minimise

MAX_FIELDS = 32
MAX_FREE_LABELS = 192  # of all fields together, besides those that a schema lists
MAX_SPAN_WORDS = 24
_ONE_OFFS = 0.2  # A field is free text if more of its examples than this have a value of their own.
_RARE = 0.25  # a share of a label's examples
_SLIPS = 0.02  # the share of examples that may cut a number, in a field that takes them whole
_STEPS = 40
# Each block's mean length. Every variant's blocks are neighbours here.
_WHOLE = {"sentence": 1.0, CONSTANT: 1.0, "ngrams": 0.6, "mean": 0.6, "last": 0.6}
_WORD = {"state": 2.0, "looks": 1.0, "spelling": 1.0, CONSTANT: 0.3}
# Added to every span's score. New words score lower than those that were fitted, so the head would
# often leave a field empty.
_SPAN_BONUS = 1.5

# For each example that has a field: its value, and the first and last words of spans that spell it.
Given = dict[int, tuple[str, list[tuple[int, int]]]]


@dataclass(frozen=True)
class FieldTarget:
    """One field's right answers."""

    field: AnswerField
    asked: Array  # for each example, whether it teaches this field
    labels: Array  # for each example and label, whether it is right
    spans: Array  # two lines: each right span's words after its first, and that first word


class FieldFit:
    """The examples as matrices, which fits of any variant, to any part of them, share."""

    def __init__(self, examples: Sequence[ExampleFeatures]) -> None:
        self._examples = examples
        # An example without its states has one blank word, and teaches no span.
        sizes = np.array([1 if e.word_states is None else len(e.word_states) for e in examples])
        self._starts, self._sizes = np.cumsum(sizes) - sizes, sizes
        self._owner = np.repeat(np.arange(len(examples)), sizes)
        self._left = (self._starts + sizes)[self._owner] - np.arange(len(self._owner))
        self._forms: dict[str, dict[str, None]] = {}
        names = Counter(name for example in examples for name in example.values)
        names = Counter(dict(names.most_common(MAX_FIELDS))) | Counter([TOOL])
        for values in (example.values for example in examples):
            keys = (name for name in values if name in names and name != TOOL)
            self._forms.setdefault(values[TOOL], {}).update(dict.fromkeys(keys))
        self._targets = self._targets_of(list(names))
        self._copying = [target for target in self._targets.values() if target.field.copies]
        self.has_spans = bool(self._copying)
        self._longest = max((int(t.spans[0].max(initial=0)) + 2 for t in self._copying), default=1)
        self.label_count = sum(len(target.field.labels) for target in self._targets.values())
        wholes = [example.blocks | example.conversation.text_blocks() for example in examples]
        shared = [name for name in _WHOLE if all(name in whole for whole in wholes)]
        self._whole = DesignMatrix({name: [w[name] for w in wholes] for name in shared}, _WHOLE)
        self.blocks = {name: len(wholes[0][name]) for name in shared}  # with their widths

    def fit(self, variant: HeadVariant, importance: Array) -> list[Array]:
        """The weights of the labels, the cues, the spans' terms, and the spans' lengths."""
        whole = self._whole.columns(variant.blocks)
        word = self._words.matrix.shape[1] if variant.cues or self._copying else 0
        shapes = [
            (whole.stop - whole.start, self.label_count),
            (word * variant.cues, self.label_count),
            (len(self._copying) + 1, SPAN_TERMS, word),  # The last is common to all fields.
            (len(self._copying), self._longest),
        ]

        def objective(*weights: Array) -> tuple[float, list[Array]]:
            losses, gradients = self._evaluate(variant, importance, *weights)
            return float(importance @ losses), gradients

        return minimise(objective, shapes, _STEPS)

    def losses(self, variant: HeadVariant, weights: Sequence[Array]) -> Array:
        """Each example's cross-entropy."""
        return self._evaluate(variant, np.zeros(len(self._examples), np.float32), *weights)[0]

    def model(self, variant: HeadVariant, weights: Sequence[Array]) -> FieldModel:
        labels, cues, spans, lengths = weights
        terms = (spans[:-1] + spans[-1]).reshape(len(lengths) * SPAN_TERMS, spans.shape[2]).T
        return FieldModel(
            {name: target.field for name, target in self._targets.items()},
            {tool: tuple(keys) for tool, keys in self._forms.items()},
            self._whole.linear_map(labels, variant.blocks),
            self._words.linear_map(cues) if variant.cues else None,
            self._words.linear_map(terms) if self._copying else None,
            lengths + _SPAN_BONUS,
        )

    @cached_property
    def _words(self) -> DesignMatrix:
        whole = [
            e.conversation.word_blocks(e.word_states) if e.word_states is not None else None
            for e in self._examples
        ]
        blank = {name: lines[:1] for name, lines in next(filter(None, whole)).items()}
        blocks = {
            name: [line for each in whole for line in (each or blank)[name]] for name in blank
        }
        return DesignMatrix(blocks, _WORD)

    def _targets_of(self, names: Sequence[str]) -> dict[str, FieldTarget]:
        """A value is a span where the request spells it, else a label if it recurs, else open."""
        notations = {name: self._notation(name) for name in names}
        given = {name: self._given(name, notations[name]) for name in names}
        listed: dict[str, dict[str, None]] = {name: {} for name in names}
        free = Counter[tuple[str, str]]()
        for name in names:
            unspelt = Counter[str]()
            for index, (value, places) in given[name].items():
                if name in self._examples[index].listed or value == ABSENT:
                    listed[name][value] = None
                elif not places:
                    unspelt[value] += 1
            one_offs = sum(count == 1 for count in unspelt.values())
            least = 2 if one_offs > _ONE_OFFS * len(given[name]) else 1
            free.update({(name, value): n for value, n in unspelt.items() if n >= least})
        for (name, value), _ in free.most_common(MAX_FREE_LABELS):
            listed[name][value] = None
        return {
            name: self._target(given[name], list(listed[name]), notations[name]) for name in names
        }

    def _notation(self, name: str) -> str | None:
        """The one in which the requests hold most of the field's numbers, unless it cuts them."""
        taught = [(e.conversation, e.values[name]) for e in self._examples if name in e.values]
        taught = [(request, value) for request, value in taught if any(map(str.isdigit, value))]
        amounts = [
            (one.text, json.loads(value)) for one, value in taught if _kind(value) == "number"
        ]

        def found(notation: str) -> int:
            return sum(
                any(number(each[0], notation[0]) == amount for each in numerals(text, notation))
                for text, amount in amounts
            )

        best = max(NOTATIONS, key=found)
        cuts = sum(request.cuts_number(value, best) for request, value in taught)
        return None if cuts > _SLIPS * len(taught) else best

    def _given(self, name: str, notation: str | None) -> Given:
        given = {}
        for index, example in enumerate(self._examples):
            if name == TOOL or name in self._forms[example.values[TOOL]]:
                value = example.values.get(name, ABSENT)
                is_listed = name in example.listed
                places = [] if is_listed else _places(example.conversation, value, notation)
                given[index] = value, [(a, b) for a, b in places if b - a < MAX_SPAN_WORDS]
        return given

    def _target(self, given: Given, labels: list[str], notation: str | None) -> FieldTarget:
        kinds = Counter(_kind(value) for value, places in given.values() if places)
        copies = max(kinds, key=kinds.__getitem__, default=None)
        column = {label: index for index, label in enumerate(labels)}
        if any(value not in column and not places for value, places in given.values()):
            column.setdefault(OPEN, len(column))
        asked = np.zeros(len(self._examples), np.float32)
        right, spans = np.zeros((len(asked), len(column)), bool), []
        for index, (value, places) in given.items():
            asked[index] = not copies or self._examples[index].word_states is not None
            if value in column or not places:
                right[index, column[value if value in column else OPEN]] = True
            if asked[index]:
                spans += [(last - first, self._starts[index] + first) for first, last in places]
        if_unnamed = {} if copies else self._if_unnamed(given)
        field = AnswerField(tuple(column), copies, if_unnamed, notation)
        return FieldTarget(field, asked, right, np.array(spans, np.intp).reshape(-1, 2).T)

    def _if_unnamed(self, given: Given) -> dict[str, float]:
        """Nothing, unless the field is one whose value requests usually name."""
        uses, unnamed = Counter[str](), Counter[str]()
        for index, (value, _) in given.items():
            if value not in (ABSENT, '""', "null"):
                uses[value] += 1
                unnamed[value] += not self._examples[index].conversation.names(value)
        if 2 * unnamed.total() > uses.total():
            return {}
        shares = {value: (unnamed[value] + 0.5) / (count + 1) for value, count in uses.items()}
        return {value: max(share / _RARE, 0.25) for value, share in shares.items() if share < _RARE}

    def _evaluate(
        self, variant: HeadVariant, importance: Array, *weights: Array
    ) -> tuple[Array, list[Array]]:
        """Each example's loss, and the gradients of their weighted sum."""
        labels, cues, spans, lengths = weights
        _, by_cue, by_span, by_length = gradients = [np.zeros_like(each) for each in weights]
        whole = self._whole.matrix[:, self._whole.columns(variant.blocks)]
        scores, attention = whole @ labels, None
        if variant.cues:
            pooled, attention = self._pool(self._words.matrix @ cues)
            scores += pooled
        terms = np.empty((0, SPAN_TERMS, len(self._left)), np.float32)
        if self._copying:
            own = (spans[:-1] + spans[-1]).reshape(-1, spans.shape[2])
            terms = (own @ self._words.matrix.T).reshape(len(lengths), SPAN_TERMS, -1)
        losses, column, copy = np.zeros(len(whole), np.float32), 0, 0
        for target in self._targets.values():  # Each score and term gives way to its gradient.
            columns = slice(column, column + len(target.field.labels))
            column = columns.stop
            copied = None
            if target.field.copies:
                [copied] = span_scores(terms[copy, None], lengths[copy, None], self._left)
            loss, scores[:, columns], errors = self._softmax(
                target, importance, scores[:, columns], copied
            )
            losses += loss
            if errors is not None:
                terms[copy], by_length[copy] = self._term_errors(errors), errors.sum(axis=1)
                copy += 1
        gradients[0] = whole.T @ scores
        if attention is not None:
            by_cue += self._words.matrix.T @ (attention * scores[self._owner])
        if self._copying:
            by_span[:-1] = (terms.reshape(-1, len(self._left)) @ self._words.matrix).reshape(
                by_span[:-1].shape
            )
            by_span[-1] = by_span[:-1].sum(axis=0)
        return losses, gradients

    def _pool(self, cues: Array) -> tuple[Array, Array]:
        """The log of the mean exponential over each request's words, and each word's share."""
        top = np.maximum.reduceat(cues, self._starts)
        shares = np.exp(np.maximum(cues - top[self._owner], -40))
        totals = np.add.reduceat(shares, self._starts)
        return top + np.log(totals / self._sizes[:, None]), shares / totals[self._owner]

    def _softmax(
        self, target: FieldTarget, importance: Array, labels: Array, spans: Array | None
    ) -> tuple[Array, Array, Array | None]:
        """One field's losses, and their gradients by the labels' scores and by the spans'."""
        weight, top = importance * target.asked, labels.max(axis=1, initial=IMPOSSIBLE)
        if spans is not None:
            top = np.maximum(top, np.maximum.reduceat(spans.max(axis=0), self._starts))
        labels = np.exp(np.maximum(labels - top[:, None], -40))
        total, right = labels.sum(axis=1), (labels * target.labels).sum(axis=1) + 1e-30
        if spans is not None:
            spans = np.exp(np.maximum(spans - top[self._owner], -40))
            places, owners = tuple(target.spans), self._owner[target.spans[1]]
            hits = spans[places]
            total += np.add.reduceat(spans.sum(axis=0), self._starts)
            right += np.bincount(owners, hits, len(right)).astype(np.float32)
            spans *= (weight / total)[self._owner]
            spans[places] -= hits * (weight / right)[owners]
        errors = labels * ((weight / total)[:, None] - target.labels * (weight / right)[:, None])
        return target.asked * (np.log(total) - np.log(right)), errors, spans

    def _term_errors(self, errors: Array) -> Array:
        """From the gradient by `span_scores`, that by its terms."""
        first, last = errors.sum(axis=0), np.zeros_like(errors[0])
        for extra, line in enumerate(errors[: len(last)]):
            last[extra:] += line[: len(last) - extra]
        goes_on = self._left[:-1] > 1
        before, after = np.append(first[1:] * goes_on, 0), np.append(0, last[:-1] * goes_on)
        inside = np.cumsum(first - last, dtype=np.float64) + last
        return np.array([first, before, last, after, inside], np.float32)


def _places(request: Conversation, value: str, notation: str | None) -> list[tuple[int, int]]:
    kind = _kind(value)
    if kind == "number" and notation:
        amount = json.loads(value)
        return [(first, last) for first, last, each in request.numbers(notation) if each == amount]
    return request.places(json.loads(value) if kind == "text" else value) if kind else []


def _kind(value: str) -> Literal["text", "number"] | None:
    if value.startswith('"'):
        return "text"
    return "number" if value[-1:].isdigit() else None
