"""The words that went with each label in teaching, and the most confidence that they justify.

To a head whose examples never said "not", "do not cancel" looks like "cancel". All that it can know
is that the request has more new words than its examples had among each other.
"""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gnusnode.inference.output_head.arithmetic import Array
from gnusnode.inference.output_head.conversation import Conversation, words_of
from gnusnode.inference.output_head.fields import ABSENT, OPEN, TOOL, AnswerField, Values

_MOST_DOUBT = 0.5  # A new word may as well be harmless.
_HALVING = 40  # wordings that halve the doubt: the more were taught, the fewer new words matter
_TELLING = 2  # new words that bring all the doubt, where the examples had none


@dataclass(frozen=True, eq=False)
class TaughtVocabulary:
    """Of the examples' last turns. Its labels are those of `labels_of`."""

    examples: int
    wordings: int  # examples that differ in their `wording_of`
    codes: Array  # the `word_code` of each word with each label. A varied job keeps none
    new_shares: dict[str, float]  # by label: the share of words that only one of its examples had

    def ceiling(self, wording: frozenset[str], labels: Iterable[str]) -> float:
        """Laplace's rule of succession, less the doubt that new words bring."""
        surprises = (self._surprise(wording, label) for label in labels if self.new_shares)
        doubt = max(surprises, default=0.0) * _MOST_DOUBT * _HALVING / (_HALVING + self.wordings)
        return (self.examples + 1) / (self.examples + 2) - doubt

    def _surprise(self, wording: frozenset[str], label: str) -> float:
        """From 0, for no more new words than the label's examples lead one to expect, to 1."""
        known = np.isin([word_code(word, label) for word in wording], self.codes)
        new, expected = int((~known).sum()), len(wording) * self.new_shares.get(label, 0.0)
        return min(max((new - expected) / (_TELLING + expected), 0.0), 1.0)


def wording_of(conversation: Conversation, values: Values) -> frozenset[str]:
    """The last turn's words, without numbers and those that the answer repeats."""
    words = words_of(conversation.turns[-1]) - words_of(" ".join(values.values()))
    return frozenset(word for word in words if not word.isdigit())


def labels_of(values: Values, fields: Mapping[str, AnswerField]) -> Iterator[str]:
    """The tool, and the values that are inferred from a request and not found in it."""
    for name, field in fields.items():
        is_inferred = not (field.copies or field.if_unnamed or OPEN in field.labels)
        if (name == TOOL or is_inferred) and values.get(name, ABSENT) != ABSENT:
            yield f"{name}={values[name]}"


def word_code(word: str, label: str) -> int:
    return zlib.crc32(f"{label} {word}".encode())
