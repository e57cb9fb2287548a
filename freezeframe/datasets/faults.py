"""Clips that cannot be read: how word of one leaves a worker, and what the run does about it."""

from __future__ import annotations

from typing import Iterator, Mapping

import torch
from torch import Tensor

from freezeframe.core.console import warn
from freezeframe.core.errors import DataError, MediaError, MediaErrorKind
from freezeframe.datasets.catalogue import Catalogue

_REASON_BYTES = 160
_KINDS = tuple(MediaErrorKind)
_NAMED_ALOUD = 20
USUAL_SHARE = 0.5  # Of its clips that a training run may skip.


def pack_error(error: MediaError | None = None) -> Tensor:
    """uint8 (161,): the number of its kind, from 1, and then its reason; zeros for no error.

    PopTorch's asynchronous loader carries tensors only, so the error travels as one.
    """
    data = b""
    if error is not None:
        data = bytes([1 + _KINDS.index(error.kind)]) + error.reason.encode(errors="replace")[:_REASON_BYTES]
    return torch.frombuffer(bytearray(data.ljust(1 + _REASON_BYTES, b"\0")), dtype=torch.uint8)


def errors_in(batch: Mapping[str, Tensor], catalogue: Catalogue) -> Iterator[tuple[int, MediaError]]:
    """(video, error) from a batch's `row` (B,) and `fault` (B, 161)."""
    for place in batch["fault"][:, 0].nonzero().flatten().tolist():
        data = batch["fault"][place].numpy().tobytes()
        video = int(batch["row"][place])
        reason = data[1:].rstrip(b"\0").decode(errors="ignore")
        yield video, MediaError(catalogue.path(video), reason, _KINDS[data[0] - 1])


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
        self.errors: dict[int, MediaError] = {}
        self._named: set[int] = set()

    def add(self, video: int, error: MediaError) -> None:
        if video in self.errors:
            return
        require_few(str(error), len(self.errors) + 1, len(self._catalogue), self._strict, self._max_share)
        self.errors[video] = error  # Only now, so that a resumed run stops for it again.
        if video in self._named:
            return
        self._named.add(video)
        if len(self._named) <= _NAMED_ALOUD:
            warn(f"leaving out {error}")
        elif len(self._named) == _NAMED_ALOUD + 1:
            warn("more clips cannot be read; `freezeframe check` lists them all.")

    def as_json(self) -> list[dict[str, str]]:
        return [{"path": error.path, "reason": error.reason} for _, error in sorted(self.errors.items())]
