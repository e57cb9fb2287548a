"""The processes that `poprun` starts, which it calls instances. They are MPI ranks."""

from __future__ import annotations

import atexit
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Iterator, Sequence

import numpy as np
from torch import nn

from freezeframe.backends.distributed import DistributedContext, Value
from freezeframe.core.errors import DeviceError, first_line
from freezeframe.core.signals import Interrupted

_started: list[object] = []


@dataclass(frozen=True)
class Instances(DistributedContext):
    """Their IPUs exchange the gradients, and their hosts exchange all else."""

    replicas: int = 1  # Over all instances.
    communicator: Any = None

    def all_gather_object(self, value: Value) -> list[Value]:
        if self.before_gathering is not None:
            self.before_gathering()
        return self.communicator.allgather(value)

    def all_reduce_max(self, numbers: Sequence[int]) -> list[int]:
        largest = np.empty(len(numbers), np.int64)
        self.communicator.Allreduce(np.array(numbers, np.int64), largest, _mpi().MAX)
        return largest.tolist()

    def broadcast(self, module: nn.Module) -> None:
        for value in module.state_dict().values():  # One message cannot exceed 2 GB.
            value.copy_(self.communicator.bcast(value if self.is_main else None))

    def options(self, ipus_per_replica: int) -> Any:
        return import_module("popdist.poptorch").Options(ipus_per_replica=ipus_per_replica)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """After an error in the block, this process ends the whole job when it exits.

        It would otherwise wait in MPI_Finalize for the other instances, which are waiting for it.
        """
        try:
            yield
        except Interrupted:  # All have agreed to stop.
            raise
        except BaseException:
            atexit.register(self._abort)
            raise

    def _abort(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.communicator.Abort(1)


def find_instances() -> Instances | None:
    """None unless `poprun` started this process."""
    try:
        popdist = import_module("popdist")
    except ImportError:
        return None
    if not popdist.isPopdistEnvSet():
        return None
    if popdist not in _started:
        popdist.init()
        _started.append(popdist)
    world = _mpi().COMM_WORLD
    rank, count = popdist.getInstanceIndex(), popdist.getNumInstances()
    if (world.rank, world.size) != (rank, count):
        raise DeviceError(
            f"poprun made this instance {rank} of {count}, but mpi4py finds rank {world.rank} of {world.size}. "
            "It must use the Open MPI that poprun does: pip install --force-reinstall --no-binary mpi4py mpi4py"
        )
    return Instances(rank, count, replicas=popdist.getNumTotalReplicas(), communicator=world)


def _mpi() -> Any:
    try:
        return import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"poprun's instances need mpi4py, which does not load ({first_line(error)}). Run: pip install mpi4py"
        ) from None
