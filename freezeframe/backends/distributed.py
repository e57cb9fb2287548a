"""Data-parallel training: a process's place among the others, and joining those that `torchrun` started."""

from __future__ import annotations

import atexit
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import Any, Callable, Sequence, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Value = TypeVar("Value")
# On the host, a rank may wait long for another that is still decoding its shard.
_HOST_TIMEOUT = timedelta(hours=24)
# Gradients that do not come mean a hung device, and failing lets torchrun restart the job.
_DEVICE_TIMEOUT = timedelta(minutes=30)
_SECONDS_TO_LEAVE_TOGETHER = 5


@dataclass(frozen=True)
class DistributedContext:
    """The default is a single process."""

    rank: int = 0
    world_size: int = 1
    # Where a process that has finished its part of some work may have to help the others to finish theirs.
    before_gathering: Callable[[], None] | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_gather_object(self, value: Value) -> list[Value]:
        return [value]

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each number over all processes. It pickles nothing, and waits for no device."""
        return list(numbers)

    def broadcast(self, module: nn.Module) -> None:
        """Gives every process the main one's weights."""

    def shard(self, items: list[Value]) -> list[Value]:
        """This process's part of some work."""
        return items[self.rank :: self.world_size]


@dataclass(frozen=True)
class TorchDistributed(DistributedContext):
    """One of the ranks of `torch.distributed`, for DDP."""

    def all_gather_object(self, value: Value) -> list[Value]:
        if self.before_gathering is not None:
            self.before_gathering()
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, _host_group())
        return values

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, _host_group())
        return values.tolist()

    def broadcast(self, module: nn.Module) -> None:
        for value in module.state_dict().values():
            dist.broadcast(value, 0)

    def all_gather_with_grad(self, local: Tensor) -> Tensor:
        """Every rank's samples in order of rank, for a loss that each rank then computes whole.

        A rank's backward pass reaches only its own samples. Their gradient is multiplied by the world size, because
        DDP takes the mean over ranks of what should here be summed. `torch.distributed.nn.all_gather` would spend a
        second collective on adding up equal gradients, and is deprecated.
        """
        if local.dtype == torch.bool:  # torch 2.0's gloo cannot send those.
            return self.all_gather_with_grad(local.byte()).bool()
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
        atexit.register(_leave, store, world_size)
    _host_group()
    return TorchDistributed(dist.get_rank(), dist.get_world_size())


def _leave(store: Any, world_size: int) -> None:
    """Destroys the process group at exit, if every rank is exiting.

    Under NCCL that is a collective. A rank that has failed would wait in it for the others, which are waiting for that
    rank, and torchrun would see no failure.
    """
    deadline = time.monotonic() + _SECONDS_TO_LEAVE_TOGETHER
    with suppress(RuntimeError):  # The store may have gone with another rank.
        store.add("leaving", 1)
        while store.add("leaving", 0) < world_size:
            if time.monotonic() > deadline:
                store.add("leaving", -1)
                return
            time.sleep(0.02)
    if dist.is_initialized():
        dist.destroy_process_group()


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
