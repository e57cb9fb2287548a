"""Stateless seeding: random numbers depend only on the position in a run, so resuming is exact."""

from __future__ import annotations

import zlib

import numpy as np


def rng_for(purpose: str, *position: int) -> np.random.Generator:
    """An independent generator for one purpose at one position, such as (seed, epoch, index)."""
    return np.random.default_rng([zlib.crc32(purpose.encode()), len(position), *position])


def seed_for(purpose: str, *position: int) -> int:
    """Like `rng_for`, but gives a seed for torch."""
    return int(rng_for(purpose, *position).integers(2**63))
