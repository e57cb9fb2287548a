"""The host machine: its processor and its memory."""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import platform
import re
import shutil
import sys
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Iterator

from freezeframe.core.errors import ConfigError

# The values with which a user can keep oneDNN from a processor's bfloat16 instructions.
_ISAS_WITHOUT_BF16 = ("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX512_CORE", "AVX512_CORE_VNNI")

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
# glibc cannot report its settings, so these are restored: its default, and the thresholds that it tunes itself to.
_MALLOC_DEFAULTS = {_M_TRIM_THRESHOLD: 64 << 20, _M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20}
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_kept_heap_depth = 0


def cores() -> int:
    """The cores that this process may use, which a scheduler may have narrowed."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def number_in_environment(name: str, default: float) -> float:
    """A setting of the machine, and not of a run."""
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"\d{1,12}(\.\d*)?", text):
        raise ConfigError(f"The environment variable {name} must be a plain number, such as {default:g}, not {text!r}.")
    return float(text)


def free_shared_memory() -> int:
    """The free bytes of /dev/shm. Docker gives a container only 64 MB unless asked for more."""
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return 0 if sys.platform == "linux" else sys.maxsize


def processor_name() -> str:
    return _cpu_info().get("model name") or platform.processor() or platform.machine()


def has_bf16() -> bool:
    """Whether the CPU has native bfloat16 matmul. Emulated bfloat16 is slower than float32."""
    if os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper() in _ISAS_WITHOUT_BF16:
        return False
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_info().get("flags", "").split())


@lru_cache(maxsize=None)
def _cpu_info() -> dict[str, str]:
    try:
        first = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


@contextmanager
def kept_heap() -> Iterator[None]:
    """Makes glibc keep freed memory, so that each step's large tensors do not page-fault anew.

    It affects the whole process, so only the command line and training enter it.
    """
    global _kept_heap_depth
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _kept_heap_depth += 1
    try:
        yield
    finally:
        _kept_heap_depth -= 1
        if _kept_heap_depth == 0:
            for parameter, value in _MALLOC_DEFAULTS.items():
                libc.mallopt(parameter, value)


@contextmanager
def rare_garbage_collection() -> Iterator[None]:
    """For a command that makes many objects that last, such as torch's modules or a listing, and soon exits."""
    before = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, *before[1:])
    atexit.register(gc.freeze)  # The interpreter's last collection would visit them all again.
    try:
        yield
    finally:
        gc.set_threshold(*before)
