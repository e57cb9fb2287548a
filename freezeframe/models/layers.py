"""The parts that all towers are made of.

They keep to operators that an IPU has, and to shapes that depend on the input's shape alone.
Weights start undefined: `assembly.assemble` gives each its value.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.architecture import Stack

# Finite, with room to add to it in float16: an infinity would trip an IPU's floating-point traps.
MASKED = -1e4

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
}


def _call(block: nn.Module, *inputs: Any) -> Tensor:
    return block(*inputs)


@dataclass(frozen=True)
class Kernels:
    """Ways to compute the same function. The back end chooses; the defaults are the fast ones."""

    fused_attention: bool = True
    # In a last block, compute only the token that the tower's output is read from.
    trim_last_block: bool = True
    linear: Callable[[Tensor, Tensor, Any], Tensor] = F.linear
    run_block: Callable[..., Tensor] = _call

    def apply(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, UsesKernels) and module.kernels is not self:
                module.kernels = self


class UsesKernels(nn.Module):
    kernels = Kernels()


class Linear(nn.Linear, UsesKernels):
    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)

    def reset_parameters(self) -> None:
        """Drawing 180 million numbers that a checkpoint then replaces would take seconds."""


def table(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def unit(vectors: Tensor) -> Tensor:
    """float32 rows of length one."""
    return F.normalize(vectors.float(), dim=-1)


class Attention(UsesKernels):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.heads, self.dropout = stack.heads, stack.attention_dropout
        self.qkv = Linear(stack.width, 3 * stack.width)
        self.out = Linear(stack.width, stack.width)

    def forward(self, x: Tensor, bias: Tensor | None = None, query: Tensor | None = None) -> Tensor:
        """x (B, L, D) -> (B, L, D); or, for `query` (B, Q, D) attending to x, (B, Q, D)."""
        if query is None:
            q, k, v = self.qkv(x).chunk(3, dim=-1)
        else:
            sizes = [x.shape[-1], 2 * x.shape[-1]]
            weights, biases = self.qkv.weight.split(sizes), self.qkv.bias.split(sizes)
            q = self.kernels.linear(query, weights[0], biases[0])
            k, v = self.kernels.linear(x, weights[1], biases[1]).chunk(2, dim=-1)
        return self.out(self.attend(q, k, v, bias))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """q (B, Q, D) over k and v (B, L, D), with an added `bias` (B or 1, 1, Q or 1, L) -> (B, Q, D)."""
        shape = q.shape
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        bias = None if bias is None else bias.to(q.dtype)
        if self.kernels.fused_attention:
            mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout)
        else:
            scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
            weights = (scores if bias is None else scores + bias).softmax(dim=-1)
            mixed = drop(weights, dropout) @ v
        return mixed.transpose(1, 2).reshape(shape)


def drop(x: Tensor, rate: float) -> Tensor:
    return F.dropout(x, rate) if rate else x


class Mlp(nn.Module):
    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.activation = stack.activation
        self.up = Linear(stack.width, stack.hidden)
        self.down = Linear(stack.hidden, stack.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_ACTIVATIONS[self.activation](self.up(x)))


def layer_norm(stack: Stack) -> nn.LayerNorm:
    return nn.LayerNorm(stack.width, eps=stack.eps)


class Block(nn.Module):
    """A transformer block that normalises before each part (ViT, CLIP) or after it (BERT)."""

    def __init__(self, stack: Stack, norm_first: bool = True) -> None:
        super().__init__()
        self.norm_first, self.dropout = norm_first, stack.dropout
        self.attention_norm, self.attention = layer_norm(stack), Attention(stack)
        self.mlp_norm, self.mlp = layer_norm(stack), Mlp(stack)

    def forward(self, x: Tensor, bias: Tensor | None = None, only: Tensor | None = None) -> Tensor:
        """x (B, L, D) -> (B, L, D); or the outputs of `only` (B, Q, D), some of x's tokens."""
        rate = self.dropout if self.training else 0.0
        kept = x if only is None else only
        if self.norm_first:
            query = None if only is None else self.attention_norm(only)
            kept = kept + drop(self.attention(self.attention_norm(x), bias, query), rate)
            return kept + drop(self.mlp(self.mlp_norm(kept)), rate)
        kept = self.attention_norm(kept + drop(self.attention(x, bias, only), rate))
        return self.mlp_norm(kept + drop(self.mlp(kept), rate))


class Tower(UsesKernels):
    """Embeddings, blocks and a head, each called as a module so that a back end can hook or place it."""

    embed: nn.Module
    blocks: nn.ModuleList
    head: nn.Module
    dropped_share = 0.0  # Of a video tower's patch positions, in training.

    def kept_places(self, clips: Tensor, places: int) -> Tensor | None:
        """(len(clips), K): a random choice of places for each clip, or None to keep all. K is fixed."""
        if not (self.training and self.dropped_share):
            return None
        count = max(1, round(places * (1 - self.dropped_share)))
        return torch.rand(len(clips), places, device=clips.device).topk(count, dim=1).indices

    def stages(self) -> list[nn.Module]:
        return [self.embed, *self.blocks, self.head]

    def learns(self) -> bool:
        """Whether its `features` change in training."""
        return any(parameter.requires_grad for stage in self.stages() for parameter in stage.parameters())
