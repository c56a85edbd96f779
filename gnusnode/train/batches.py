"""Training examples drawn from a corpus. A group comes from one text, and shares its window."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnusnode.drafters.heads.architecture import AGES, CUE, HOLES, WINDOW, Array
from gnusnode.drafters.heads.recent_answers import Ints
from gnusnode.train.corpus import Corpus
from gnusnode.train.hyperparameters import Hyperparameters

GROUPS = 12
GUESSES = 3 * HOLES  # in a group
_STRETCH = 96  # tokens that a group's guesses lie within, so that each sees most of the window


class TrainingBatch(NamedTuple):
    """The inputs and targets of one step. All shapes but `text`'s begin [GROUPS, GUESSES]."""

    text: Array  # [GROUPS, CUE + WINDOW]
    seen: Array  # the window's positions that a guess may look at are from `opening` up to this
    opening: Array
    answer: Array  # where in the window the answer begins
    hidden: Array
    age: Array
    cues: Array  # backwards; blank where unknown
    fills: Array  # blank where masked
    gist: Array
    targets: Array
    weights: Array


def batches(
    corpus: Corpus, plan: Hyperparameters, denoiser: bool, random: np.random.Generator
) -> Iterator[TrainingBatch]:
    """Endless. Each choice comes about once in an epoch; for a denoiser, as a block's start."""
    stretches = _stretches(corpus)
    size = GUESSES // HOLES if denoiser else GUESSES
    waiting = np.zeros((0, size), np.int32)
    while True:
        while len(waiting) < GROUPS:
            shuffled = [random.permutation(choices) for choices in stretches]
            epoch = np.vstack([np.resize(each, (-(-len(each) // size), size)) for each in shuffled])
            waiting = np.vstack([waiting, random.permutation(epoch)])
        choices, waiting = waiting[:GROUPS], waiting[GROUPS:]
        depth = random.choice(len(plan.depths), choices.shape, p=plan.depths)
        first = np.searchsorted(corpus.text_start, corpus.text_start[choices])
        source = np.maximum(choices - 1 - depth, first)
        if denoiser:
            yield _blocks(corpus, choices, source, random)
        else:
            yield _guesses(corpus, choices, choices, source)


def _stretches(corpus: Corpus) -> list[NDArray[np.intp]]:
    """The choices that can be guessed, which is all but each answer's first, in nearby runs."""
    choices = np.flatnonzero(np.diff(corpus.text_start) == 0) + 1
    answer = corpus.answer_start[choices]
    run = answer + (corpus.at[choices] - answer) // _STRETCH
    return np.split(choices, np.flatnonzero(np.diff(run)) + 1)


def _guesses(corpus: Corpus, choices: Ints, starts: Ints, source: Ints) -> TrainingBatch:
    """Guess `choices` from the state that made `source`, and the text before `starts`."""
    end = corpus.at[starts]
    left = end.max(axis=1, keepdims=True) - WINDOW
    behind = corpus.at[choices][..., None] - np.arange(1, CUE + 1)
    return TrainingBatch(
        text=corpus.words[left + np.arange(-CUE, WINDOW)],
        seen=end - left,
        opening=corpus.text_start[starts] - left,
        answer=corpus.answer_start[starts] - left,
        hidden=corpus.hidden(source),
        age=np.minimum(end - 1 - corpus.at[source], AGES - 1),
        cues=corpus.words[behind],
        fills=np.full(choices.shape, corpus.blank),
        gist=corpus.gist[choices],
        targets=corpus.targets[choices],
        weights=corpus.weights[choices],
    )


def _blocks(
    corpus: Corpus, starts: Ints, source: Ints, random: np.random.Generator
) -> TrainingBatch:
    """Blocks at a random stage of refinement: some holes filled, and some cues known."""
    stage = random.uniform(-0.3, 0.6, starts.shape).repeat(HOLES, axis=1)
    hole = np.tile(np.arange(HOLES), starts.shape)
    starts, source = starts.repeat(HOLES, axis=1), source.repeat(HOLES, axis=1)
    last = np.searchsorted(corpus.text_start, corpus.text_start[starts], side="right") - 1
    real = starts + hole <= last
    batch = _guesses(corpus, np.minimum(starts + hole, last), starts, source)
    # Early holes are the sure ones, as a rule, so they are the likeliest to be filled already.
    filled = real & (random.random(hole.shape) * (1 + hole) < 2 * stage)
    cued = (hole == 0) | (stage > 0)
    return batch._replace(
        cues=np.where(cued[..., None], batch.cues, corpus.blank),
        fills=np.where(filled, batch.targets[..., 0], corpus.blank),
        weights=batch.weights * (real & ~filled)[..., None],
    )
