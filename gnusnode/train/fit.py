"""Gradient descent on one network, a step at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from gnusnode.drafters.heads.architecture import Array
from gnusnode.drafters.heads.file_format import HeadMetadata, Tensors
from gnusnode.train.batches import GROUPS, GUESSES, TrainingBatch, batches
from gnusnode.train.corpus import Corpus
from gnusnode.train.hyperparameters import Hyperparameters
from gnusnode.train.loss import JaxWeights, Parameters, first_weights, loss, noise_width

_WARM_UP = 40  # steps
MIN_STEPS = 2 * _WARM_UP
_ADAM = optax.scale_by_adam(b2=0.99)


class Optimizer:
    def __init__(
        self, label: HeadMetadata, corpus: Corpus, recipe: Hyperparameters, start: Tensors
    ) -> None:
        """`start` holds any weights to begin with: a checkpoint's, or a sibling network's."""
        self.steps = int(start.get("steps", 0))
        self.planned_steps = max(recipe.epochs * len(corpus.at) / (GROUPS * GUESSES), MIN_STEPS)
        self.label, self._recipe = label, recipe
        self._random = np.random.default_rng(self.steps)
        self._batches = batches(corpus, recipe, label.denoiser, self._random)
        self._weights = {
            name: start.get(name, first)
            for name, first in first_weights(label, corpus, self._random).items()
        }
        self._moments = _ADAM.init(self._weights)
        self._warmth = 0  # the moments are not saved, so a resumed run warms up again
        self._fixed = jax.device_put(
            {name: corpus.fixed[name] for name in ("hidden.mean", "hidden.scale")}
            | {"vectors": corpus.vectors, "words": corpus.vectors[: corpus.shortlist]}
        )
        kept = self._random.random(1 << 21, np.float32) >= recipe.dropout
        self._noise = kept / np.float32(1 - recipe.dropout)

    @property
    def weights(self) -> Tensors:
        weights = {name: np.array(weight) for name, weight in self._weights.items()}
        return weights | {"steps": np.array(self.steps)}

    def step(self, progress: float) -> float:
        """Learn from one batch, and return the loss. The rate falls to 0 as `progress` nears 1."""
        self.steps += 1
        self._warmth += 1
        rate = self._recipe.rate * min(self._warmth / _WARM_UP, 1, 1.25 * (1 - progress))
        size = GROUPS * GUESSES * noise_width(self.label)
        offset = self._random.integers(len(self._noise) - size)
        noise = self._noise[offset : offset + size].reshape(GROUPS, GUESSES, -1)
        state = self._weights, self._moments
        inputs = self._fixed, next(self._batches), noise, rate, self._recipe.decay
        self._weights, self._moments, value = _step(self.label.denoiser, *state, *inputs)
        return float(value)


@partial(jax.jit, static_argnums=0, donate_argnums=(1, 2))
def _step(
    denoiser: bool,
    weights: Parameters,
    moments: Any,
    fixed: Mapping[str, Array],
    batch: TrainingBatch,
    noise: Array,
    rate: float,
    decay: float,
) -> tuple[Parameters, Any, Array]:
    def objective(trial: Parameters) -> Array:
        return loss(JaxWeights({**fixed, **trial}, noise), batch, denoiser)

    value, gradient = jax.value_and_grad(objective)(weights)
    direction, moments = _ADAM.update(gradient, moments)

    def change(name: str) -> Array:
        # A table's entry acts alone, where a matrix's acts with hundreds, so it must move further.
        if name.endswith((".bias", ".gain", ".clues")):
            return 4 * direction[name]
        return direction[name] + decay * weights[name]

    return {name: weights[name] - rate * change(name) for name in weights}, moments, value
