"""The Muon optimiser, for LoRA's matrices."""

from collections.abc import Mapping

import torch

MOMENTUM = 0.8
_ADAM_SIZE = 0.2  # the root mean square of a typical AdamW update, so that rates are comparable
_FLOOR = 1e-5  # of the largest eigenvalue: directions below it are noise, and are not scaled up


class Muon:
    """Nesterov momentum, with each matrix's update made orthogonal.

    torch's own Muon iterates in bfloat16, which most CPUs emulate slowly. One side of a LoRA matrix
    is only the rank, so an exact decomposition in float32 costs little.
    """

    def __init__(self, weights: Mapping[str, torch.Tensor]) -> None:
        self.momenta = {name: torch.zeros_like(weight) for name, weight in weights.items()}
        self._weights = weights

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply the gradients, and clear them."""
        for name, weight in self._weights.items():
            assert weight.grad is not None
            momentum = self.momenta[name].lerp_(weight.grad, 1 - MOMENTUM)
            direction = orthogonal(weight.grad.lerp(momentum, MOMENTUM))
            weight.sub_(direction, alpha=rate * _ADAM_SIZE * max(weight.shape) ** 0.5)
            weight.grad = None


def orthogonal(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix with its singular values set to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonal(matrix.T).T
    # On the CPU, since a GPU gains nothing on so small a matrix, and Apple's cannot do it.
    values, vectors = torch.linalg.eigh((matrix @ matrix.T).cpu())
    scales = (values.clamp(min=0) + _FLOOR * values[-1] + 1e-30).rsqrt()
    whitening: torch.Tensor = (vectors * scales) @ vectors.T
    return whitening.to(matrix.device) @ matrix
