"""Unreadable clips: skipping them, and `freezeframe check`."""

from __future__ import annotations

from typing import Any, Sequence

from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, MediaError
from freezeframe.core.host import cores
from freezeframe.core.parallel import map_in_threads
from freezeframe.datasets.catalogue import Catalogue, LostPart
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.store import Store
from freezeframe.media.reading import Reader

_MAX_WARNINGS = 20
DEFAULT_MAX_SKIPPED = 0.5  # The fraction of its clips that a training run may skip.
# `check` decodes near both ends, because damage in a file tends to start somewhere and last to its end.
_CHECK_POSITIONS = (0.0, 0.5, 0.99)


def require_few(fault: str, count: int, total: int, strict: bool, max_share: float | None) -> None:
    """Stops if `count` unreadable clips of `total` are too many. `fault` describes the latest one."""
    if strict:
        raise DataError(f"{fault}. Fix or remove it, or set data.strict=false to leave such clips out.")
    if max_share is not None and count > max_share * total:
        raise DataError(
            f"{count} of {total} clips cannot be read, more than data.max_skipped={max_share:g} allows. "
            f"The latest is {fault}."
        )


def describe_lost(lost: Sequence[LostPart]) -> str:
    """One clause for any number of them, of which a mistyped range of shards gives thousands."""
    first = f"{lost[0].path}: {lost[0].reason}"
    return first if len(lost) == 1 else f"{first}, and {len(lost) - 1:,} more part(s) cannot be read"


def report_lost(catalogue: Catalogue, strict: bool) -> None:
    """Warns of the parts whose clips could not even be listed, or under `data.strict` stops."""
    if catalogue.lost and strict:
        raise DataError(f"{describe_lost(catalogue.lost)}. Fix the data, or set data.strict=false to go without.")
    if catalogue.lost:
        warn_once(f"leaving out {describe_lost(catalogue.lost)}")


class SkippedClips:
    """The unreadable clips of one catalogue, with one warning for each."""

    def __init__(self, catalogue: Catalogue, strict: bool, max_share: float | None) -> None:
        report_lost(catalogue, strict)
        self._catalogue = catalogue
        self._strict = strict
        self._max_share = max_share
        self.errors: dict[int, MediaError] = {}
        self._warned: set[int] = set()

    def add(self, video: int, error: MediaError) -> None:
        if video in self.errors:
            return
        self._require_few(error, len(self.errors) + 1)
        self.errors[video] = error  # Recorded after the check, so that a resumed run stops for it again.
        if video in self._warned:
            return
        self._warned.add(video)
        if len(self._warned) <= _MAX_WARNINGS:
            logger.warning(f"leaving out {error}")
        elif len(self._warned) == _MAX_WARNINGS + 1:
            logger.warning("more clips cannot be read; `freezeframe check` lists them all.")

    def _require_few(self, latest: MediaError, count: int) -> None:
        require_few(str(latest), count, len(self._catalogue), self._strict, self._max_share)

    def as_json(self) -> dict[str, list[dict[str, str]]]:
        """The `skipped` clips and the `lost` parts, each with its `path` and `reason`."""
        skipped = [{"path": error.path, "reason": error.reason} for _, error in sorted(self.errors.items())]
        return {"skipped": skipped, "lost": [part._asdict() for part in self._catalogue.lost]}


def find_unreadable(
    catalogue: Catalogue, data: DataSettings, positions: Sequence[float] = _CHECK_POSITIONS
) -> dict[int, MediaError]:
    """By video, from decoding the frames at those fractions of its length."""
    files = Reader(data.reader, data.deadline)

    def find_problem(video: int) -> MediaError | None:
        try:
            source = catalogue.source(video) or files
            if isinstance(source, Store):
                source.verify(catalogue.path(video))
            else:
                source.read(catalogue.path(video), positions, 32)
        except MediaError as error:
            return error
        return None

    threads = data.workers or min(cores(), 16) * (4 if catalogue.is_remote else 1)  # Most are then waiting for a store.
    problems = map_in_threads(find_problem, range(len(catalogue)), "checking", threads)
    return {video: error for video, error in enumerate(problems) if error is not None}


def check_clips(catalogue: Catalogue, data: DataSettings) -> dict[str, Any]:
    """The readable `videos` and their `captions`, and with reasons the `skipped` clips and the `lost` parts."""
    errors = find_unreadable(catalogue, data)
    skipped = [{"path": catalogue.path(video), "reason": error.reason} for video, error in errors.items()]
    lost_captions = sum(len(catalogue.caption_rows(video)) for video in errors)
    return {
        "data": catalogue.name,
        "videos": len(catalogue) - len(skipped),
        "captions": len(catalogue.captions) - lost_captions,
        "skipped": skipped,
        "lost": [part._asdict() for part in catalogue.lost],
    }
