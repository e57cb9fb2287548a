"""Random numbers as a function of where a run is, never of what it did before."""

from __future__ import annotations

import zlib

import numpy as np


def rng_for(purpose: str, *position: int) -> np.random.Generator:
    """A generator of its own for one purpose at one position, such as (seed, epoch, index)."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), len(position), *position])


def seed_for(purpose: str, *position: int) -> int:
    """The same, as a seed for torch."""
    return int(rng_for(purpose, *position).integers(2**63))
