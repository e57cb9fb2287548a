"""Datasets that come in many files: which of those should be there, and what becomes of a split that loses some."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Collection, Iterator, Sequence

from freezeframe.core import limits
from freezeframe.core.errors import DataError
from freezeframe.core.remote.paths import as_path
from freezeframe.core.remote.urls import allow, is_url
from freezeframe.datasets.catalogue import Catalogue, LostPart
from freezeframe.datasets.split_lists import split_folders

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_BRACE_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)")
# As in `train-00001-of-00006.parquet`. The hub may add a hash to each name.
_ONE_OF = re.compile(r"(?P<start>.*?)(?P<number>\d{1,9})(?P<of>[-_]of[-_](?P<total>\d{1,9}))(-[0-9a-f]{8,})?")
# What video2dataset writes beside a shard; a shard's index or checksum; a shard that is compressed or half fetched.
_COMPANION = re.compile(r"(.*?\d)(_stats\.json|\.parquet(\..+)?|\.tar\..+|\.tgz|\.idx)")


def parts_at(path: Path, suffix: str) -> list[Path]:
    """Those of a folder or of its usual folders, or one file, or a pattern such as `train-{000..127}.tar`."""
    if path.is_dir():
        folders = [path, path / "data", path / "shards", *split_folders(path)]
        found = ((folder, list(folder.glob(f"[!.]*{suffix}"))) for folder in folders)
        return [part for folder, present in found for part in expected_parts(folder, present, suffix)]
    if "{" not in str(path) or (not is_url(path) and path.exists()):
        return [path]
    from braceexpand import braceexpand

    for first, last in _BRACE_RANGE.findall(str(path)):  # braceexpand holds all of a range in memory.
        _require_few(path, abs(int(last) - int(first)) + 1)
    try:
        names = list(islice(braceexpand(str(path), escape=False), limits.SHARDS + 1))
    except ValueError:
        raise DataError(f"{path} does not exist, and its braces do not match.") from None
    _require_few(path, len(names))
    if is_url(path):  # The braces may be in a folder's name.
        allow(names)
    return [as_path(name) for name in names]


def expected_parts(folder: Path, present: Sequence[Path], suffix: str) -> list[Path]:
    """The parts in a folder, and any more that their names or the files beside them show to have been there."""
    stems = {path.name[: len(path.name) - len(suffix)] for path in present}
    missing = {*_missing_by_count(folder, stems), *_missing_by_companions(folder, stems)}
    return sorted([*present, *(folder / f"{stem}{suffix}" for stem in missing)])


def _missing_by_count(folder: Path, stems: Collection[str]) -> Iterator[str]:
    series: dict[tuple[str, str, int], list[str]] = {}
    for match in filter(None, map(_ONE_OF.fullmatch, stems)):
        series.setdefault((match["start"], match["of"], int(match["total"])), []).append(match["number"])
    for (start, of, total), written in series.items():
        _require_few(folder, total)
        numbers = set(map(int, written))
        first = 1 if total in numbers and 0 not in numbers else 0
        width = min(map(len, written))
        yield from (f"{start}{number:0{width}d}{of}" for number in range(first, first + total) if number not in numbers)


def _missing_by_companions(folder: Path, stems: Collection[str]) -> Iterator[str]:
    """A gap in the numbers alone shows nothing, because people move shards aside to make a split of them."""
    shapes = set(map(_shape, stems))
    with suppress(OSError):
        for match in filter(None, (_COMPANION.fullmatch(path.name) for path in (folder.iterdir() if stems else []))):
            if match[1] not in stems and _shape(match[1]) in shapes:
                yield match[1]


def _shape(stem: str) -> str:
    return re.sub(r"\d", "0", stem)


def _require_few(path: Path, count: int) -> None:
    if count > limits.SHARDS:
        raise DataError(f"{path} names more shards than the limit, which is {limits.SHARDS:,}.")


def unreadable(path: Path, error: OSError) -> LostPart:
    if not isinstance(error, FileNotFoundError):
        return LostPart(str(path), f"it cannot be read ({error.strerror or error})")
    if path.suffix == ".tar" and any(path.with_name(path.stem + end).exists() for end in COMPRESSED_SUFFIXES):
        return LostPart(str(path), "it is there only compressed, and must be decompressed")
    return LostPart(str(path), "it does not exist")


def with_lost(catalogue: Catalogue, lost: Sequence[LostPart]) -> Catalogue:
    """Raises if nothing is left, since an empty split would pass for one that the dataset does not have."""
    lost = (*catalogue.lost, *lost)
    if lost and not len(catalogue):
        more = f" ({len(lost) - 1:,} more part(s) are lost)" if len(lost) > 1 else ""
        raise DataError(f"Nothing of {catalogue.name} can be read. {lost[0].path}: {lost[0].reason}{more}.")
    return replace(catalogue, lost=lost)
