"""The processes that `torchrun` starts."""

from __future__ import annotations

import atexit
import os
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from freezeframe.backends.distributed import DistributedContext, Value

# On the host, a process may wait long for another that is still decoding its share. Gradients that do not come
# mean a hung device, and failing lets torchrun start again.
_PATIENCE, _TIME_TO_MEET = timedelta(hours=24), timedelta(minutes=30)
_host_groups: list[Any] = []


@dataclass(frozen=True)
class Ranks(DistributedContext):
    @property
    def can_communicate(self) -> bool:
        return True

    def all_gather_object(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, _host_groups[0])
        return values

    def broadcast(self, module: nn.Module) -> None:
        for value in module.state_dict().values():
            dist.broadcast(value, 0)

    def joined(self, own: Tensor) -> Tensor:
        """Every rank's rows, in order of rank, for a loss that each rank then computes whole.

        A rank's backward pass reaches only its own rows, with their gradient from every rank's pairs. That is
        scaled up, because DistributedDataParallel takes the mean over ranks of what should be summed.
        """
        parts = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(parts, own.detach().contiguous())
        parts[self.rank] = own.clone()
        if own.requires_grad:
            parts[self.rank].register_hook(lambda gradient: gradient * self.world_size)
        return torch.cat(parts)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def launch() -> str | None:
    """Names the torchrun that started this process, and stays the same when it starts it again."""
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    return run and f"{run} {socket.gethostname()} {os.getppid()}"


def is_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, and in it the addresses of dead processes, which gloo would dial.

    Restart counts differ between machines, so rank 0 invents a prefix and answers each rank's own greeting with it.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"greeting/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    while store.add(f"{own}/arrived", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'greeting/{other}').decode()}", own)
        time.sleep(0.05)
    return own


def join_team(on_gpu: bool) -> DistributedContext:
    """This process's place among torchrun's; without torchrun, a team of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return DistributedContext()
    if not dist.is_initialized():
        if on_gpu:
            torch.cuda.set_device(local_rank())
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIME_TO_MEET))
        fresh = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=fresh, rank=rank, world_size=size, timeout=_TIME_TO_MEET)
        atexit.register(dist.destroy_process_group)
    if not _host_groups:
        _host_groups.append(dist.new_group(backend="gloo", timeout=_PATIENCE))
    return Ranks(dist.get_rank(), dist.get_world_size())
