"""Fits a head to millions of tokens: `gnusnode train`'s loss, with large batches and Muon."""

from collections.abc import Iterator

import numpy as np
import torch

from gnusnode.inference.drafters.heads.file_format import HeadMetadata, Tensors
from gnusnode.teaching.adapter.layers import Arithmetic
from gnusnode.teaching.heads.corpus import GUESSES, Corpus, batches
from gnusnode.teaching.heads.fit import TorchWeights, first_weights, is_table, loss, noise_width

DEPTHS = 0.42, 0.27, 0.18, 0.13  # the share of examples that are a draft's 1st, 2nd... guess
GROUPS, PARTS = 24, 8  # a step sums the gradients of so many parts, which each fit the CPU's cache
STEP = PARTS * GROUPS * GUESSES  # examples
RATE, TABLE_RATE, DECAY, DROPOUT = 0.004, 0.012, 0.1, 0.1
_WARM_UP = 20  # steps


def descend(label: HeadMetadata, corpus: Corpus, steps: int) -> Iterator[Tensors]:
    """Yields the weights after each step. The rate falls to nothing at the last."""
    random, dtype = np.random.default_rng(0), Arithmetic.fastest(torch.device("cpu")).dtype
    first = first_weights(label, corpus, random)
    weights = {name: torch.tensor(each, requires_grad=True) for name, each in first.items()}
    fixed = {name: torch.tensor(corpus.fixed[name]) for name in ("hidden.mean", "hidden.scale")}
    fixed["vectors"] = torch.tensor(corpus.vectors, dtype=dtype)
    fixed["words"] = fixed["vectors"][: corpus.shortlist]
    tables = [weight for name, weight in weights.items() if is_table(name)]
    matrices = [weight for name, weight in weights.items() if not is_table(name)]
    optimizers = (
        torch.optim.AdamW(tables, TABLE_RATE, betas=(0.9, 0.99), weight_decay=0),
        torch.optim.Muon(matrices, RATE, DECAY, adjust_lr_fn="match_rms_adamw"),
    )
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(
            each, lambda step: min((step + 1) / _WARM_UP, 1, 1.25 * (1 - step / steps))
        )
        for each in optimizers
    ]
    size = GROUPS * GUESSES * noise_width(label)
    noise = ((torch.rand(4 * size) >= DROPOUT) / (1 - DROPOUT)).to(dtype)
    parts = batches(corpus, DEPTHS, label.denoiser, random, GROUPS)
    for _ in range(steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            for offset in random.integers(3 * size, size=PARTS):
                kept = noise[offset : offset + size].reshape(GROUPS, GUESSES, -1)
                loss(TorchWeights(fixed | weights, kept), next(parts), label.denoiser).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        yield {name: weight.numpy(force=True) for name, weight in weights.items()}
