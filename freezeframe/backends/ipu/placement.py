"""Which IPU runs each layer: a memory estimate, and the most even split that fits under it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Callable, List, Sequence, Tuple

from freezeframe.backends.costs import Layer
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.core.errors import ConfigError

CAPACITY = 900_000_000
# Code, exchange buffers and the working memory of products. Only the compiler knows the real figure.
_RESERVED = CAPACITY // 5

Memory = Callable[[Sequence[Layer], int], int]
# (bytes that overflow, the slowest stage's compute, the fullest IPU's bytes), and each layer's IPU.
Candidate = Tuple[Tuple[int, int, int], List[int]]


def memory_of(layers: Sequence[Layer], in_flight: int, ipu: IpuSettings, local_replicas: int) -> dict[str, int]:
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


def balance(layers: Sequence[Layer], ipus: int, memory: Memory) -> list[int]:
    """Consecutive layers for each IPU: the least overflow, then the fastest slowest stage, then the most room.

    `memory(layers, ipu)` is what those layers would need on that IPU.
    """
    (_, slowest, _), _ = _split(layers, ipus, memory, 0)
    # A stage gains nothing by beating the slowest, so the second search spends that slack on memory.
    return _split(layers, ipus, memory, slowest)[1]


def _split(layers: Sequence[Layer], ipus: int, memory: Memory, fast_enough: int) -> Candidate:
    # The best candidate for the first so many layers, on the IPUs so far.
    best: dict[int, Candidate] = {0: ((0, fast_enough, 0), [])}
    for ipu in range(ipus):
        options: dict[int, list[Candidate]] = {}
        for start, ((overflow, slowest, fullest), placed) in best.items():
            for stop in range(start + 1, len(layers) + 1):
                part = layers[start:stop]
                flops, size = sum(layer.flops for layer in part), memory(part, ipu)
                cost = (overflow + max(0, size - CAPACITY), max(slowest, flops), max(fullest, size))
                options.setdefault(stop, []).append((cost, placed + [ipu] * len(part)))
        best = {stop: min(found) for stop, found in options.items()}
    return best[len(layers)]


def place_alone(layers: Sequence[Layer], ipu: IpuSettings) -> list[int]:
    """One tower over a replica's IPUs, for embedding."""
    size = 2 if ipu.weights == "fp16" else 4

    def memory(part: Sequence[Layer], _: int) -> int:
        return _RESERVED + size * (sum(layer.weights for layer in part) + max(layer.activations for layer in part))

    return balance(layers, min(ipu.ipus_per_replica, len(layers)), memory)


@dataclass(frozen=True)
class Load:
    """One IPU's share of training."""

    layers: list[str]
    memory: dict[str, int]
    flops: int

    @property
    def total(self) -> int:
        return sum(self.memory.values())


class Pipeline:
    """Both towers on a replica's IPUs for training, as the settings place them or else balanced."""

    def __init__(self, towers: dict[str, list[Layer]], ipu: IpuSettings, local_replicas: int) -> None:
        self._layers, self._ipu, self._local_replicas = [*towers["text"], *towers["video"]], ipu, local_replicas
        count = ipu.ipus_per_replica
        if ipu.placement is not None:
            for name, layers in towers.items():
                if len(getattr(ipu.placement, name)) != len(layers):
                    raise ConfigError(
                        f"ipu.placement.{name} has {len(getattr(ipu.placement, name))} entries, but that tower "
                        f"needs {len(layers)}: its embeddings, {len(layers) - 2} block(s) and its head."
                    )
            self.ipu_of_layer = ipu.placement.in_order
        elif count > len(self._layers):
            raise ConfigError(f"ipu.ipus={count}, but the model has {len(self._layers)} layers. Use ipu.replicas.")
        else:
            self.ipu_of_layer = balance(
                self._layers, count, lambda part, at: _RESERVED + sum(self._memory(part, count - 1 - at).values())
            )

    def _memory(self, layers: Sequence[Layer], later_stages: int) -> dict[str, int]:
        return memory_of(layers, 2 * later_stages + 1, self._ipu, self._local_replicas)

    def loads(self) -> list[Load]:
        pairs = zip(self.ipu_of_layer, self._layers)
        stages = [(ipu, [layer for _, layer in run]) for ipu, run in groupby(pairs, key=lambda pair: pair[0])]
        loads = []
        for number in range(self._ipu.ipus_per_replica):
            own = [(len(stages) - 1 - at, layers) for at, (ipu, layers) in enumerate(stages) if ipu == number]
            parts = [self._memory(layers, later) for later, layers in own]
            memory = {**{kind: sum(part[kind] for part in parts) for kind in parts[0]}, "reserved": _RESERVED}
            layers = [layer for _, run in own for layer in run]
            loads.append(Load([layer.name for layer in layers], memory, sum(layer.flops for layer in layers)))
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
