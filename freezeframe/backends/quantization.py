"""Dynamic int8 quantization of linear layers, through oneDNN, on CPUs. It needs no calibration data."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from freezeframe.torch_internals import int8_linear, pack_int8

_ROTATED_CHANNELS = 16  # More cost time, and gain almost no accuracy.
_WEIGHT_LEVELS = 127
TINY = 1e-30  # It stands for the largest of a row of zeros. Gradients can be nearly so small.


@lru_cache(maxsize=None)
def _hadamard(size: int) -> Tensor:
    """A Hadamard matrix: orthogonal, with entries of one magnitude."""
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2)
    return torch.ones(1, 1) if size == 1 else torch.kron(step, _hadamard(size // 2))


def rotation(width: int) -> Tensor:
    """(G, G): the matrix by which each group of G channels is rotated, in rows of that width."""
    return _hadamard(math.gcd(width, _ROTATED_CHANNELS))


def _rotate(rows: Tensor) -> Tensor:
    """Each group of channels of (N, D), by a Hadamard matrix. A 1 x 1 convolution is faster than so thin a matmul."""
    matrix = rotation(rows.shape[1])
    groups = rows.reshape(1, len(rows), -1, len(matrix)).permute(0, 3, 1, 2)
    rotated = F.conv2d(groups, matrix.to(rows.dtype)[:, :, None, None])
    return rotated.permute(0, 2, 3, 1).reshape(rows.shape)


@torch.autocast("cpu", enabled=False)
def _quantize(rows: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """(N, D) -> int8 (N, D) from `-levels` to `levels`, and each row's float32 scale (N, 1).

    A few outlier channels would leave the others no bits. Rotating both operands alike spreads the outliers, and does
    not change the matmul's result.
    """
    rows = _rotate(rows)
    largest = torch.maximum(rows.amax(dim=1, keepdim=True), -rows.amin(dim=1, keepdim=True))
    top = levels * (1 - torch.finfo(rows.dtype).eps)  # Rounding in bfloat16 must not pass the last level.
    factor = (top / largest.float().clamp_(min=TINY)).to(rows.dtype)
    return rows.mul_(factor).round_().to(torch.int8), 1 / factor.float()


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(outputs, D) -> int8 of that shape, rotated, and each output's scale (outputs, 1)."""
    return _quantize(weight, _WEIGHT_LEVELS)


def _quantize_columns(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`quantize_weight` of its transpose. Transposing the floats first would take half as long again."""
    matrix = rotation(len(weight))
    rotated = (matrix @ weight.unflatten(0, (-1, len(matrix)))).flatten(0, 1)
    factor = _WEIGHT_LEVELS / rotated.abs().amax(dim=0).clamp_(min=TINY)
    return rotated.mul_(factor).round_().to(torch.int8).T.contiguous(), 1 / factor


class _PackedWeight(NamedTuple):
    values: Tensor  # From `pack_int8`.
    scales: Tensor  # (outputs,)

    @classmethod
    def of(cls, weight: Tensor, transposed: bool = False) -> _PackedWeight:
        values, scales = _quantize_columns(weight) if transposed else quantize_weight(weight)
        return cls(pack_int8(values), scales.flatten())

    def linear(self, x: Tensor, bias: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
        """`F.linear` of x (..., D), with a scale for each token and each output, so that no token affects another."""
        levels = activation_levels()
        rows, row_scales = _quantize(x.flatten(0, -2), levels)
        output = self.multiply(rows, levels, dtype)
        if bias is None:
            output.mul_(row_scales.to(dtype))
        else:
            torch.addcmul(bias.to(dtype), output, row_scales.to(dtype), out=output)
        return output.view(*x.shape[:-1], -1)

    def multiply(self, rows: Tensor, levels: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """int8 (N, D), which it overwrites -> (N, outputs). The kernel takes bytes around a zero point."""
        zero_point = levels + 1
        return int8_linear(rows.view(torch.uint8).add_(zero_point), zero_point, self.values, self.scales, dtype)


@lru_cache(maxsize=None)
def activation_levels() -> int:
    """Without VNNI, x86 adds pairs of products in 16 bits, which overflow unless the activations have only 7."""
    full = torch.full((64, 64), _WEIGHT_LEVELS, dtype=torch.int8)
    product = _PackedWeight(pack_int8(full), torch.ones(64)).multiply(full.clone(), 127)
    return 127 if bool((product == 64 * 127 * _WEIGHT_LEVELS).all()) else 63


def is_pooled(x: Tensor) -> bool:
    """Pooled tokens and their projections cost little and matter much, so they stay in floating point."""
    return x.ndim < 3 or x.shape[1] == 1


class Int8Linear:
    """`F.linear` in int8, for inference."""

    def __init__(self, output_dtype: torch.dtype = torch.float32) -> None:
        self._output_dtype = output_dtype
        self._weights: dict[tuple[int, torch.Size, bool], _PackedWeight] = {}

    def clear_cache(self) -> None:
        """Call this when the weights have changed."""
        self._weights.clear()

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias) if is_pooled(x) else self.packed(weight).linear(x, bias, self._output_dtype)

    def packed(self, weight: Tensor, transposed: bool = False) -> _PackedWeight:
        key = (weight.data_ptr(), weight.shape, transposed)
        if key not in self._weights:
            self._weights[key] = _PackedWeight.of(weight, transposed)
        return self._weights[key]


class Int8TrainingLinear(Int8Linear):
    """The output and the input gradient are in int8, and the weight gradient in float32, as in SwitchBack.

    That is Wortsman et al., 2023. A weight gradient sums over all tokens, and so would gather the most rounding.
    """

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if is_pooled(x):
            return F.linear(x, weight, bias)
        return _Int8Function.apply(x, weight, bias, self).view(*x.shape[:-1], -1)

    def packed(self, weight: Tensor, transposed: bool = False) -> _PackedWeight:
        """Only frozen weights are kept."""
        if weight.requires_grad:
            return _PackedWeight.of(weight.detach(), transposed)
        return super().packed(weight, transposed)


class _Int8Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, linear: Int8TrainingLinear) -> Tensor:
        """x (..., D) -> (tokens, outputs)."""
        rows = x.flatten(0, -2)
        context.linear, context.shape = linear, x.shape
        context.save_for_backward(rows if weight.requires_grad else None, weight)
        return linear.packed(weight).linear(rows, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        rows, weight = context.saved_tensors
        for_input, for_weight, for_bias, _ = context.needs_input_grad
        transposed = context.linear.packed(weight, transposed=True) if for_input else None
        return (
            transposed and transposed.linear(gradient, None).view(context.shape),
            gradient.T @ rows if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
            None,
        )
