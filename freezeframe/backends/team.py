"""The processes that train one model together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, TypeVar

from torch import nn

from freezeframe.core.errors import ConfigError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Team:
    """This process's place in it. The default is a process on its own."""

    rank: int = 0
    size: int = 1

    @property
    def is_writer(self) -> bool:
        return self.rank == 0

    @property
    def can_agree(self) -> bool:
        """Whether all can stop at the same step for a reason that only one sees, such as a signal or the clock."""
        return self.size == 1

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, by rank. All wait here for each other."""
        if self.size > 1:
            raise ConfigError("poprun's instances cannot share this work. Run `freezeframe preprocess` first.")
        return [value]

    def broadcast(self, module: nn.Module) -> None:
        """Gives every process the writer's weights, if the team can agree."""

    def share_of(self, items: list[Value]) -> list[Value]:
        """This process's part of work that `pooled` then joins. In a team that cannot agree, each does it all."""
        return items[self.rank :: self.size] if self.can_agree else items

    def pooled(self, value: Value) -> list[Value]:
        """What each process made of its `share_of`."""
        return self.gather(value) if self.can_agree else [value]

    def write(self, action: Callable[[], object]) -> None:
        """Every process calls this at the same point, and only the writer acts."""
        if self.is_writer:
            action()
