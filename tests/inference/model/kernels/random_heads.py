"""Heads with random weights, guessing once in C and once in numpy."""

from copy import copy

import numpy as np

from gnusnode.inference.drafters.drafter import DraftContext
from gnusnode.inference.drafters.heads import file_format
from gnusnode.inference.drafters.heads.architecture import HeadShape
from gnusnode.inference.drafters.heads.head import Head
from gnusnode.inference.drafters.heads.inference import HeadSession

SHAPES = (
    HeadShape(72, 64, 64, 13),
    HeadShape(96, 512, 768, 1),
)  # the least and the most, with ragged ends
FINGERPRINT, VOCABULARY = bytes(32), 30
LENGTHS = 1, 2, 9, 319, 320, 321, 700


class Words:
    count = VOCABULARY

    def __init__(self, width, random):
        self.width, self._rows = width, random.standard_normal((self.count, width), np.float32)

    def __call__(self, tokens):
        return self._rows[tokens]


def random_head(shape, random):
    label = file_format.HeadMetadata("frozen_micro_mtp", None, FINGERPRINT.hex(), shape)
    tensors = {
        name: random.standard_normal(size, np.float32) / np.sqrt(size[-1] if size[1:] else 1)
        for name, size in file_format.layout(label).items()
    }
    tensors["shortlist"] = random.permutation(VOCABULARY)[: shape.shortlist]
    return Head(file_format.encode(label, tensors), FINGERPRINT, Words(shape.hidden, random))


def both_guesses(shape):
    random = np.random.default_rng(0)
    head = random_head(shape, random)
    plain = copy(head)
    plain.native = None
    text = random.integers(VOCABULARY, size=LENGTHS[-1] + 7).tolist()
    text[305:319] = text[5:19]  # something to copy from
    metric_sources = HeadSession(head, 5), HeadSession(plain, 5)
    for end in LENGTHS:
        hidden = random.standard_normal(shape.hidden, np.float32)
        for depth in 0, 1, 7:
            path = DraftContext(text[: end + depth], end, depth, None, hidden, end - 1)
            yield [reading.guess(path) for reading in metric_sources]
