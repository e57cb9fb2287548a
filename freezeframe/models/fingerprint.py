"""Telling whether two sets of weights are the same."""

from __future__ import annotations

import hashlib
import zlib

from torch import nn


def fingerprint(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, value in module.state_dict().items():
        # A checksum of each tensor is several times as fast as hashing it, and nobody is forging these.
        checksum = zlib.crc32(value.detach().float().cpu().reshape(-1).numpy().data)
        digest.update(f"{name} {tuple(value.shape)} {checksum}\n".encode())
    return digest.hexdigest()[:16]
