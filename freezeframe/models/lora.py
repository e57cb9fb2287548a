"""Low-rank adaptation (LoRA; Hu et al., 2021): adding adapters to linear layers, and merging them into the weights."""

from __future__ import annotations

from typing import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.architecture import LoraConfig
from freezeframe.models.layers import Linear, lazy_normal_


class LoraLinear(Linear):
    """A layer that shares the weight of `base`, and adds `scale * lora_up @ lora_down` to it. That starts at zero."""

    def __init__(self, base: nn.Linear, config: LoraConfig) -> None:
        super().__init__(base.in_features, base.out_features, device="meta")
        self.weight, self.bias = base.weight, base.bias
        self.scale = config.scale
        down = nn.Parameter(torch.empty(config.rank, base.in_features))
        self.lora_down = lazy_normal_(down, (3 * base.in_features) ** -0.5)
        self.lora_up = nn.Parameter(torch.zeros(base.out_features, config.rank))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + F.linear(F.linear(x, self.lora_down) * self.scale, self.lora_up)


def attach_lora(network: nn.Module, config: LoraConfig) -> None:
    for name in config.layers:
        parent, _, child = name.rpartition(".")
        base = network.get_submodule(name)
        assert isinstance(base, nn.Linear)
        setattr(network.get_submodule(parent), child, LoraLinear(base, config))


def merge_lora(weights: Mapping[str, Tensor], config: LoraConfig | None) -> dict[str, Tensor]:
    """The weights of a model without adapters that gives the same outputs."""
    merged = dict(weights)
    if config is None:
        return merged
    for layer in config.layers:
        update = merged.pop(f"{layer}.lora_up").float() @ merged.pop(f"{layer}.lora_down").float()
        merged[f"{layer}.weight"] = merged[f"{layer}.weight"].float() + config.scale * update
    return merged
