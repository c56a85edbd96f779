"""EGGROLL (arXiv 2511.16652): evolution strategies with low-rank perturbations. No I/O.

A perturbation is E = A Bᵀ / √r, where A and B hold ±1 and are rebuilt from a hash of the parent,
the signer and the pair's index. A signer tries M + sigma E against M - sigma E and says only
which did better. All of it is integer arithmetic, so every CPU arrives at the same bytes.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gnusnode.inference.policy.weights import (
    MAX_GENERATION,
    MAX_WEIGHT,
    SHAPE,
    UNIT,
    Integers,
    Policy,
    Reals,
)

RANK = 4
PAIRS = 32  # for each signer in a generation
SIGMA = UNIT // 4
# The rate is alpha = STEP √N for N pairs. So a step's noise is the same however many voted, and
# its progress grows with the swarm.
STEP = SIGMA // 16
# Weight decay: each generation subtracts M / DECAY. A weight that affects no trace would
# otherwise drift without bound, and hurt a workload that comes later.
DECAY = 64

_ROOT_RANK = math.isqrt(RANK)
_BITS = sum(SHAPE) * RANK


@dataclass(frozen=True)
class PairScores:
    """One signer's scores for one generation."""

    parent: str
    signer: str
    votes: tuple[int, ...]  # for each pair: 1 if M + sigma E did better, -1 if worse, else 0
    proof: bytes = field(default=b"", compare=False)  # a peer's signature, kept to pass on

    def __post_init__(self) -> None:
        valid = all(isinstance(vote, int) and abs(vote) <= 1 for vote in self.votes)
        if not valid or len(self.votes) != PAIRS:
            raise ValueError(f"scores hold {PAIRS} votes of -1, 0 or 1")


def directions(parent: str, signer: str) -> Integers:
    """A Bᵀ for each of a signer's pairs."""
    seeds = (f"gnus eggroll 1\0{parent}\0{signer}\0{index}".encode() for index in range(PAIRS))
    stream = b"".join(hashlib.shake_256(seed).digest(_BITS // 8) for seed in seeds)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8)).astype(np.int64)
    signs = (2 * bits - 1).reshape(PAIRS, sum(SHAPE), RANK)
    a, b = signs[:, : SHAPE[0]], signs[:, SHAPE[0] :]
    return a @ b.transpose(0, 2, 1)


def population(parent: Policy, signer: str) -> Integers:
    """The weights that a signer must score: the plus half of every pair, then the minus half."""
    noise = directions(parent.hash, signer) * (SIGMA // _ROOT_RANK)
    return np.concatenate([parent.weights + noise, parent.weights - noise])


def vote(parent: Policy, signer: str, fitness: Reals) -> PairScores:
    """Only the sign counts, so that every signer has the same weight."""
    signs = np.sign(np.round(fitness[:PAIRS] - fitness[PAIRS:], 9)).astype(int)
    return PairScores(parent.hash, signer, tuple(signs.tolist()))


def update(parent: Policy, scores: Sequence[PairScores]) -> Policy:
    """M + (alpha / N) Σ f E, less the decay."""
    total = np.zeros(SHAPE, np.int64)
    for pair_scores in scores:
        total += np.tensordot(pair_scores.votes, directions(parent.hash, pair_scores.signer), 1)
    step = _divide(STEP * total, _ROOT_RANK * math.isqrt(PAIRS * len(scores)))
    weights = parent.weights - _divide(parent.weights, DECAY) + step
    generation = min(parent.generation + 1, MAX_GENERATION)
    return Policy.of(parent.start, generation, np.clip(weights, -MAX_WEIGHT, MAX_WEIGHT))


def _divide(numbers: Integers, divisor: int) -> Integers:
    """Towards zero, since rounding down would push every weight one way."""
    quotients: Integers = np.sign(numbers) * (np.abs(numbers) // divisor)
    return quotients
