"""What a head is trained on: the samples as flat arrays, and the batches drawn from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gnusnode.inference.drafters.heads.architecture import (
    AGES,
    CUE,
    HOLES,
    MAX_SHORTLIST,
    WINDOW,
    Array,
)
from gnusnode.inference.drafters.heads.file_format import Tensors
from gnusnode.inference.drafters.heads.recent_answers import Ints, TrainingSample
from gnusnode.inference.model.forward import Floats
from gnusnode.inference.model.kernels.matrix import Matrix
from gnusnode.inference.model.llama.gguf_reader import OutputLayer

RUNNERS_UP = 7  # tokens in a choice's soft target, besides the chosen one
GIST = 256  # principal components of the next hidden state, which a head learns to predict
SOFTNESS = 0.85  # the share of a choice's weight that follows the model's own distribution
TEMPERATURE = 0.8  # of that distribution: drafts serve greedy requests and sampled ones

States = Sequence[NDArray[np.float16]]

_INPUT_SCALES = "word.mean", "word.basis", "hidden.mean", "hidden.scale"
_RECURRENT = 3  # answers that must choose a token for it to join a trained head's shortlist

GROUPS = 12
GUESSES = 3 * HOLES  # in a group
_STRETCH = 96  # tokens that a group's guesses lie within, so that each sees most of the window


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


def lay_out(
    samples: Sequence[TrainingSample],
    embed: OutputLayer,
    rank: int,
    shortlist: int,
    base: Tensors | None = None,
) -> Corpus:
    """To train a head further, give its tensors as `base`. Its shortlist then comes first."""
    answers = [sample.recorded for sample in samples]
    tokens = np.concatenate([each.tokens for each in answers])
    starts = np.cumsum([0, *(len(each.tokens) for each in answers[:-1])])
    choices = [len(each.free) for each in answers]
    text_start = np.repeat(starts, choices)
    at = text_start + np.concatenate([each.free for each in answers])
    answer_start = text_start + np.repeat([each.start for each in answers], choices)

    vocabulary, counts = _by_frequency(tokens, tokens[at], text_start)
    if base:
        unlisted = ~np.isin(vocabulary, base["shortlist"])
        shortlist = len(base["shortlist"]) + int((counts[unlisted] >= _RECURRENT).sum())
        vocabulary = np.concatenate([base["shortlist"], vocabulary[unlisted]])
    shortlist = min(shortlist, len(vocabulary), MAX_SHORTLIST)
    word_of = np.zeros(vocabulary.max() + 1, np.int32)
    word_of[vocabulary] = np.arange(len(vocabulary))
    rows = embed(vocabulary)
    states = [sample.hidden for sample in samples]
    subsample = np.concatenate([part[:: len(at) // 8192 + 1].copy() for _, part in _parts(states)])
    inputs = base or _input_scales(rows[:shortlist], counts[:shortlist], subsample, rank)
    fixed: Tensors = {
        "shortlist": vocabulary[:shortlist],
        **{name: inputs[name].astype(np.float32) for name in _INPUT_SCALES},
    }
    mean, basis = fixed["word.mean"], fixed["word.basis"]
    vectors = np.vstack([(rows - mean) @ basis, np.zeros((1, rank), np.float32)])
    margin = WINDOW + CUE
    words = np.concatenate([np.full(margin, len(vocabulary), np.int32), word_of[tokens]])
    rows /= TEMPERATURE * embed.divisor
    targets, weights = _soft_targets(states, word_of[tokens[at]], rows, shortlist)
    places = at + margin, text_start + margin, answer_start + margin
    first_choice, gist = np.cumsum([0, *choices[:-1]]), _gist(states, subsample)
    return Corpus(fixed, vectors, words, states, first_choice, *places, gist, targets, weights)


def _input_scales(rows: Floats, counts: Ints, states: Floats, rank: int) -> Tensors:
    """What turns tokens and states into a head's inputs. Common words count for more."""
    mean, basis = _principal_components(rows, np.sqrt(counts + 1), rank)
    scales = mean, basis, states.mean(axis=0), 1 / (states.std(axis=0) + 0.01)
    return dict(zip(_INPUT_SCALES, scales, strict=True))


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
    targets, weights, listed = [], [], Matrix(rows[:shortlist])
    for choices, part in _parts(states):
        own, logits = chosen[choices], listed @ part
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


class TrainingBatch(NamedTuple):
    """The inputs and targets of one step. All shapes but `text`'s begin [GROUPS, GUESSES].

    A group comes from one text, and shares its window.
    """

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
    corpus: Corpus,
    depths: Sequence[float],
    denoiser: bool,
    random: np.random.Generator,
    groups: int = GROUPS,
) -> Iterator[TrainingBatch]:
    """Endless. Each choice comes about once in an epoch; for a denoiser, as a block's start."""
    stretches = _stretches(corpus)
    size = GUESSES // HOLES if denoiser else GUESSES
    waiting = np.zeros((0, size), np.int32)
    while True:
        while len(waiting) < groups:
            shuffled = [random.permutation(choices) for choices in stretches]
            epoch = np.vstack([np.resize(each, (-(-len(each) // size), size)) for each in shuffled])
            waiting = np.vstack([waiting, random.permutation(epoch)])
        choices, waiting = waiting[:groups], waiting[groups:]
        depth = random.choice(len(depths), choices.shape, p=depths)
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
