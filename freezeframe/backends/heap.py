"""Keeping freed memory for the next step.

glibc gives every large block back to the system, so each step would fault in gigabytes of fresh pages.
"""

from __future__ import annotations

import ctypes
import platform
from contextlib import contextmanager
from typing import Iterator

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
