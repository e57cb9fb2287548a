"""Our samples, in our order, through `poptorch.DataLoader`."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import contextmanager
from typing import Any, Iterator

import torch

from freezeframe.backends.ipu import sdk
from freezeframe.datasets.clips import Batch, TrainingClips
from freezeframe.datasets.loader import leave_signals_alone, stop_workers
from freezeframe.datasets.views import Views

_MODES = {"sync": "Sync", "async": "Async", "async-rebatched": "AsyncRebatched"}


def _leave_process_group(worker: int = 0) -> None:
    """Keeps Ctrl-C from the asynchronous processes. PopTorch would wait for ever on one that had quit, and it
    ends them with signals itself, so they cannot just ignore those."""
    os.setpgrp()


class _KeysInChild:
    """A sampler is the only code of ours that runs in PopTorch's asynchronous process."""

    def __init__(self, keys: Any) -> None:
        self._keys, self._parent = keys, os.getpid()

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        if os.getpid() != self._parent:
            _leave_process_group()
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            threading.Thread(target=self._end_with_parent, daemon=True).start()
        return iter(self._keys)

    def _end_with_parent(self) -> None:
        while os.getppid() == self._parent:
            time.sleep(1)
        os._exit(1)


@contextmanager
def _no_word_of_short_batches() -> Iterator[None]:
    """PopTorch warns that a compiled model refuses a short last batch; the encoder pads it."""

    def keep(record: logging.LogRecord) -> bool:
        return "not divisible" not in str(record.msg)

    logger = logging.getLogger("poptorch::python")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


@contextmanager
def load_batches(
    options: Any, clips: TrainingClips | Views, keys: Any, micro_batch: int, workers: int, mode: str = "sync"
) -> Iterator[Iterator[Batch]]:
    """One pass over `keys`, in batches of one call. An asynchronous mode reuses a batch's memory for a later one."""
    poptorch = sdk.poptorch()
    if len(keys) == 0:  # An asynchronous loader fails on nothing.
        yield iter(())
        return
    with sdk.explained("starting its loader"), _no_word_of_short_batches():
        loader = poptorch.DataLoader(
            options,
            clips,
            batch_size=micro_batch,
            # PopTorch's own partitioning and shuffle cannot be told where a resumed run stands.
            sampler=_KeysInChild(keys),
            auto_distributed_partitioning=False,
            drop_last=isinstance(clips, TrainingClips),
            collate_fn=clips.collate,
            num_workers=workers,
            persistent_workers=False,
            worker_init_fn=leave_signals_alone if mode == "sync" else _leave_process_group,
            mode=getattr(poptorch.DataLoaderMode, _MODES[mode]),
            # The default, a fork server, dies of a scheduler's SIGTERM before the checkpoint is written, and gives
            # each worker its own copy of the catalogue.
            async_options={"load_indefinitely": False, "sharing_strategy": poptorch.SharingStrategy.Fork},
            rebatched_worker_size=micro_batch if mode == "async-rebatched" else None,
        )
    batches = iter(loader)
    try:
        yield batches
    finally:
        stop_workers(batches)
        loader.terminate()
