"""An estimate of the memory that layers need on an IPU. Only the compiler knows the real figures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

from freezeframe.backends.costs import LayerCost
from freezeframe.backends.settings import IpuSettings

CAPACITY = 900_000_000  # The bytes of one IPU's memory.
RESERVED = CAPACITY // 5  # For code, exchange buffers and the working memory of matmuls.


@dataclass(frozen=True)
class MemoryEstimate:
    """All its results are in bytes."""

    ipu: IpuSettings
    local_replicas: int = 1
    clips_gradients: bool = False

    def of_inference(self, layers: Sequence[LayerCost]) -> int:
        elements = sum(layer.weights for layer in layers) + max(layer.activations for layer in layers)
        return RESERVED + self._element_size * elements

    def of_training(self, stages: Sequence[tuple[Sequence[LayerCost], int]]) -> dict[str, int]:
        """By kind, for one IPU's stages. Each is given as its layers, and the number of stages that follow it."""
        layers = [layer for own, _ in stages for layer in own]
        trained = sum(layer.trained for layer in layers)
        on_chip = self.ipu.optimizer_state == "on-chip"
        shards = self.local_replicas if self.ipu.shard_optimizer else 1
        # Weights are updated one at a time. Each needs its unscaled gradient, and both moments if those stream in.
        update = (4 if on_chip else 12) * max(layer.largest_trained for layer in layers)
        activations = sum(self._activations(own, in_flight=2 * later_stages + 1) for own, later_stages in stages)
        return {
            "weights": self._element_size * sum(layer.weights for layer in layers),
            "gradients": (8 if self.clips_gradients else 4) * trained,  # Clipping keeps a second copy.
            "optimizer": 8 * trained // shards if on_chip else 0,
            "update": update,
            "activations": self._element_size * activations,
            "reserved": RESERVED,
        }

    def _activations(self, layers: Sequence[LayerCost], in_flight: int) -> int:
        """The elements that a stage holds, with `in_flight` micro-batches between their two passes."""
        largest = max(layer.activations for layer in layers)
        kept = [layer for layer in layers if layer.has_backward]
        everything = sum(layer.activations for layer in kept)
        # A backward pass starts again from what enters the stage: an earlier stage's output, or frames or tokens.
        inputs = sum(
            layer.inputs for layer in kept if layer is layers[0] or layer.is_first or not layer.follows_trained
        )
        if self.ipu.recompute == "none" or self.ipu.ipus_per_replica == 1:
            return max(in_flight * (inputs + everything), largest)
        if self.ipu.recompute == "stages":
            return in_flight * inputs + max(everything, largest)
        return in_flight * (inputs + sum(layer.outputs for layer in kept)) + largest

    @property
    def _element_size(self) -> int:
        return 2 if self.ipu.weights == "fp16" else 4
