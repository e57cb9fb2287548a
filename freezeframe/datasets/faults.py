"""Clips that cannot be read: how word of one leaves a worker, and what the run does about it."""

from __future__ import annotations

import os
from typing import Iterator, Mapping

import torch
from torch import Tensor

from freezeframe.core.console import warn
from freezeframe.core.errors import DataError
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.media.inspection import is_out_of_reach

_REASON_BYTES = 160
_NAMED_ALOUD = 20
USUAL_SHARE = 0.5  # Of its clips that a training run may skip.


def pack_reason(reason: str = "") -> Tensor:
    """uint8 (160,). PopTorch's asynchronous loader carries tensors only, so the text travels as one."""
    data = reason.encode(errors="replace")[:_REASON_BYTES].ljust(_REASON_BYTES, b"\0")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def reasons_in(batch: Mapping[str, Tensor]) -> Iterator[tuple[int, str]]:
    """(video, reason) from a batch's `row` (B,) and `fault` (B, 160)."""
    for place in batch["fault"][:, 0].nonzero().flatten().tolist():
        reason = batch["fault"][place].numpy().tobytes().rstrip(b"\0").decode(errors="ignore")
        yield int(batch["row"][place]), reason


def require_few(fault: str, count: int, total: int, strict: bool, max_share: float | None) -> None:
    """`fault` is the latest of `count`."""
    if strict:
        raise DataError(f"{fault}. Mend or remove it, or set data.strict=false to leave such clips out.")
    if max_share is not None and count > max_share * total:
        raise DataError(
            f"{count} of {total} clips cannot be read, more than data.max_skipped={max_share:g} allows. "
            f"The latest is {fault}."
        )


class Skipped:
    """The unreadable clips of one catalogue, each named once."""

    def __init__(self, catalogue: Catalogue, strict: bool, max_share: float | None) -> None:
        self._catalogue, self._strict, self._max_share = catalogue, strict, max_share
        self.reasons: dict[int, str] = {}

    def recall(self, reasons: Mapping[int, str]) -> None:
        """Starts from those of before, less any files that were out of reach and are back."""
        self.reasons = {
            video: reason
            for video, reason in reasons.items()
            if not (is_out_of_reach(reason) and os.access(self._catalogue.path(video), os.R_OK))
        }

    def add(self, video: int, reason: str) -> None:
        if video in self.reasons:
            return
        fault = f"{self._catalogue.path(video)}: {reason}"
        require_few(fault, len(self.reasons) + 1, len(self._catalogue), self._strict, self._max_share)
        self.reasons[video] = reason  # Only now, so that a resumed run stops for it again.
        if len(self.reasons) <= _NAMED_ALOUD:
            warn(f"leaving out {fault}")
        elif len(self.reasons) == _NAMED_ALOUD + 1:
            warn("more clips cannot be read; `freezeframe check` lists them all.")

    def as_json(self) -> list[dict[str, str]]:
        return [
            {"path": self._catalogue.path(video), "reason": reason} for video, reason in sorted(self.reasons.items())
        ]
