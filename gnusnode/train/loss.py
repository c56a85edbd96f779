"""The networks on torch: their first weights, and how wrong they are on a batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gnusnode.drafters.heads import architecture
from gnusnode.drafters.heads.architecture import CUE, WINDOW, Array, CopyWindow
from gnusnode.drafters.heads.file_format import HeadMetadata
from gnusnode.train.batches import TrainingBatch
from gnusnode.train.corpus import Corpus

Parameters = dict[str, Array]

# As in EAGLE, a network also learns to foresee the model's next state. One token says little, and
# a network taught only tokens learns a small corpus by heart. The finished head drops this layer.
FORESIGHT = 2.0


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
    votes = logits.softmax(dim=-1)
    listed = batch.targets < shortlist
    copies = (batch.text[:, None, None, CUE:] == batch.targets[..., None]) & visible[:, :, None]
    won = listed * votes.gather(-1, batch.targets * listed)
    won = won + (copies * votes[:, :, None, shortlist:-1]).sum(dim=-1)
    won = torch.where(listed | copies.any(dim=-1), won, votes[..., -1:])
    return -torch.log(won + 1e-20)
