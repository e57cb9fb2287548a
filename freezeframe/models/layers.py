"""The layers that backbones and heads are made of.

They use only operators that an IPU has, and their shapes depend on nothing but the input's shape.
"""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.core.seeding import seed_for
from freezeframe.models.architecture import TransformerConfig

# The logit of a masked position. It is finite even in float16, because an infinity trips an IPU's exceptions.
MASKED = -1e4
# CUDA's fused attention fails on more sequences than this. Temporal attention has one for each patch of each clip.
_MOST_FUSED_SEQUENCES = 65_535
# Flash attention's backward pass pads each sequence to 128 queries, and one over time has only a clip's frames.
_SHORTEST_FUSED = 32
# cuDNN builds a plan for each new shape, and captions come in every length.
_SHORTEST_FUSED_WITH_MASK = 80

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
}


def activate(name: str, x: Tensor) -> Tensor:
    return ACTIVATIONS[name](x)


def _call(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


@dataclass(frozen=True)
class Kernels:
    """Interchangeable implementations, among which a back end chooses. The defaults are fast and exact."""

    fused_attention: bool = True
    trim_last_block: bool = True  # The last block then computes only the token that is pooled.
    linear: Callable[[Tensor, Tensor, Any], Tensor] = F.linear
    activate: Callable[[str, Tensor], Tensor] = activate
    merged_tokens: float = 0.0  # The share that token merging takes away, in the backbones that have it.
    reuses_patches: bool = False  # In place of that, for clips that hardly change.
    run_block: Callable[..., Tensor] = _call  # Activation checkpointing replaces this.
    # It takes a method that treats each sample alone, and the method's inputs. A runtime may compile the method, and
    # run it in the background. What it returns waits for the outputs.
    start_graph: Callable[..., Callable[[], tuple[Tensor, ...]]] = partial

    def install(self, model: nn.Module) -> None:
        """Sets them for good, on a copy that the caller owns."""
        for module in model.modules():
            if isinstance(module, UsesKernels):
                module.kernels = self

    @contextmanager
    def applied_to(self, model: nn.Module) -> Iterator[None]:
        self.install(model)
        try:
            yield
        finally:
            UsesKernels.kernels.install(model)


class UsesKernels(nn.Module):
    kernels = Kernels()


class Traceable(nn.Module):
    """A function as a module, since tracing takes weights only from a module that holds them."""

    def __init__(self, weights: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.weights = weights
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def lazy_normal_(parameter: nn.Parameter, std: float) -> nn.Parameter:
    """Marks a parameter for `Initializer`. Drawing values that a checkpoint then replaces would take seconds."""
    vars(parameter)["init_std"] = std
    return parameter


def learned_embedding(rows: int, width: int, std: float = 0.02) -> nn.Parameter:
    return lazy_normal_(nn.Parameter(torch.empty(rows, width)), std)


def reset_linear(layer: nn.Linear | nn.Conv2d) -> None:
    """A normal distribution with the variance of torch's default, and a zero bias."""
    assert isinstance(layer.weight, nn.Parameter)
    lazy_normal_(layer.weight, (3 * layer.weight.shape[1:].numel()) ** -0.5)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)


class Initializer:
    """Draws each parameter from a generator of its own, so changing one layer leaves the others' values alone."""

    def __init__(self, network: nn.Module, seed: int) -> None:
        self._names = {parameter: name for name, parameter in network.named_parameters()}
        self._seed = seed

    def normal_(self, parameter: nn.Parameter, std: float) -> None:
        generator = torch.Generator().manual_seed(seed_for(self._names[parameter], self._seed))
        parameter.data.copy_(std * torch.randn(parameter.shape, generator=generator))

    def fill_marked(self, names: frozenset[str]) -> None:
        """Draws those of the named parameters that `lazy_normal_` has marked."""
        for parameter, name in self._names.items():
            if name in names and "init_std" in vars(parameter):
                self.normal_(parameter, vars(parameter)["init_std"])


class Linear(nn.Linear, UsesKernels):
    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)

    def reset_parameters(self) -> None:
        reset_linear(self)


