"""Samples, laid out as flat arrays for training, with the model's distribution at each choice."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gnusnode.drafters.heads.architecture import CUE, WINDOW
from gnusnode.drafters.heads.file_format import Tensors
from gnusnode.drafters.heads.recent_answers import Ints, TrainingSample
from gnusnode.model.forward import Floats

RUNNERS_UP = 7  # tokens in a choice's soft target, besides the chosen one
GIST = 256  # principal components of the next hidden state, which a head learns to predict
SOFTNESS = 0.85  # the share of a choice's weight that follows the model's own distribution

Embed = Callable[[Ints], Floats]
States = Sequence[NDArray[np.float16]]


@dataclass(frozen=True, eq=False)
class Corpus:
    """The training samples, as flat arrays.

    A word is a token renumbered: the shortlist, then the other tokens here, then a blank.
    """

    fixed: Tensors  # a head's untrained tensors, bar its calibration
    vectors: Floats  # for each word
    words: Ints  # all the texts, end to end, after a window of blanks
    states: States  # for each text: the samples' own arrays, since they are most of the memory
    first_choice: Ints  # of each text
    # The rest have a row for each free choice.
    at: Ints  # its position in `words`
    text_start: Ints
    answer_start: Ints
    gist: NDArray[np.float16]  # its hidden state, reduced to GIST components
    targets: Ints  # the chosen word, then the runners-up
    weights: Floats  # of these; they sum to 1

    @property
    def shortlist(self) -> int:
        return len(self.fixed["shortlist"])

    @property
    def blank(self) -> int:
        return len(self.vectors) - 1

    def hidden(self, groups: Ints) -> NDArray[np.float16]:
        """The state that made each choice. Those of one group are from one text."""
        texts = np.searchsorted(self.first_choice, groups[:, 0], side="right") - 1
        lines = groups - self.first_choice[texts, None]
        return np.stack([self.states[text][own] for text, own in zip(texts, lines, strict=True)])


def lay_out(samples: Sequence[TrainingSample], embed: Embed, rank: int, shortlist: int) -> Corpus:
    answers = [sample.recorded for sample in samples]
    tokens = np.concatenate([each.tokens for each in answers])
    starts = np.cumsum([0, *(len(each.tokens) for each in answers[:-1])])
    choices = [len(each.free) for each in answers]
    text_start = np.repeat(starts, choices)
    at = text_start + np.concatenate([each.free for each in answers])
    answer_start = text_start + np.repeat([each.start for each in answers], choices)

    vocabulary, counts = _by_frequency(tokens, tokens[at], text_start)
    shortlist = min(shortlist, len(vocabulary))
    word_of = np.zeros(vocabulary.max() + 1, np.int32)
    word_of[vocabulary] = np.arange(len(vocabulary))
    rows = embed(vocabulary)
    # Common words count for more.
    mean, basis = _principal_components(rows[:shortlist], np.sqrt(counts[:shortlist] + 1), rank)
    states = [sample.hidden for sample in samples]
    subsample = np.concatenate([part[:: len(at) // 8192 + 1].copy() for _, part in _parts(states)])
    fixed = {
        "shortlist": vocabulary[:shortlist],
        "word.mean": mean,
        "word.basis": basis,
        "hidden.mean": subsample.mean(axis=0),
        "hidden.scale": 1 / (subsample.std(axis=0) + 0.01),
    }
    vectors = np.vstack([(rows - mean) @ basis, np.zeros((1, rank), np.float32)])
    margin = WINDOW + CUE
    words = np.concatenate([np.full(margin, len(vocabulary), np.int32), word_of[tokens]])
    targets, weights = _soft_targets(states, word_of[tokens[at]], rows, shortlist)
    places = at + margin, text_start + margin, answer_start + margin
    first_choice, gist = np.cumsum([0, *choices[:-1]]), _gist(states, subsample)
    return Corpus(fixed, vectors, words, states, first_choice, *places, gist, targets, weights)


def _parts(states: States) -> Iterator[tuple[slice, Floats]]:
    """The choices, a thousand or so at a time, with their states."""
    begin = end = first = 0
    for last, each in enumerate(states, 1):
        end += len(each)
        if end - begin >= 1024 or last == len(states):
            yield slice(begin, end), np.concatenate(states[first:last], dtype=np.float32)
            begin, first = end, last


def _by_frequency(tokens: Ints, chosen: Ints, text: Ints) -> tuple[Ints, Ints]:
    """Every token, by the number of answers that chose it. Repeats within one can be copied."""
    distinct = np.unique(np.stack([text, chosen]), axis=1)[1]
    counts = np.bincount(distinct, minlength=tokens.max() + 1)
    seen = np.unique(tokens)
    order = seen[np.argsort(-counts[seen], kind="stable")]
    return order, counts[order].astype(np.int32)


def _gist(states: States, subsample: Floats) -> NDArray[np.float16]:
    scale = 1 / (subsample.std(axis=0) + 0.01)
    mean, basis = _principal_components(subsample * scale, np.ones(len(subsample)), GIST)
    gist = np.empty((sum(map(len, states)), basis.shape[1]), np.float16)
    for choices, part in _parts(states):
        gist[choices] = (part * scale - mean) @ basis
    return gist


def _principal_components(rows: Floats, importance: np.ndarray, rank: int) -> tuple[Floats, Floats]:
    """The rows' mean, and a basis that half whitens them, to an average size of 1."""
    weights = (importance / importance.sum()).astype(np.float32)
    mean = weights @ rows
    centred = rows - mean
    variances, axes = np.linalg.eigh(centred.T * weights @ centred)
    variances = np.maximum(variances[::-1][:rank], variances[-1] * 1e-4)
    basis = axes[:, ::-1][:, :rank] * variances**-0.25
    return mean, basis / np.sqrt(np.sqrt(variances).mean())


def _soft_targets(
    states: States, chosen: Ints, rows: Floats, shortlist: int
) -> tuple[Ints, Floats]:
    """Each choice's token and runners-up, weighted by the model's own softmax over them."""
    targets, weights = [], []
    for choices, part in _parts(states):
        own, logits = chosen[choices], part @ rows[:shortlist].T
        lines = np.arange(len(own))
        logits[lines[own < shortlist], own[own < shortlist]] = -np.inf
        words, scores = [own], [(part * rows[own]).sum(axis=1)]
        for _ in range(RUNNERS_UP):
            words.append(best := logits.argmax(axis=1).astype(np.int32))
            scores.append(logits[lines, best])
            logits[lines, best] = -np.inf
        soft = np.exp(np.stack(scores, axis=1) - np.max(scores, axis=0)[:, None])
        soft *= SOFTNESS / soft.sum(axis=1, keepdims=True)
        soft[:, 0] += 1 - SOFTNESS
        targets.append(np.stack(words, axis=1))
        weights.append(soft)
    return np.concatenate(targets), np.concatenate(weights)
