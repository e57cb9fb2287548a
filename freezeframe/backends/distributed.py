"""Data-parallel training: a process's place among the others, and joining those that `torchrun` started."""

from __future__ import annotations

import atexit
import os
import socket
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")
# On the host, a rank may wait long for another that is still decoding its shard.
_HOST_TIMEOUT = timedelta(hours=24)
# Gradients that do not come mean a hung device, and failing lets torchrun restart the job.
_DEVICE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class DistributedContext:
    """The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def can_communicate(self) -> bool:
        """Whether `all_gather_object` reaches every process. It does not under poprun."""
        return self.world_size == 1

    def all_gather_object(self, value: Value) -> list[Value]:
        return [value]

    def broadcast(self, module: nn.Module) -> None:
        """Gives every process the main one's weights, if they can communicate."""

    def shard(self, items: list[Value]) -> list[Value]:
        """This process's part of some work. Processes that cannot communicate each do all of it."""
        return items[self.rank :: self.world_size] if self.can_communicate else items

    def on_main(self, action: Callable[[], object]) -> None:
        """Every process calls this at the same point, and only the main one acts."""
        if self.is_main:
            action()


@dataclass(frozen=True)
class TorchDistributed(DistributedContext):
    """One of the ranks of `torch.distributed`, for DDP."""

    @property
    def can_communicate(self) -> bool:
        return True

    def all_gather_object(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, _host_group())
        return values

    def broadcast(self, module: nn.Module) -> None:
        for value in module.state_dict().values():
            dist.broadcast(value, 0)

    def all_gather_with_grad(self, local: Tensor) -> Tensor:
        """Every rank's samples in order of rank, for a loss that each rank then computes whole.

        A rank's backward pass reaches only its own samples. Their gradient is multiplied by the world size, because
        DDP takes the mean over ranks of what should here be summed.
        """
        parts = [torch.empty_like(local) for _ in range(self.world_size)]
        dist.all_gather(parts, local.detach().contiguous())
        parts[self.rank] = local.clone()
        if local.requires_grad:
            parts[self.rank].register_hook(lambda gradient: gradient * self.world_size)
        return torch.cat(parts)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def torchrun_launch() -> str | None:
    """Identifies the torchrun that started this process, and stays the same when it restarts the process."""
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    return run and f"{run} {socket.gethostname()} {os.getppid()}"


def is_torchrun_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


def has_torchrun_peers() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


def init_distributed(backend: str) -> TorchDistributed:
    """Joins torchrun's other processes, over `backend`: gloo or nccl."""
    if not dist.is_initialized():
        store, rank, world_size = next(dist.rendezvous("env://", timeout=_DEVICE_TIMEOUT))
        store = dist.PrefixStore(_fresh_prefix(store, rank, world_size), store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_DEVICE_TIMEOUT)
        atexit.register(dist.destroy_process_group)
    _host_group()
    return TorchDistributed(dist.get_rank(), dist.get_world_size())


@lru_cache(maxsize=None)
def _host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)


def _fresh_prefix(store: Any, rank: int, world_size: int) -> str:
    """A new namespace in torchrun's store, which after a restart still holds the addresses of dead processes.

    Restart counts differ between machines, so rank 0 invents a prefix and answers each rank's own greeting with it.
    """
    own = uuid.uuid4().hex
    if rank > 0:
        store.set(f"greeting/{rank}", own)
        prefix = store.get(f"answer/{own}").decode()
        store.add(f"{prefix}/arrived", 1)
        return prefix
    while store.add(f"{own}/arrived", 0) < world_size - 1:
        for other in range(1, world_size):
            store.set(f"answer/{store.get(f'greeting/{other}').decode()}", own)
        time.sleep(0.05)
    return own