def freeze_batch_norms(module: nn.Module, all_of_them: bool = False) -> None:
    """Keeps the running statistics of those whose weights are frozen."""
    for norm in (layer for layer in module.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)):
        if all_of_them or (norm.affine and not norm.weight.requires_grad):
            norm.eval()


def zero_linear(width: int, bias: bool = True) -> Linear:
    """The last layer of a new residual branch. Zeros leave a pretrained model as it was, and still get a gradient."""
    layer = Linear(width, width, bias)
    layer.weight = nn.Parameter(torch.zeros(width, width))
    return layer


def l2_normalize(vectors: Tensor) -> Tensor:
    """Along the last axis, in float32."""
    return F.normalize(vectors.float(), dim=-1)


def layer_norm(config: TransformerConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.width, eps=config.eps)


def dropout(x: Tensor, rate: float, training: bool) -> Tensor:
    """Unlike torch's, it leaves no operator in a traced graph when it is off."""
    return F.dropout(x, rate) if training and rate else x


class Attention(UsesKernels):
    """Multi-head attention, with one projection for queries, keys and values."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = config.attention_dropout
        self.qkv = Linear(config.width, 3 * config.width)
        self.out = Linear(config.width, config.width)

    def forward(self, x: Tensor, bias: Tensor | None = None, query: Tensor | None = None) -> Tensor:
        """Self-attention over x (B, L, D); or, if `query` (B, Q, D) is given, its attention to x."""
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        if query is not None:
            # Slicing the weight would save a little work, but would bypass hooks and wrappers such as LoRA.
            q = self.qkv(query).chunk(3, dim=-1)[0]
        return self.out(self.attend(q, k, v, bias))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        """q (B, Q, D) over k and v (B, L, D), with an additive mask `bias` (B or 1, 1, Q or 1, L) -> (B, Q, D)."""
        shape = q.shape
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1).transpose(1, 2) for x in (q, k, v))
        if bias is not None:
            bias = bias.to(q.dtype)
        if self.kernels.fused_attention and (not q.is_cuda or suits_cuda_fused_attention(k, bias)):
            attended = F.scaled_dot_product_attention(q, k, v, bias, self.dropout if self.training else 0.0)
        else:
            logits = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
            if bias is not None:
                logits = logits + bias
            attended = dropout(logits.softmax(dim=-1), self.dropout, self.training) @ v
        return attended.transpose(1, 2).reshape(shape)


def suits_cuda_fused_attention(k: Tensor, bias: Tensor | None) -> bool:
    """For keys (B, heads, L, D / heads)."""
    sequences, _, length, _ = k.shape
    shortest = _SHORTEST_FUSED if bias is None else _SHORTEST_FUSED_WITH_MASK
    return sequences <= _MOST_FUSED_SEQUENCES and length >= shortest


class Mlp(UsesKernels):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.up = Linear(config.width, config.hidden)
        self.down = Linear(config.hidden, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.kernels.activate(self.activation, self.up(x)))


class Block(nn.Module):
    """A transformer block: pre-norm as in ViT and CLIP, or post-norm as in BERT."""

    def __init__(self, config: TransformerConfig, pre_norm: bool = True) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.dropout = config.dropout
        self.attention_norm = layer_norm(config)
        self.attention = Attention(config)
        self.mlp_norm = layer_norm(config)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, bias: Tensor | None = None, query: Tensor | None = None) -> Tensor:
        """x (B, L, D) -> (B, L, D). Given `query` (B, Q, D), some of x's tokens, it computes only their outputs."""
        residual = x if query is None else query
        if self.pre_norm:
            if query is not None:
                query = self.attention_norm(query)
            x = residual + self._dropout(self.attention(self.attention_norm(x), bias, query))
            return x + self._dropout(self.mlp(self.mlp_norm(x)))
        x = self.attention_norm(residual + self._dropout(self.attention(x, bias, query)))
        return self.mlp_norm(x + self._dropout(self.mlp(x)))

    def _dropout(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, self.training)
