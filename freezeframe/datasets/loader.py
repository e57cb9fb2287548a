"""torch's loader, with workers that leave signals to the main process."""

from __future__ import annotations

import os
import signal
from contextlib import contextmanager
from typing import Any, Iterator

import torch
from torch.utils.data import DataLoader

from freezeframe.core.machine import cores
from freezeframe.datasets.clips import Batch, TrainingClips


def worker_count(setting: int | None) -> int:
    sharing = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's processes on this machine.
    return min(8, cores() // (2 * sharing)) if setting is None else setting


def leave_signals_alone(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process; a dead worker would cost the checkpoint."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


@contextmanager
def load_batches(clips: Any, keys: Any, batch_size: int, workers: int, pin: bool = False) -> Iterator[Iterator[Any]]:
    """One pass over `keys`, in their order, through a dataset that has a `collate`."""
    loader = DataLoader(
        clips,
        batch_size,
        sampler=keys,
        num_workers=workers if len(keys) > batch_size else 0,
        collate_fn=clips.collate,
        pin_memory=pin,
        worker_init_fn=leave_signals_alone,
        generator=torch.Generator(),  # Or it would draw a seed from the caller's random numbers.
    )
    batches = iter(loader)
    try:
        yield batches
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
