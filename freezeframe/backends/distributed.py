"""The processes that train one model together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, TypeVar

from torch import nn

Value = TypeVar("Value")


@dataclass(frozen=True)
class DistributedContext:
    """This process's place in it. The default is a process on its own."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def can_communicate(self) -> bool:
        """Whether all can stop at the same step for a reason that only one sees, such as a signal or the clock."""
        return self.world_size == 1

    def all_gather_object(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, module: nn.Module) -> None:
        """Gives every process the writer's weights, if the team can agree."""

    def shard(self, items: list[Value]) -> list[Value]:
        """This process's part of work that `pooled` then joins. In a team that cannot agree, each does it all."""
        return items[self.rank :: self.world_size] if self.can_communicate else items

    def write(self, action: Callable[[], object]) -> None:
        """Every process calls this at the same point, and only the writer acts."""
        if self.is_main:
            action()
