"""Batches through PopTorch's loader, which knows how many samples a call of a program takes."""

from __future__ import annotations

import logging
import os
import threading
import time
from contextlib import contextmanager
from typing import Any, Iterator

import torch

from freezeframe.backends.ipu import sdk
from freezeframe.batch import FlatBatch
from freezeframe.core.signals import ignore_signals
from freezeframe.datasets.loader import Samples, forking_workers
from freezeframe.datasets.prefetching import with_prefetching
from freezeframe.torch_internals import stop_workers

_LOADER_MODES = {"sync": "Sync", "async": "Async", "async-rebatched": "AsyncRebatched"}


@contextmanager
def load_batches(
    options: Any, samples: Samples, keys: Any, micro_batch: int, workers: int, training_mode: str | None = None
) -> Iterator[Iterator[FlatBatch]]:
    """One pass over `keys`. `training_mode` is `ipu.loader`, whose asynchronous modes reuse a batch's memory."""
    mode = training_mode or "sync"
    poptorch = sdk.poptorch()
    if len(keys) == 0:  # An asynchronous loader fails if it has no batch to load.
        yield iter(())
        return
    samples, keys = with_prefetching(samples, keys, micro_batch, workers)
    with sdk.explained("starting its loader"), _no_short_batch_warning(), forking_workers():
        loader = poptorch.DataLoader(
            options,
            samples,
            batch_size=micro_batch,
            # PopTorch's own partitioning and shuffle cannot be told where a resumed run stands.
            sampler=_SamplerInChild(keys),
            auto_distributed_partitioning=False,
            drop_last=training_mode is not None,
            collate_fn=samples.collate,
            num_workers=workers,
            persistent_workers=False,
            worker_init_fn=ignore_signals if mode == "sync" else _leave_process_group,
            mode=getattr(poptorch.DataLoaderMode, _LOADER_MODES[mode]),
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


def _leave_process_group(worker: int = 0) -> None:
    """Keeps Ctrl-C from the asynchronous processes. PopTorch would wait for ever on one that had quit, and it
    ends them with signals itself, so they cannot just ignore those."""
    os.setpgrp()


class _SamplerInChild:
    """Sets up PopTorch's asynchronous process, in which a sampler is the only code of ours that runs."""

    def __init__(self, keys: Any) -> None:
        self._keys = keys
        self._parent = os.getpid()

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
def _no_short_batch_warning() -> Iterator[None]:
    """PopTorch warns that a compiled model refuses a short last batch; the runtime pads it."""

    def keep(record: logging.LogRecord) -> bool:
        return "not divisible" not in str(record.msg)

    poptorch_logger = logging.getLogger("poptorch::python")
    poptorch_logger.addFilter(keep)
    try:
        yield
    finally:
        poptorch_logger.removeFilter(keep)
