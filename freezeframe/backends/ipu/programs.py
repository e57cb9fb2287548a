"""The modules that PopTorch compiles: one to train, and one for each modality to embed.

Each is compiled from a copy of the model. PopTorch changes the classes of what it wraps and fetches every weight when
one is touched, and 16 bits would lose the host's precision. So the host's model stays plain, and weights move only
when we say so.
"""

from __future__ import annotations

import copy
from typing import Any, Sequence

import torch
from torch import Tensor, nn

from freezeframe.backends.costs import UNFUSED_KERNELS
from freezeframe.backends.ipu import sdk
from freezeframe.backends.settings import IpuSettings, Placement
from freezeframe.batch import Batch, Text
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.memory_bank import MemoryBank
from freezeframe.models.objective import Encoded, Objective, total_loss

_SMALLEST_HALF_EPS = 1e-6  # BERT's 1e-12 is zero in float16.


class TrainingModule(nn.Module):
    """An objective in the form that PopTorch trains: positional tensors in, and a marked loss out."""

    def __init__(self, objective: Objective, keys: list[str], ipu: IpuSettings, placement: Placement) -> None:
        """`keys` name the first inputs of `forward` in a flat batch."""
        super().__init__()
        self.objective = copy.deepcopy(objective)
        self.keys = keys
        self._is_video_first = placement.order[0] == "video"
        network = self.objective.network
        _adapt_to_ipu(network, ipu)
        backbones = [getattr(network, modality).stages() for modality in placement.order]
        _mark_pipeline_stages([layer for layers in backbones for layer in layers], placement.in_order)
        if ipu.recompute == "blocks" and ipu.ipus_per_replica > 1:
            for layers in backbones:
                _checkpoint_trained_blocks(layers)
        self.train()

    def encode(self, inputs: Sequence[Tensor]) -> Encoded:
        batch = Batch.from_flat(dict(zip(self.keys, inputs)))
        return self.objective.encode(batch, video_first=self._is_video_first)


class LossModule(TrainingModule):
    """It computes each micro-batch's loss on the IPUs."""

    def __init__(self, *arguments: Any, memory_bank: MemoryBank | None) -> None:
        super().__init__(*arguments)
        self.memory_bank = memory_bank

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its terms stacked."""
        terms = self.objective(self.encode(inputs), self.memory_bank)
        return sdk.poptorch().identity_loss(total_loss(terms), "none"), torch.stack(list(terms.values())).detach()


class InferenceModule(nn.Module):
    """One modality of a dual encoder: its frames, or its token ids and mask, in, and embeddings (B, E) out."""

    def __init__(self, network: DualEncoder, modality: str, ipu: IpuSettings, ipu_of_layer: Sequence[int]) -> None:
        super().__init__()
        self.modality = modality
        unused = network.video if modality == "text" else network.text
        self.network = copy.deepcopy(network, {id(unused): None})
        _adapt_to_ipu(self.network, ipu)
        _mark_pipeline_stages(getattr(self.network, modality).stages(), ipu_of_layer)
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.modality == "text":
            return self.network.encode_text(Text(*inputs)).vector
        return self.network.encode_video(inputs[0]).vector


def _adapt_to_ipu(network: DualEncoder, ipu: IpuSettings) -> None:
    UNFUSED_KERNELS.install(network)
    if ipu.weights == "fp16":
        network.half()
        for module in network.modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = max(module.eps, _SMALLEST_HALF_EPS)


def _mark_pipeline_stages(layers: Sequence[nn.Module], ipu_of_layer: Sequence[int]) -> None:
    """PopTorch's blocks last until the next begins, so only the first layer on each IPU is marked."""
    for number, (layer, ipu) in enumerate(zip(layers, ipu_of_layer)):
        if number == 0 or ipu != ipu_of_layer[number - 1]:
            sdk.poptorch().BeginBlock(layer, f"from layer {number}", ipu_id=ipu)


def _checkpoint_trained_blocks(layers: Sequence[nn.Module]) -> None:
    """No backward pass reaches those below the first layer that trains."""
    has_backward = False
    for layer in layers[:-1]:
        has_backward = has_backward or any(parameter.requires_grad for parameter in layer.parameters())
        if has_backward and layer is not layers[0]:
            layer.register_forward_hook(_checkpoint_output)


def _checkpoint_output(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return sdk.poptorch().recomputationCheckpoint(output)
