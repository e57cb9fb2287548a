"""torch's loader, with workers that leave signals to the main process and outlast a small /dev/shm."""

from __future__ import annotations

import mmap
import os
import pickle
from contextlib import contextmanager
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DeviceError, FreezeframeError, first_line
from freezeframe.core.host import cores, free_shared_memory, ignore_signals
from freezeframe.datasets.clips import Batch, TrainingClips

_FOR_LOCKS = 1 << 20
_ENLARGE = "In Docker, pass --shm-size=8g."


def _processes() -> int:
    """torchrun's, on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def worker_count(setting: int | None) -> int:
    return min(8, cores() // (2 * _processes())) if setting is None else setting


def leave_signals_alone(worker: int) -> None:
    ignore_signals()


class _Batches(Dataset):
    """Whole batches by their keys, in a form that can leave a worker."""

    def __init__(self, clips: Any, workers: int) -> None:
        self._clips, self._workers = clips, workers

    def __getitem__(self, keys: list[Any]) -> Any:
        try:
            samples = [self._clips[key] for key in keys]
            # Every worker may be making a batch, and a copy of it, at this moment. One that finds no room dies.
            if self._workers and free_shared_memory() < 2 * _bytes_of(samples) * self._workers * _processes():
                return pickle.dumps(samples)
            return self._clips.collate(samples)
        except FreezeframeError as error:
            return error  # Raised, it would get a traceback in its message.

    def received(self, batch: Any) -> Any:
        if isinstance(batch, FreezeframeError):
            raise batch
        if isinstance(batch, bytes):
            warn_once(f"/dev/shm is short of room, so batches go through a pipe, which is slower. {_ENLARGE}")
            return self._clips.collate(pickle.loads(batch))
        return batch


def _bytes_of(value: Any) -> int:
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_bytes_of, value.values() if isinstance(value, dict) else value))
    if isinstance(value, (Tensor, np.ndarray)):
        return np.asarray(value).nbytes + mmap.PAGESIZE
    return 8


def _as_it_is(batch: Any) -> Any:
    return batch


@contextmanager
def load_batches(clips: Any, keys: Any, batch_size: int, workers: int, pin: bool = False) -> Iterator[Iterator[Any]]:
    """One pass over `keys`, in their order, through a dataset that has a `collate`."""
    workers = workers if len(keys) > batch_size else 0
    if workers and free_shared_memory() < _FOR_LOCKS:
        warn_once(f"/dev/shm is full, so there are no loader workers. {_ENLARGE}")
        workers = 0
    source = _Batches(clips, workers)
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=BatchSampler(keys, batch_size, drop_last=False),
        num_workers=workers,
        collate_fn=_as_it_is,
        pin_memory=pin,
        worker_init_fn=leave_signals_alone,
        generator=torch.Generator(),  # Or it would draw a seed from the caller's random numbers.
    )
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
def load_in_pieces(
    clips: TrainingClips, keys: Any, batch_size: int, piece: int, workers: int
) -> Iterator[Iterator[Batch]]:
    """Whole batches of one shape, all in the same memory. A pod's batch has gigabytes, and workers that made
    whole ones would each hold several."""

    def joined(pieces: Iterator[Batch]) -> Iterator[Batch]:
        batch: Batch = {}
        for number, part in enumerate(pieces):
            batch = batch or {name: tensor.new_empty(batch_size, *tensor.shape[1:]) for name, tensor in part.items()}
            start = number * piece % batch_size
            for name, tensor in part.items():
                batch[name][start : start + piece] = tensor
            if start + piece == batch_size:
                yield batch

    with load_batches(clips, keys, piece, workers) as pieces:
        yield joined(pieces)


def stop_workers(batches: object) -> None:
    """Not left to garbage collection: at exit torch counts on SIGTERM, which these workers ignore."""
    getattr(batches, "_shutdown_workers", lambda: None)()
