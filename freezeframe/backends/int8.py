"""Linear layers in 8-bit integers, for inference on CPUs."""

from __future__ import annotations

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_FEWEST_ROWS = 32  # Below this are heads and class tokens, which cost little and matter much.
_ROTATED = 64  # Channels mixed together.


@lru_cache(maxsize=None)
def _hadamard(size: int) -> Tensor:
    """Orthogonal, with entries of one magnitude."""
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.ones(1, 1) if size == 1 else torch.kron(step, _hadamard(size // 2))


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """(N, D) -> int8 (N, D), and each row's scale (N, 1).

    A few huge channels would leave the rest no bits. Rotating both operands alike spreads those out, and changes no
    product.
    """
    size = math.gcd(rows.shape[1], _ROTATED)
    rows = (rows.reshape(-1, size) @ _hadamard(size)).view(rows.shape)
    scale = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True)).clamp_(min=1e-12) / 127
    return rows.div_(scale).round_().to(torch.int8), scale


class Int8Products:
    """`F.linear` with a scale for each token and for each output, so that no row depends on its batch."""

    def __init__(self) -> None:
        self._weights: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def forget(self) -> None:
        """Call this when the weights have changed."""
        self._weights.clear()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.ndim < 3 or x.shape[1] < _FEWEST_ROWS:
            return F.linear(x, weight, bias)
        key = (weight.data_ptr(), len(weight))
        if key not in self._weights:
            values, scales = _quantised(weight)
            self._weights[key] = values.T, scales.T
        (rows, row_scales), (values, scales) = _quantised(x.flatten(0, -2)), self._weights[key]
        output = (torch._int_mm(rows, values) * row_scales).mul_(scales)
        return (output if bias is None else output.add_(bias)).reshape(*x.shape[:-1], -1)
