"""torch's DataLoader, with workers that ignore signals and outlast a small /dev/shm."""

from __future__ import annotations

import gc
import mmap
import os
import pickle
from contextlib import contextmanager, nullcontext
from typing import Any, Iterator, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset

from freezeframe.batch import FlatBatch, Processed
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DeviceError, FreezeframeError, first_line
from freezeframe.core.host import cores, free_shared_memory
from freezeframe.core.signals import ignore_signals
from freezeframe.datasets.prefetching import with_prefetching
from freezeframe.torch_internals import is_dead_worker, stop_workers

_SHARED_BYTES_FOR_LOCKS = 1 << 20
_HOW_TO_ENLARGE = "In Docker, pass --shm-size=8g."


class Samples(Protocol):
    """What a loader reads: samples by their keys, and the way to make a batch of them."""

    def __getitem__(self, key: Any) -> Any: ...

    def collate(self, samples: list[Any]) -> Any: ...


class SampleKey(NamedTuple):
    """All that a worker needs to make one training sample, so that it keeps no state of its own."""

    seed: int
    epoch: int
    video: int
    frames: int


def _local_world_size() -> int:
    """The processes that torchrun or poprun started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1)


def own_cores() -> int:
    """This process's share of the machine's."""
    return cores() // _local_world_size()


def worker_count(setting: int | None, feeds_accelerator: bool = False) -> int:
    """A CPU that runs the model keeps half its cores for that. One that only drives a device keeps one."""
    if setting is not None:
        return setting
    return max(1, min(32, own_cores() - 1)) if feeds_accelerator else min(8, own_cores() // 2)


@contextmanager
def forking_workers() -> Iterator[None]:
    """Hides this process's objects from the garbage collectors of the workers that are forked in the block.

    A worker would otherwise free its parent's garbage, and wait for ever on threads that it lacks, such as FFmpeg's.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Batches(Dataset):
    """Whole batches by their keys, in a form that can leave a worker."""

    def __init__(self, dataset: Any, workers: int) -> None:
        self._dataset = dataset
        self._workers = workers

    def __getitem__(self, keys: list[Any]) -> Any:
        try:
            samples = [self._dataset[key] for key in keys]
            if self._lacks_room(samples):
                return pickle.dumps((False, samples))
            batch = self._dataset.collate(samples)
            # A processor's output may be far larger than its samples, and is moved to shared memory only now.
            return pickle.dumps((True, batch)) if self._lacks_room(batch) else batch
        except FreezeframeError as error:
            return error  # If it were raised here, torch would add a traceback to its message.

    def _lacks_room(self, value: Any) -> bool:
        """Every worker may be making a batch, and a copy of it, at this moment. One that finds no room dies."""
        return bool(self._workers) and free_shared_memory() < 2 * _bytes_of(value) * self._workers * _local_world_size()

    def received(self, batch: Any) -> Any:
        if isinstance(batch, FreezeframeError):
            raise batch
        if isinstance(batch, bytes):
            warn_once(f"/dev/shm is short of room, so batches go through a pipe, which is slower. {_HOW_TO_ENLARGE}")
            is_collated, content = pickle.loads(batch)
            return content if is_collated else self._dataset.collate(content)
        return batch


def _bytes_of(value: Any) -> int:
    if isinstance(value, Processed):
        return _bytes_of([part.inputs for part in value.parts])
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_bytes_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, (Tensor, np.ndarray)):
        return np.asarray(value).nbytes + mmap.PAGESIZE
    return 8


def unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def load_batches(dataset: Any, keys: Any, batch_size: int, workers: int, pin: bool = False) -> Iterator[Iterator[Any]]:
    """One pass over `keys`, in their order, through a dataset that has a `collate`."""
    workers = workers if len(keys) > batch_size else 0
    if workers and free_shared_memory() < _SHARED_BYTES_FOR_LOCKS:
        warn_once(f"/dev/shm is full, so there are no loader workers. {_HOW_TO_ENLARGE}")
        workers = 0
    dataset, keys = with_prefetching(dataset, keys, batch_size, workers)
    source = _Batches(dataset, workers)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=BatchSampler(keys, batch_size, drop_last=False),
        num_workers=workers,
        collate_fn=unchanged,
        pin_memory=pin,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # Otherwise it would draw a seed from the caller's random numbers.
    )
    with forking_workers() if workers else nullcontext():
        batches = iter(loader)
    try:
        yield map(source.received, batches)
    except RuntimeError as error:  # torch raises it from a signal handler, wherever the main process is.
        if not is_dead_worker(error):
            raise
        raise DeviceError(
            f"A loader worker was killed, most likely for want of memory ({first_line(error).strip('. ')}). "
            "Lower data.workers. A training run carries on with --resume."
        ) from None
    finally:
        stop_workers(batches)


@contextmanager
def load_in_pieces(dataset: Any, keys: Any, batch_size: int, piece: int, workers: int) -> Iterator[Iterator[FlatBatch]]:
    """Loads a pod's batch in micro-batches of `piece` samples, which it joins in one reused buffer.

    Such a batch has gigabytes, and workers that made whole ones would each hold several.
    """

    def joined(pieces: Iterator[FlatBatch]) -> Iterator[FlatBatch]:
        batch: FlatBatch = {}
        for number, part in enumerate(pieces):
            batch = batch or {name: tensor.new_empty(batch_size, *tensor.shape[1:]) for name, tensor in part.items()}
            start = number * piece % batch_size
            for name, tensor in part.items():
                batch[name][start : start + piece] = tensor
            if start + piece == batch_size:
                yield batch

    with load_batches(dataset, keys, piece, workers) as pieces:
        yield joined(pieces)
