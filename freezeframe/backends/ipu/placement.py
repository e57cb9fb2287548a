"""Pipeline parallelism: which IPU runs each layer, by the most even split that fits an estimate of memory."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Callable, List, Sequence, Tuple

from freezeframe.backends.costs import LayerCost
from freezeframe.backends.settings import IpuSettings
from freezeframe.core.errors import ConfigError

CAPACITY = 900_000_000  # The bytes of one IPU's memory.
# Code, exchange buffers and the working memory of matmuls. Only the compiler knows the real figure.
_RESERVED = CAPACITY // 5

Memory = Callable[[Sequence[LayerCost], int], int]
# (bytes that overflow, the slowest stage's compute, the fullest IPU's bytes), and each layer's IPU.
Candidate = Tuple[Tuple[int, int, int], List[int]]


def memory_of(layers: Sequence[LayerCost], in_flight: int, ipu: IpuSettings, local_replicas: int) -> dict[str, int]:
    """Bytes that a training stage needs, with `in_flight` micro-batches between their two passes."""
    size = 2 if ipu.weights == "fp16" else 4
    trained = sum(layer.trained for layer in layers)
    everything = sum(layer.activations for layer in layers)
    if ipu.recompute == "none" or ipu.ipus_per_replica == 1:
        activations = in_flight * everything
    elif ipu.recompute == "stages":
        activations = in_flight * layers[0].inputs + everything
    else:
        stashed = layers[0].inputs + sum(layer.outputs for layer in layers)
        activations = in_flight * stashed + max(layer.activations for layer in layers)
    shards = local_replicas if ipu.shard_optimizer else 1
    return {
        "weights": size * sum(layer.weights for layer in layers),
        "gradients": 4 * trained,
        "optimizer": 8 * trained // shards if ipu.optimizer_state == "on-chip" else 0,
        "activations": size * activations,
    }


def balance(layers: Sequence[LayerCost], ipus: int, memory: Memory) -> list[int]:
    """Consecutive layers for each IPU: the least overflow, then the fastest slowest stage, then the most room.

    `memory(layers, ipu)` is what those layers would need on that IPU.
    """
    (_, slowest, _), _ = _split(layers, ipus, memory, 0)
    # A stage gains nothing by beating the slowest, so the second search spends that slack on memory.
    return _split(layers, ipus, memory, slowest)[1]


def _split(layers: Sequence[LayerCost], ipus: int, memory: Memory, fast_enough: int) -> Candidate:
    """Dynamic programming: `best[n]` is the best way to put the first n layers on the IPUs so far."""
    best: dict[int, Candidate] = {0: ((0, fast_enough, 0), [])}
    for ipu in range(ipus):
        options: dict[int, list[Candidate]] = {}
        for start, ((overflow, slowest, fullest), placed) in best.items():
            for stop in range(start + 1, len(layers) + 1):
                part = layers[start:stop]
                size = memory(part, ipu)
                flops = sum(layer.flops for layer in part)
                cost = (overflow + max(0, size - CAPACITY), max(slowest, flops), max(fullest, size))
                options.setdefault(stop, []).append((cost, placed + [ipu] * len(part)))
        best = {stop: min(found) for stop, found in options.items()}
    return best[len(layers)]


def place_for_inference(layers: Sequence[LayerCost], ipu: IpuSettings) -> list[int]:
    """The IPU of each layer of one backbone."""
    size = 2 if ipu.weights == "fp16" else 4

    def memory(part: Sequence[LayerCost], _: int) -> int:
        return _RESERVED + size * (sum(layer.weights for layer in part) + max(layer.activations for layer in part))

    return balance(layers, min(ipu.ipus_per_replica, len(layers)), memory)


@dataclass(frozen=True)
class IpuLoad:
    """One IPU's share of training."""

    layers: list[str]
    memory: dict[str, int]
    flops: int

    @property
    def total(self) -> int:
        return sum(self.memory.values())


class Pipeline:
    """Both backbones on a replica's IPUs for training, as the settings place them or else balanced."""

    def __init__(self, costs: dict[str, list[LayerCost]], ipu: IpuSettings, local_replicas: int) -> None:
        self._layers = [*costs["text"], *costs["video"]]
        self._ipu = ipu
        self._local_replicas = local_replicas
        count = ipu.ipus_per_replica
        if ipu.placement is not None:
            for name, layers in costs.items():
                if len(getattr(ipu.placement, name)) != len(layers):
                    raise ConfigError(
                        f"ipu.placement.{name} has {len(getattr(ipu.placement, name))} entries, but that backbone "
                        f"needs {len(layers)}: its embeddings, {len(layers) - 2} block(s) and its head."
                    )
            self.ipu_of_layer = ipu.placement.in_order
        elif count > len(self._layers):
            raise ConfigError(f"ipu.ipus={count}, but the model has {len(self._layers)} layers. Use ipu.replicas.")
        else:
            self.ipu_of_layer = balance(
                self._layers, count, lambda part, at: _RESERVED + sum(self._memory(part, count - 1 - at).values())
            )

    def _memory(self, layers: Sequence[LayerCost], later_stages: int) -> dict[str, int]:
        return memory_of(layers, 2 * later_stages + 1, self._ipu, self._local_replicas)

    def loads(self) -> list[IpuLoad]:
        runs = groupby(zip(self.ipu_of_layer, self._layers), key=lambda pair: pair[0])
        stages = [(ipu, [layer for _, layer in run]) for ipu, run in runs]
        loads = []
        for number in range(self._ipu.ipus_per_replica):
            # This IPU's stages, each with the number of stages that follow it.
            own = [
                (len(stages) - 1 - position, layers) for position, (ipu, layers) in enumerate(stages) if ipu == number
            ]
            parts = [self._memory(layers, later_stages) for later_stages, layers in own]
            memory = {kind: sum(part[kind] for part in parts) for kind in parts[0]}
            memory["reserved"] = _RESERVED
            layers = [layer for _, run in own for layer in run]
            loads.append(IpuLoad([layer.name for layer in layers], memory, sum(layer.flops for layer in layers)))
        return loads

    def overflow(self) -> str | None:
        """What is wrong and what to try, if an IPU is estimated not to fit."""
        number, fullest = max(enumerate(self.loads()), key=lambda pair: pair[1].total)
        if fullest.total <= CAPACITY:
            return None
        ipu = self._ipu
        remedies = {
            "ipu.weights=fp16": ipu.weights == "fp32",
            "ipu.optimizer_state=off-chip": ipu.optimizer_state == "on-chip",
            "ipu.recompute=blocks": ipu.recompute != "blocks",
            "ipu.placement=null": ipu.placement is not None,
            "more ipu.ipus": True,
            "a smaller train.batch_size": True,
        }
        return (
            f"IPU {number} needs an estimated {fullest.total / 1e6:,.0f} MB of its {CAPACITY / 1e6:.0f}. "
            f"Try {', '.join(remedy for remedy, helps in remedies.items() if helps)}."
        )
