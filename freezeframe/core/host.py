"""The host machine and this process on it: cores, memory and signals."""

from __future__ import annotations

import ctypes
import os
import platform
import shutil
import signal
import sys
import threading
from collections import deque
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, TypeVar


def cores() -> int:
    """The cores that this process may use, which a scheduler may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_shared_memory() -> int:
    """Bytes. Docker gives a container only 64 MB of it unless asked for more."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0 if sys.platform == "linux" else sys.maxsize


def processor_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def has_bf16() -> bool:
    """Whether the processor multiplies bfloat16 itself; emulated, it is slower than float32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_info().get("flags", "").split())


@lru_cache(maxsize=None)
def _cpu_info() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(KeyboardInterrupt):
    """A command saved its work and stopped because of a signal."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(message)
        self.number = number


@dataclass
class StopRequest:
    signal: int = 0

    def honour(self) -> None:
        """For work that the same command takes up again."""
        if self.signal:
            raise Interrupted(self.signal, "Stopped. What was finished is kept; the same command carries on.")


def ignore_signals() -> None:
    """For a child process. A terminal or a scheduler signals them all, and a dead one would cost the checkpoint."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def deferred_signals(active: bool = True) -> Iterator[StopRequest]:
    """The first signal is only noted. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, frame: Any) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    # Python lets only the main thread set handlers.
    active = active and threading.current_thread() is threading.main_thread()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [number for number in _STOPPING if active and not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


_TRIM_THRESHOLD, _MMAP_MAX = -1, -4
# glibc cannot be asked for its settings. These are where its own tuning ends up with large blocks, and its default.
_USUAL = {_TRIM_THRESHOLD: 64 << 20, _MMAP_MAX: 65536, -3: 32 << 20}
_depth = 0


@contextmanager
def kept_heap() -> Iterator[None]:
    global _depth
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if _depth == 0:
            for setting, value in _USUAL.items():
                libc.mallopt(setting, value)


Item = TypeVar("Item")


Result = TypeVar("Result")


def map_ahead(pool: Executor, work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Iterator[Result]:
    """`map`, in order, with `count` in hand. An executor's own would take up every item at once."""
    waiting: deque[Future[Result]] = deque()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > count:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()
