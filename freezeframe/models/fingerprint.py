"""Telling whether two sets of weights are the same. These are checksums: several times as fast as hashes, and
nobody is forging them."""

from __future__ import annotations

import zlib
from typing import Iterable

from torch import Tensor, nn

from freezeframe.core.fingerprints import fingerprint_text


def fingerprint(module: nn.Module) -> str:
    return fingerprint_tensors(module.state_dict().items())


def fingerprint_tensors(tensors: Iterable[tuple[str, Tensor]]) -> str:
    return fingerprint_text(
        f"{name} {tuple(value.shape)} {zlib.crc32(value.detach().float().cpu().reshape(-1).numpy().data)}\n"
        for name, value in tensors
    )
