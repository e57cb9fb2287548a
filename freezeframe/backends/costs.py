"""What each layer of a model costs, counted by running it on tensors that have shapes but no values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from freezeframe.backends.base import Shape
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import Kernels

# Attention written out: its products can be counted, and it is the form that PopTorch has handlers for.
KERNELS = Kernels(fused_attention=False)
_KEPT_FOR_BACKWARD = ("linear", "matmul", "conv2d", "layer_norm", "softmax", "gelu", "cat", "embedding")


@dataclass
class Layer:
    """Counts for one micro-batch. Sizes are in elements."""

    name: str
    weights: int
    trained: int
    inputs: int = 0
    outputs: int = 0
    activations: int = 0
    flops: int = 0  # Of the forward pass.


class _Counter(TorchFunctionMode):
    layer: Layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").strip("_")
        if name in ("linear", "matmul", "conv2d"):
            depth = args[1].shape[1:].numel() if name == "conv2d" else args[0].shape[-1]
            self.layer.flops += 2 * result.numel() * depth
        if name in _KEPT_FOR_BACKWARD:
            self.layer.activations += result.numel()
        return result


def measure(network: DualEncoder, rows: int, shape: Shape, training: bool = True) -> dict[str, list[Layer]]:
    """The layers of `text` and of `video`, in the order of their `stages()`."""
    with torch.device("meta"):
        ghost = DualEncoder(network.architecture).eval().requires_grad_(False)
        inputs = shape.blank(rows)
    KERNELS.apply(ghost)
    ghost.video.training, ghost.video.dropped_share = training, network.video.dropped_share
    counter, towers = _Counter(), {}

    def watch(stage: nn.Module, layer: Layer) -> None:
        def enter(_: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            counter.layer, layer.inputs = layer, arguments[0].numel()

        stage.register_forward_pre_hook(enter)
        stage.register_forward_hook(lambda _, __, output: setattr(layer, "outputs", output.numel()))

    for name in ("text", "video"):
        tower = getattr(network, name)
        labels = ["embeddings", *(f"block {number}" for number in range(len(tower.blocks))), "head"]
        groups = [list(stage.parameters()) for stage in tower.stages()]
        # Whatever follows the head, such as a temporal transformer, runs on the head's IPU.
        placed = {parameter for group in groups for parameter in group}
        groups[-1] += [parameter for parameter in tower.parameters() if parameter not in placed]
        towers[name] = [
            Layer(f"{name} {label}", sum(p.numel() for p in group), sum(p.numel() for p in group if p.requires_grad))
            for label, group in zip(labels, groups)
        ]
        for stage, layer in zip(getattr(ghost, name).stages(), towers[name]):
            watch(stage, layer)
    with counter:
        ghost.text(inputs["tokens"], inputs["mask"])
        ghost.video(inputs["video"])
    return towers


def training_flops(towers: dict[str, list[Layer]]) -> int:
    """A backward pass has a product for each layer's weights, if they train, and one for its input, if any before
    it do."""
    total = 0
    for layers in towers.values():
        for number, layer in enumerate(layers):
            total += layer.flops * (1 + bool(layer.trained) + any(before.trained for before in layers[:number]))
    return total
