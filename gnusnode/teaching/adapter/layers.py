"""A frozen linear layer with a LoRA beside it, in the arithmetic that the device is fastest at."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

RANK = 16
ALPHA = 32
_GAIN = 1.4  # the least for which coarser numbers are worth converting to


@dataclass(frozen=True)
class Arithmetic:
    """The number formats of a training. The adapter itself is always kept in float32."""

    dtype: torch.dtype = torch.float32
    int8_gradients: bool = False  # through the frozen weights

    @classmethod
    def fastest(cls, device: torch.device) -> "Arithmetic":
        """A CPU emulates the formats that it has no instructions for, slowly. A clock can tell."""
        if device.type != "cpu":
            return cls()
        bfloat16_s = _seconds(torch.mm, torch.bfloat16)
        if _GAIN * bfloat16_s > _seconds(torch.mm, torch.float32):
            return cls()
        return cls(torch.bfloat16, _GAIN * _seconds(torch._int_mm, torch.int8) < bfloat16_s)


def _seconds(multiply: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> float:
    rows, weight = torch.ones(192, 1024, dtype=dtype), torch.ones(1024, 512, dtype=dtype)
    times = []
    for _ in range(5):
        began = time.thread_time()  # which other programs disturb least
        multiply(rows, weight)
        times.append(time.thread_time() - began)
    return min(times)


class AdaptedLinear(torch.nn.Module):
    """`frozen(x) + ALPHA / RANK * x @ a.T @ b.T`."""

    def __init__(self, frozen: torch.nn.Linear, int8_gradients: bool) -> None:
        super().__init__()
        self.frozen, device = frozen, frozen.weight.device
        self._int8 = _to_int8(frozen.weight, dim=0) if int8_gradients else None
        bound = 1 / math.sqrt(frozen.in_features)
        a = torch.empty(RANK, frozen.in_features).uniform_(-bound, bound)
        self.a = torch.nn.Parameter(a.to(device))
        self.b = torch.nn.Parameter(torch.zeros(frozen.out_features, RANK, device=device))

    def forward(self, rows: Tensor) -> Tensor:
        a, b = self.a.to(rows.dtype), (ALPHA / RANK * self.b).to(rows.dtype)
        out: Tensor = _Product.apply(rows.flatten(0, -2), a, b, self)  # type: ignore[no-untyped-call]
        return out.view(*rows.shape[:-1], -1)

    def through_frozen(self, gradient: Tensor) -> Tensor:
        """`gradient @ weight`. Rounding is only noise here; in `forward` it would be a bias."""
        if self._int8 is None:
            return gradient @ self.frozen.weight
        weight, column_scales = self._int8
        rows, row_scales = _to_int8(gradient, dim=1)
        product = torch._int_mm(rows, weight).float()
        return product.mul_(row_scales).mul_(column_scales).to(gradient.dtype)


class _Product(torch.autograd.Function):
    """The whole layer as one node of the graph, with the adapter's products added in place."""

    @staticmethod
    def forward(context: Any, rows: Tensor, a: Tensor, b: Tensor, layer: AdaptedLinear) -> Tensor:
        narrow = rows @ a.T
        context.save_for_backward(rows, a, b, narrow)
        context.layer = layer
        # In this order: a small term that is added to an already rounded product is lost.
        out = torch.nn.functional.linear(narrow, b, layer.frozen.bias)
        return out.addmm_(rows, layer.frozen.weight.T)

    @staticmethod
    def backward(context: Any, of_out: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        rows, a, b, narrow = context.saved_tensors
        of_narrow = of_out @ b
        of_rows = context.layer.through_frozen(of_out).addmm_(of_narrow, a)
        return of_rows, of_narrow.T @ rows, (narrow.T @ of_out).T, None


def _to_int8(matrix: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The matrix is about the first result times the second, which is constant along `dim`."""
    scales = matrix.abs().amax(dim, keepdim=True).float() / 127 + 1e-30
    return (matrix / scales).round_().to(torch.int8), scales
