"""File names as text: telling namesakes apart, and names that are not valid UTF-8."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

# Python gives each byte of a name that is not UTF-8 as a lone surrogate, which Arrow cannot hold.
# Characters of the last private-use plane stand in for them.
_TO_PRIVATE_USE = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}
_TO_SURROGATES = {stand_in: surrogate for surrogate, stand_in in _TO_PRIVATE_USE.items()}


def escape_name(path: str) -> str:
    """A path as valid Unicode. Only one that is not UTF-8 changes."""
    return path if path.isascii() else path.translate(_TO_PRIVATE_USE)


def unescape_name(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_SURROGATES)


@contextmanager
def native_path(path: Path) -> Iterator[str]:
    """A name for `path` that libraries such as Arrow, safetensors and FAISS accept, valid within the block.

    Arrow takes `run-17:03/a` for a URI unless it is absolute, and many refuse names that are not UTF-8. Only
    Linux has those, and there an open descriptor gives any file or folder a second name.
    """
    name = str(path.absolute())
    if escape_name(name) == name:
        yield name
        return
    exists = path.exists()
    descriptor = os.open(path if exists else path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}" + ("" if exists else f"/{path.name}")
    finally:
        os.close(descriptor)


def distinct_names(paths: Sequence[str]) -> list[str]:
    """Each path's file name, after as many of its folders as tell it from the other paths.

    The folder that they all share is never part of a name, so moving it changes none.
    """
    shared = os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071 - the cut is made at a slash.
    names = [path.rpartition("/")[2] for path in paths]
    unsettled: Sequence[int] = range(len(paths))
    depth = 1
    while unsettled:
        counts = Counter(names[number] for number in unsettled)
        unsettled = [n for n in unsettled if counts[names[n]] > 1 and names[n] != paths[n][shared:]]
        depth += 1
        for number in unsettled:
            names[number] = "/".join(paths[number][shared:].split("/")[-depth:])
    return names
