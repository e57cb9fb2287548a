"""Dividing a collection into parts, each of which becomes one file.

A part is named for what it holds, and the items themselves decide where parts end. So any number of processes finds
the same parts, one that is there is done, and a new or changed item changes only its own part.
"""

from __future__ import annotations

import hashlib
from typing import Iterable, Iterator, NamedTuple

import numpy as np

from freezeframe.core.probes import hash_of

_FEWEST_PARTS = 64  # So that a small collection can be divided too, and a kill loses little of it.
_SMALLEST_PART, _LARGEST_PART = 8, 1024
_MOST_TIMES_THE_MEAN = 4


class Item(NamedTuple):
    number: int  # Among the collection's clips, files or texts.
    key: str
    state: str = ""  # It changes with the item's content, where the key does not.
    weight: float = 1.0  # About how many clips' work it is.


class Part(NamedTuple):
    name: str
    indices: np.ndarray


def part_size_for(total_weight: float) -> int:
    return int(np.clip(total_weight // _FEWEST_PARTS, _SMALLEST_PART, _LARGEST_PART))


def parts_of(items: Iterable[Item], size: int, signature: str) -> Iterator[Part]:
    """Of consecutive items, with a weight of `size` on average. `signature` is all else that vectors depend on."""
    waiting: list[Item] = []
    weight = 0.0
    for item in items:
        waiting.append(item)
        weight += item.weight
        if hash_of(item.key.encode()) / 2**64 < item.weight / size or weight >= _MOST_TIMES_THE_MEAN * size:
            yield _part(waiting, signature)
            waiting, weight = [], 0.0
    if waiting:
        yield _part(waiting, signature)


def _part(items: list[Item], signature: str) -> Part:
    content = "\0".join([signature, *(f"{len(item.key)} {item.key} {item.state}" for item in items)])
    return Part(
        hashlib.blake2b(content.encode(), digest_size=12).hexdigest(), np.array([item.number for item in items])
    )
