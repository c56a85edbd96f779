"""From the examples' features to an output head. Time is linear in the examples."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from gnusnode.inference.model.heap import trim_heap
from gnusnode.inference.model.tokenizer import Tokenizer
from gnusnode.inference.output_head.arithmetic import Array, QuantisedMatrix
from gnusnode.inference.output_head.fields import FieldModel
from gnusnode.inference.output_head.head import (
    ExampleVectors,
    HeadVariant,
    OutputHead,
    example_vector,
)
from gnusnode.inference.output_head.tokens import TokenModel
from gnusnode.inference.output_head.vocabulary import (
    TaughtVocabulary,
    labels_of,
    word_code,
    wording_of,
)
from gnusnode.teaching.output_head.features import ExampleFeatures, without_states
from gnusnode.teaching.output_head.fit_fields import FieldFit
from gnusnode.teaching.output_head.fit_tokens import fit_tokens

MAX_STATES = 40_000  # of words and choices. Past this, only some examples teach spans and tokens
MAX_FOR_STATES = 4_000  # examples. Labels are learned from more by their text alone
MAX_LABEL_BYTES = 650_000
MAX_VECTORS = 800
MAX_WORDINGS = 500  # With more, new words bring so little doubt that no words are kept
MAX_CORRECTED = 256  # the latest corrections, whose answers the head keeps whole
_FOLDS = 5
# Examples to choose a variant on. Spans are slow to fit.
_HELD_BACK, _HELD_BACK_WITH_SPANS = 250, 80
_SHARPNESSES = 1.0, 1.3, 1.7
_CORRECTION = 3.0  # what a correction weighs, besides the near examples that it contradicts
_NEAR = 0.7  # a cosine
_BESIDES_SENTENCE = ("ngrams", "mean", "last")


def fit_head(
    examples: Iterable[ExampleFeatures],
    tokenizer: Tokenizer,
    corrections: Sequence[ExampleFeatures] = (),
    variant: HeadVariant | None = None,
) -> OutputHead:
    """It needs one example at least. `corrections`, oldest first, replace what they contradict.

    A refit is quicker with the earlier head's `variant`. Memory is bounded if `examples` reads
    each from a file as it is asked for.
    """
    latest = {each.conversation.key: each for each in corrections}
    taught = _thinned(each for each in examples if each.conversation.key not in latest)
    taught += latest.values()
    if len(taught) > MAX_FOR_STATES:
        taught = _for_text_labels(taught)
        trim_heap()
    fit = FieldFit(taught)
    trim_heap()  # The matrices were made from many small arrays.
    if variant is None or not set(variant.blocks) <= fit.blocks.keys():
        variant = _best_variant(fit, taught)
    vectors = np.array([example_vector(each.conversation, variant) for each in taught], np.float32)
    importance = _importance(taught, vectors, len(latest))
    fields = fit.model(variant, fit.fit(variant, importance))
    del fit
    corrected = {
        key: (each.content, each.calls) for key, each in [*latest.items()][-MAX_CORRECTED:]
    }
    weight = _token_weight(fields)
    return OutputHead(
        variant,
        fields,
        fit_tokens(taught, importance, tokenizer) if weight else TokenModel.untaught(),
        weight,
        _example_vectors(vectors, len(latest)),
        corrected,
        _vocabulary(taught, fields),
    )


def _thinned(examples: Iterable[ExampleFeatures]) -> list[ExampleFeatures]:
    """All of them, but with the states of only every second, fourth, and so on, if need be."""
    kept: list[ExampleFeatures] = []
    stride, states = 1, 0
    for index, example in enumerate(examples):
        kept.append(without_states(example) if index % stride else example)
        states += _state_count(kept[-1])
        if states > MAX_STATES:
            stride *= 2
            kept = [without_states(each) if at % stride else each for at, each in enumerate(kept)]
            states = sum(map(_state_count, kept))
    return kept


def _for_text_labels(examples: Sequence[ExampleFeatures]) -> list[ExampleFeatures]:
    """Without the states of whole requests; and with none at all, if every value is listed."""
    if all(example.values.keys() <= set(example.listed) for example in examples):
        examples = [*map(without_states, examples)]
    return [replace(example, blocks={}) for example in examples]


def _state_count(example: ExampleFeatures) -> int:
    return 0 if example.word_states is None else len(example.word_states) + len(example.choices)


def _best_variant(fit: FieldFit, examples: Sequence[ExampleFeatures]) -> HeadVariant:
    """By the loss on examples that each fit held back, among variants that are small enough.

    More blocks make a fit less sure, not less right, so each is judged at its best sharpness.
    """
    folds = _folds(examples, _HELD_BACK_WITH_SPANS if fit.has_spans else _HELD_BACK)

    @cache
    def loss(variant: HeadVariant) -> float:
        widths = [fit.blocks[name] for name in (*variant.blocks, *["mean"] * variant.cues)]
        excess = sum(widths) * fit.label_count - MAX_LABEL_BYTES
        if excess > 0:
            return 1e9 + excess
        totals = np.zeros(len(_SHARPNESSES))
        for held in folds:
            weights = fit.fit(variant, (~held).astype(np.float32))
            for at, sharpness in enumerate(_SHARPNESSES):
                losses = fit.losses(variant, [sharpness * each for each in weights])
                totals[at] -= np.log(np.exp(-losses[held]) + 1e-3).sum()  # No one example decides.
        return float(totals.min())

    sentence = ("sentence",) if "sentence" in fit.blocks else ()
    others = tuple(name for name in _BESIDES_SENTENCE if name in fit.blocks)
    best = HeadVariant((*sentence, *others))
    if "mean" in others and all(example.word_states is not None for example in examples):
        best = min(best, replace(best, cues=True), key=loss)
    smallest = HeadVariant(sentence or ("ngrams",))
    return min(best, replace(best, blocks=others), smallest, key=loss)


def _folds(examples: Sequence[ExampleFeatures], enough: int) -> list[Array]:
    """Fifths to hold back, as many as make enough. A conversation's turns stay together."""
    keys = [example.conversation.turns[0].casefold() for example in examples]
    if len(set(keys)) < 2 * _FOLDS:  # They open with a greeting or a worked example.
        keys = [example.conversation.key for example in examples]
    fifths = np.array([zlib.crc32(key.encode()) % _FOLDS for key in keys])
    count = min(-(-enough * _FOLDS // len(examples)), _FOLDS)
    return [fifths == fold for fold in range(count)]


def _importance(examples: Sequence[ExampleFeatures], vectors: Array, corrections: int) -> Array:
    """A correction must outweigh the near examples that say otherwise, for its rewordings' sake."""
    importance = np.ones(len(examples), np.float32)
    for index in range(len(examples) - corrections, len(examples)):
        near = np.flatnonzero(vectors @ vectors[index] > _NEAR).tolist()
        against = sum(examples[other].values != examples[index].values for other in near)
        importance[index] = _CORRECTION + against
    return importance


def _token_weight(model: FieldModel) -> float:
    """The token model adds little to labels, and nothing where the states told nothing of them."""
    if not model.has_only_labels:
        return 0.5
    return 0.1 if model.reads_states else 0.0


def _vocabulary(examples: Sequence[ExampleFeatures], model: FieldModel) -> TaughtVocabulary:
    wordings = [wording_of(each.conversation, each.values) for each in examples]
    distinct, uses = len(set(wordings)), defaultdict[str, Counter[str]](Counter)
    if distinct <= MAX_WORDINGS:
        for example, wording in zip(examples, wordings, strict=True):
            for label in labels_of(example.values, model.fields):
                uses[label].update(wording)
    codes = sorted(word_code(word, label) for label, words in uses.items() for word in words)
    new_shares = {
        label: [*words.values()].count(1) / max(words.total(), 1) for label, words in uses.items()
    }
    return TaughtVocabulary(len(examples), distinct, np.array(codes, np.uint32), new_shares)


def _example_vectors(vectors: Array, corrections: int) -> ExampleVectors:
    """Of many, the corrections and a spread: each next one is the farthest from those so far."""
    nearest = np.full(len(vectors), -1.0)
    nearest[len(vectors) - corrections :] = -2.0
    chosen: list[int] = []
    while len(chosen) < MAX_VECTORS and nearest.min() < 0.999:
        chosen.append(int(nearest.argmin()))
        cosines = vectors @ vectors[chosen[-1]]
        nearest = np.where((nearest == -2) & (cosines < 0.999), -2, np.maximum(nearest, cosines))
    cosines = vectors[:: len(vectors) // MAX_VECTORS + 1] @ vectors[chosen].T
    to_others = np.where(cosines < 0.999, cosines, 0).max(axis=1)
    low, usual = np.quantile(to_others, [0.05, 0.5]).tolist()
    return ExampleVectors(QuantisedMatrix.of(vectors[chosen].T), low, usual)
