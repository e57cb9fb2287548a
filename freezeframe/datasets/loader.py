"""The order of training, and torch's DataLoader with workers that ignore signals and outlast a small /dev/shm."""

from __future__ import annotations

import gc
import mmap
import os
import pickle
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset

from freezeframe.batch import FlatBatch
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DeviceError, FreezeframeError, first_line
from freezeframe.core.host import cores, free_shared_memory, ignore_signals
from freezeframe.core.seeding import rng_for

_SHARED_BYTES_FOR_LOCKS = 1 << 20
_HOW_TO_ENLARGE = "In Docker, pass --shm-size=8g."


class SampleKey(NamedTuple):
    """All that a worker needs to make one training sample, so that it keeps no state of its own."""

    seed: int
    epoch: int
    video: int
    frames: int


@dataclass(frozen=True, eq=False)
class RunSampler:
    """The samples of a run's `batches`, across epochs, as a function of the seed alone.

    One pass serves a whole run, so workers read ahead over an epoch's end, and resuming is a later first batch.
    """

    is_picture: np.ndarray  # (V,) bool: videos that may share one-frame batches
    seed: int
    frames: int
    batch_size: int  # Over all ranks.
    batches_per_epoch: int
    batches: range
    world_size: int = 1
    rank: int = 0
    chunk: int = 1  # A batch is dealt out to the ranks in turn, this many samples at a time.
    neighbours: np.ndarray | None = None  # (V, K): each video's nearest others, for hard-negative mining.
    group_size: int = 1

    def __len__(self) -> int:
        return len(self.batches) * self.batch_size // self.world_size

    def __iter__(self) -> Iterator[SampleKey]:
        order = None
        for number in self.batches:
            epoch, position = divmod(number, self.batches_per_epoch)
            if order is None or position == 0:
                order = self.epoch(epoch)
            videos = order[position]
            frames = 1 if self.is_picture[videos].all() else self.frames
            for video in videos.reshape(-1, self.world_size, self.chunk)[:, self.rank].ravel().tolist():
                yield SampleKey(self.seed, epoch, video, frames)

    def epoch(self, epoch: int) -> np.ndarray:
        """(batches_per_epoch, batch_size) videos. Pictures fill batches of their own, and those left join clips."""
        rng = rng_for("order", self.seed, epoch)
        order = rng.permutation(len(self.is_picture))
        if self.neighbours is not None:
            order = _grouped(order, self.neighbours, self.group_size)
        order = order[: self.batches_per_epoch * self.batch_size]
        batches = order[np.argsort(~self.is_picture[order], kind="stable")].reshape(-1, self.batch_size)
        return rng.permutation(batches)


def _grouped(order: np.ndarray, neighbours: np.ndarray, size: int) -> np.ndarray:
    """The same videos, each followed by up to `size - 1` of its nearest neighbours that have not come yet."""
    placed: dict[int, None] = {}
    for video in order.tolist():
        if video not in placed:
            others = [other for other in neighbours[video].tolist() if other not in placed]
            placed.update(dict.fromkeys([video, *others[: size - 1]]))
    return np.array(list(placed))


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


def ignore_signals_in_worker(worker: int) -> None:
    ignore_signals()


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
            # Every worker may be making a batch, and a copy of it, at this moment. One that finds no room dies.
            if self._workers and free_shared_memory() < 2 * _bytes_of(samples) * self._workers * _local_world_size():
                return pickle.dumps(samples)
            return self._dataset.collate(samples)
        except FreezeframeError as error:
            return error  # If it were raised here, torch would add a traceback to its message.

    def received(self, batch: Any) -> Any:
        if isinstance(batch, FreezeframeError):
            raise batch
        if isinstance(batch, bytes):
            warn_once(f"/dev/shm is short of room, so batches go through a pipe, which is slower. {_HOW_TO_ENLARGE}")
            return self._dataset.collate(pickle.loads(batch))
        return batch


def _bytes_of(value: Any) -> int:
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_bytes_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, (Tensor, np.ndarray)):
        return np.asarray(value).nbytes + mmap.PAGESIZE
    return 8


def _unchanged(batch: Any) -> Any:
    return batch


@contextmanager
def load_batches(dataset: Any, keys: Any, batch_size: int, workers: int, pin: bool = False) -> Iterator[Iterator[Any]]:
    """One pass over `keys`, in their order, through a dataset that has a `collate`."""
    workers = workers if len(keys) > batch_size else 0
    if workers and free_shared_memory() < _SHARED_BYTES_FOR_LOCKS:
        warn_once(f"/dev/shm is full, so there are no loader workers. {_HOW_TO_ENLARGE}")
        workers = 0
    source = _Batches(dataset, workers)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=BatchSampler(keys, batch_size, drop_last=False),
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        worker_init_fn=ignore_signals_in_worker,
        generator=torch.Generator(),  # Otherwise it would draw a seed from the caller's random numbers.
    )
    with forking_workers() if workers else nullcontext():
        batches = iter(loader)
    try:
        yield map(source.received, batches)
    except RuntimeError as error:  # torch raises it from a signal handler, wherever the main process is.
        if not str(error).startswith("DataLoader worker (pid"):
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


def stop_workers(batches: object) -> None:
    """This cannot be left to garbage collection: at exit torch counts on SIGTERM, which these workers ignore."""
    getattr(batches, "_shutdown_workers", lambda: None)()
