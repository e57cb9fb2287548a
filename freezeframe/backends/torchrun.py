"""The processes that `torchrun` starts."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from freezeframe.backends.team import Team, Value

# A process may wait this long for another that is still decoding its share.
_PATIENCE = timedelta(hours=24)


@dataclass(frozen=True)
class Ranks(Team):
    local_rank: int = 0

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def join_team() -> Team:
    """This process's place among torchrun's; without torchrun, a team of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return Team()
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=_PATIENCE)
    return Ranks(dist.get_rank(), dist.get_world_size(), int(os.environ.get("LOCAL_RANK", 0)))
