"""Fits one head on torch: its recipe, its first weights, its loss, and a step of descent."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from gnusnode.inference.drafters.heads import architecture
from gnusnode.inference.drafters.heads.architecture import CUE, WINDOW, Array, CopyWindow
from gnusnode.inference.drafters.heads.file_format import HeadKind, HeadMetadata, Tensors
from gnusnode.teaching.heads.corpus import GROUPS, GUESSES, Corpus, TrainingBatch, batches

RANK = 320
SHORTLIST = 3072

_WARM_UP = 40  # steps
MIN_STEPS = 2 * _WARM_UP
# A table's entry acts alone, where a matrix's acts with hundreds, so it must move further.
_TABLE_RATE = 4

Parameters = dict[str, Array]

# As in EAGLE, a network also learns to foresee the model's next state. One token says little, and
# a network taught only tokens learns a small corpus by heart. The finished head drops this layer.
FORESIGHT = 2.0


@dataclass(frozen=True)
class Hyperparameters:
    """The size and training schedule of one head."""

    width: int
    depths: tuple[float, ...]  # the share of examples that are a draft's 1st, 2nd... guess
    share: float  # of the time for training
    epochs: float  # it stops here, even with time to spare
    rate: float = 2e-3
    decay: float = 0.6
    dropout: float = 0.25


HYPERPARAMETERS: Mapping[HeadKind, Hyperparameters] = {
    "frozen_micro_mtp": Hyperparameters(384, (0.6, 0.2, 0.12, 0.08), share=0.6, epochs=16),
    # A tree is only as good as its deeper levels.
    "tiny_causal_tree": Hyperparameters(384, (0.35, 0.3, 0.2, 0.15), share=0.2, epochs=16),
    "micro_diffusion": Hyperparameters(256, (0.7, 0.15, 0.1, 0.05), share=0.2, epochs=30),
}


def hyperparameters_for(drafter: HeadKind, *, from_scratch: bool) -> Hyperparameters:
    """A head that starts from another's weights must not forget what that one knew."""
    plan = HYPERPARAMETERS[drafter]
    return plan if from_scratch else replace(plan, epochs=4, rate=5e-4, decay=0.1)


class Optimizer:
    """One head's weights in training, with AdamW's state."""

    def __init__(
        self, label: HeadMetadata, corpus: Corpus, recipe: Hyperparameters, start: Tensors
    ) -> None:
        """`start` holds any weights to begin with: a checkpoint's, or a sibling network's."""
        self.steps = int(start.get("steps", 0))
        self.done = float(start.get("done", 0))  # the share of its training
        self.planned_steps = max(recipe.epochs * len(corpus.at) / (GROUPS * GUESSES), MIN_STEPS)
        self.label = label
        self._random = np.random.default_rng(self.steps)
        self._batches = batches(corpus, recipe.depths, label.denoiser, self._random)
        self._weights = {
            name: torch.tensor(_continued(first, start.get(name)), requires_grad=True)
            for name, first in first_weights(label, corpus, self._random).items()
        }
        self._adam = _adam(self._weights, recipe)
        self._warmth = 0  # the moments are not saved, so a resumed run warms up again
        fixed = {name: corpus.fixed[name] for name in ("hidden.mean", "hidden.scale")}
        fixed |= {"vectors": corpus.vectors, "words": corpus.vectors[: corpus.shortlist]}
        self._fixed = {name: torch.as_tensor(a, dtype=torch.float32) for name, a in fixed.items()}
        kept = self._random.random(1 << 21, np.float32) >= recipe.dropout
        self._noise = torch.from_numpy(kept / np.float32(1 - recipe.dropout))

    @property
    def weights(self) -> Tensors:
        weights = {name: weight.numpy(force=True).copy() for name, weight in self._weights.items()}
        return weights | {"steps": np.array(self.steps)}

    def state(self) -> Tensors:
        return {**self.weights, "done": np.array(self.done)}

    def step(self) -> None:
        """Learn from one batch. The rate falls to 0 as `done` nears 1."""
        self.steps += 1
        self._warmth += 1
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * min(self._warmth / _WARM_UP, 1, 1.25 * (1 - self.done))
        size = GROUPS * GUESSES * noise_width(self.label)
        offset = int(self._random.integers(len(self._noise) - size))
        noise = self._noise[offset : offset + size].reshape(GROUPS, GUESSES, -1)
        learner = TorchWeights(self._fixed | self._weights, noise)
        value = loss(learner, next(self._batches), self.label.denoiser)
        value.backward()
        self._adam.step()
        self._adam.zero_grad()


def _continued(first: Array, trained: Array | None) -> Array:
    """The trained weights, if any. Words that have joined the shortlist keep their first ones."""
    if trained is not None:
        first[: len(trained)] = trained
    return first


def is_table(name: str) -> bool:
    return name.endswith((".bias", ".gain", ".clues"))


def _adam(weights: dict[str, torch.Tensor], recipe: Hyperparameters) -> torch.optim.Optimizer:
    tables = [weight for name, weight in weights.items() if is_table(name)]
    matrices = [weight for name, weight in weights.items() if not is_table(name)]
    groups = [
        {"params": tables, "peak": _TABLE_RATE * recipe.rate, "weight_decay": 0},
        {"params": matrices, "peak": recipe.rate, "weight_decay": recipe.decay},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)


