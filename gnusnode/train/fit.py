"""Gradient descent on one network, a step at a time."""

import numpy as np
import torch

from gnusnode.drafters.heads.file_format import HeadMetadata, Tensors
from gnusnode.train.batches import GROUPS, GUESSES, batches
from gnusnode.train.corpus import Corpus
from gnusnode.train.hyperparameters import Hyperparameters
from gnusnode.train.loss import TorchWeights, first_weights, loss, noise_width

_WARM_UP = 40  # steps
MIN_STEPS = 2 * _WARM_UP
# A table's entry acts alone, where a matrix's acts with hundreds, so it must move further.
_TABLES, _TABLE_RATE = (".bias", ".gain", ".clues"), 4


class Optimizer:
    """One head's weights in training, with AdamW's state."""

    def __init__(
        self, label: HeadMetadata, corpus: Corpus, recipe: Hyperparameters, start: Tensors
    ) -> None:
        """`start` holds any weights to begin with: a checkpoint's, or a sibling network's."""
        self.steps = int(start.get("steps", 0))
        self.planned_steps = max(recipe.epochs * len(corpus.at) / (GROUPS * GUESSES), MIN_STEPS)
        self.label = label
        self._random = np.random.default_rng(self.steps)
        self._batches = batches(corpus, recipe, label.denoiser, self._random)
        self._weights = {
            name: torch.tensor(start.get(name, first), requires_grad=True)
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

    def step(self, progress: float) -> float:
        """Learn from one batch, and return the loss. The rate falls to 0 as `progress` nears 1."""
        self.steps += 1
        self._warmth += 1
        for group in self._adam.param_groups:
            group["lr"] = group["peak"] * min(self._warmth / _WARM_UP, 1, 1.25 * (1 - progress))
        size = GROUPS * GUESSES * noise_width(self.label)
        offset = int(self._random.integers(len(self._noise) - size))
        noise = self._noise[offset : offset + size].reshape(GROUPS, GUESSES, -1)
        learner = TorchWeights(self._fixed | self._weights, noise)
        value = loss(learner, next(self._batches), self.label.denoiser)
        value.backward()
        self._adam.step()
        self._adam.zero_grad()
        return float(value.detach())


def _adam(weights: dict[str, torch.Tensor], recipe: Hyperparameters) -> torch.optim.Optimizer:
    tables = [weight for name, weight in weights.items() if name.endswith(_TABLES)]
    matrices = [weight for name, weight in weights.items() if not name.endswith(_TABLES)]
    groups = [
        {"params": tables, "peak": _TABLE_RATE * recipe.rate, "weight_decay": 0},
        {"params": matrices, "peak": recipe.rate, "weight_decay": recipe.decay},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
