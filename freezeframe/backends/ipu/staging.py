"""Making the module that PopTorch compiles.

It is always a copy. PopTorch changes the classes of what it wraps and fetches every weight when one is touched,
and 16 bits would lose the host's precision. So the host's model stays plain, and weights move only when we say.
"""

from __future__ import annotations

import copy
from typing import Any, Sequence, TypeVar

from torch import Tensor, nn

from freezeframe.backends.base import INPUTS
from freezeframe.backends.costs import KERNELS
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import Tower, unit
from freezeframe.models.objective import MIX, Objective

Module = TypeVar("Module", bound=nn.Module)
_SMALLEST_HALF_EPS = 1e-6  # BERT's 1e-12 is zero in float16.


class Trained(nn.Module):
    """An objective, with the mark that tells PopTorch which value to minimise."""

    def __init__(self, objective: Objective, ipu: IpuSettings, ipu_of_layer: Sequence[int]) -> None:
        super().__init__()
        self.objective = copy.deepcopy(objective)
        self.names = (*INPUTS, *MIX) if objective.mixup else INPUTS
        network: DualEncoder = _adapted(self.objective.network, ipu)
        _mark_stages([*network.text.stages(), *network.video.stages()], ipu_of_layer)
        if ipu.recompute == "blocks" and ipu.ipus_per_replica > 1:
            for block in (*network.text.blocks, *network.video.blocks):
                block.register_forward_hook(_keep_output)
        self.train()

    def forward(self, *inputs: Tensor) -> Tensor:
        return sdk.poptorch().identity_loss(self.objective(dict(zip(self.names, inputs))), "none")


class Alone(nn.Module):
    """One tower, giving float32 unit rows."""

    def __init__(self, tower: Tower, ipu: IpuSettings, ipu_of_layer: Sequence[int]) -> None:
        super().__init__()
        self.tower = _adapted(copy.deepcopy(tower), ipu)
        _mark_stages(self.tower.stages(), ipu_of_layer)
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return unit(self.tower(*inputs))


def _adapted(module: Module, ipu: IpuSettings) -> Module:
    KERNELS.apply(module)
    if ipu.weights == "fp16":
        module.half()
        for norm in module.modules():
            if isinstance(norm, nn.LayerNorm):
                norm.eps = max(norm.eps, _SMALLEST_HALF_EPS)
    return module


def _mark_stages(layers: Sequence[nn.Module], ipu_of_layer: Sequence[int]) -> None:
    """A block lasts until the next begins, so only the first layer on each IPU is marked."""
    for number, (layer, ipu) in enumerate(zip(layers, ipu_of_layer)):
        if number == 0 or ipu != ipu_of_layer[number - 1]:
            sdk.poptorch().BeginBlock(layer, f"from layer {number}", ipu_id=ipu)


def _keep_output(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return sdk.poptorch().recomputationCheckpoint(output)