@dataclass
class TorchWeights:
    """The training side of `architecture.Weights`."""

    tensors: Mapping[str, Array]
    noise: Array  # dropout's factors. Drawing new ones each step would take too long
    used: int = 0
    inputs: dict[str, Array] = field(default_factory=dict)  # what each matrix was applied to

    @property
    def xp(self) -> Any:
        return torch

    def __getitem__(self, name: str) -> Array:
        return self.tensors[name]

    def apply(self, name: str, x: Array) -> Array:
        self.inputs[name] = x
        return x @ self[name].T

    def dropout(self, x: Array) -> Array:
        self.used += x.shape[-1]
        return x * self.noise[..., self.used - x.shape[-1] : self.used]


def noise_width(label: HeadMetadata) -> int:
    """The values that `dropout` sees in a guess: the inputs, and each feed-forward's middle."""
    sizes = architecture.matrices(label.shape, label.denoiser)
    return sum(sizes[name][1] for name in ("state", "cue", "first.down", "second.down"))


def first_weights(label: HeadMetadata, corpus: Corpus, random: np.random.Generator) -> Parameters:
    """It starts out knowing each word's frequency, and that a long match is worth copying."""
    sizes = architecture.matrices(label.shape, label.denoiser)
    sizes["foresight"] = corpus.gist.shape[1], label.shape.width
    weights = {name: random.normal(0, 0.5 * size[1] ** -0.5, size) for name, size in sizes.items()}
    weights |= {
        n: np.zeros(size) for n, size in architecture.tables(label.shape, label.denoiser).items()
    }
    weights["answer"] *= 0.2
    weights["foresight"] *= 0  # so that it does not upset the weights of a trained head
    weights["age.gain"] += 1
    counts = np.bincount(corpus.targets[:, 0], minlength=corpus.shortlist)[: corpus.shortlist] + 1
    weights["answer.bias"] = np.log(counts / counts.max()) / 2
    weights["glance.clues"][:CUE] = weights["answer.clues"][:CUE] = [2.5, 1.5, 1, 0.5, 0.5, 0.5]
    weights["answer.clues"][-5] = -3
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


def loss(learner: TorchWeights, arrays: TrainingBatch, denoiser: bool) -> Array:
    vectors, batch = learner["vectors"], TrainingBatch(*map(_tensor, arrays))
    clues, visible = map(_tensor, _copy_features(arrays, blank=len(vectors) - 1))
    text = CopyWindow(vectors[batch.text], clues, torch.where(visible, 0.0, -1e4))
    given = architecture.absorb(learner, batch.hidden), batch.age, vectors[batch.cues]
    if denoiser:
        logits = architecture.denoise(learner, *given, vectors[batch.fills], text)
    else:
        logits = architecture.predict(learner, *given, text)
    miss = (learner.apply("foresight", learner.inputs["answer"]) - batch.gist) ** 2
    faults = _surprise(logits, batch, visible) + FORESIGHT * miss.mean(dim=-1, keepdim=True)
    return (batch.weights * faults).sum() / (batch.weights.sum() + 1e-6)


def _tensor(array: Array) -> torch.Tensor:
    """Numbers as float32 and indices as int64, whatever the corpus keeps them in."""
    kinds = {"f": torch.float32, "i": torch.int64, "b": torch.bool}
    return torch.tensor(array, dtype=kinds[array.dtype.kind])


def _copy_features(batch: TrainingBatch, blank: int) -> tuple[Array, Array]:
    """The clues of each position in the window, and whether a guess may look at it."""
    position = np.arange(WINDOW)
    visible = (position >= batch.opening[..., None]) & (position < batch.seen[..., None])
    distance = np.maximum(batch.seen[..., None] - position, 1).astype(np.float32)
    answered = position >= batch.answer[..., None]
    cues = np.where(batch.cues == blank, -1, batch.cues)
    return architecture.find_clues(batch.text, cues, distance, answered), visible


def _surprise(logits: Array, batch: TrainingBatch, visible: Array) -> Array:
    """At each target. A word gets all the votes for it, in the shortlist and in the text. Where it
    can get none, "something else" is the right answer.
    """
    shortlist = logits.shape[-1] - WINDOW - 1
    listed = batch.targets < shortlist
    # One gather, since the gradient of each would fill an array as wide as the shortlist.
    unlisted = torch.arange(shortlist, logits.shape[-1]).expand(*listed.shape[:-1], -1)
    votes = logits.softmax(dim=-1).gather(-1, torch.cat([batch.targets * listed, unlisted], dim=-1))
    by_list, by_place, others = votes.split([listed.shape[-1], WINDOW, 1], dim=-1)
    copies = (batch.text[:, None, None, CUE:] == batch.targets[..., None]) & visible[:, :, None]
    won = listed * by_list + (copies * by_place[:, :, None]).sum(dim=-1)
    won = torch.where(listed | copies.amax(dim=-1), won, others)
    return -torch.log(won + 1e-20)
