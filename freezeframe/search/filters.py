"""Narrowing a search by folder, date and score."""

from __future__ import annotations

import calendar
import datetime
import math
import numbers
import os
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Union

import numpy as np

from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.paths import unescape_name
from freezeframe.search.files import IndexedFiles

Day = Union[str, datetime.date]


@dataclass(frozen=True)
class Filters:
    """What every kind of search may be narrowed by."""

    folder: str | None = None
    first_day: datetime.date | None = None
    last_day: datetime.date | None = None
    min_score: float = -math.inf
    files: np.ndarray | None = None  # bool (F,), for a caller that has chosen them itself.

    @classmethod
    def of(
        cls,
        folder: str | os.PathLike[str] | None = None,
        since: Day | None = None,
        until: Day | None = None,
        min_score: float | None = None,
    ) -> Filters:
        """Validates a user's values. An empty folder or date means no filter, as in a web form."""
        if folder is not None and not isinstance(folder, (str, os.PathLike)):
            raise ConfigError(f"folder must be one path, not {folder!r:.80}.")
        if min_score is not None and not (isinstance(min_score, numbers.Real) and math.isfinite(min_score)):
            raise ConfigError(f"The minimum score must be a number, not {min_score!r:.80}.")
        first = _period(since, "since")[0] if since else None
        last = _period(until, "until")[1] if until else None
        if first and last and first > last:
            raise ConfigError(f"since ({first}) is after until ({last}), so nothing could match.")
        return cls(os.fspath(folder) if folder else None, first, last, -math.inf if min_score is None else min_score)


def _period(value: Day, name: str) -> tuple[datetime.date, datetime.date]:
    """The first and last day of a year, a month or a day."""
    if isinstance(value, datetime.date):
        day = datetime.date(value.year, value.month, value.day)
        return day, day
    if match := re.fullmatch(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?", str(value).strip()):
        year, month, day_of_month = match.groups()
        with suppress(ValueError):
            first = datetime.date(int(year), int(month or 1), int(day_of_month or 1))
            if month is None:
                return first, first.replace(month=12, day=31)
            if day_of_month is None:
                return first, first.replace(day=calendar.monthrange(first.year, first.month)[1])
            return first, first
    raise ConfigError(f"{name} is {value!r:.40}, which is not a date. Write 2024, 2024-06 or 2024-06-30.")


class Facets:
    """The folder and the date of each of an index's F files."""

    def __init__(self, files: IndexedFiles) -> None:
        self._files = files

    def matching(self, filters: Filters) -> np.ndarray | None:
        """bool (F,): the files that pass the filters; None if nothing narrows them."""
        if not (filters.folder or filters.first_day or filters.last_day):
            return None if filters.files is None or filters.files.all() else filters.files
        chosen = self._in_folder(filters.folder) if filters.folder else np.ones(len(self._files.keys), bool)
        if filters.files is not None:
            chosen &= filters.files
        if filters.first_day:
            chosen &= self._days >= np.datetime64(filters.first_day)
        if filters.last_day:
            chosen &= self._days <= np.datetime64(filters.last_day)
        return chosen

    @cached_property
    def folders(self) -> list[str]:
        """Every folder below the library that holds an indexed file, at any depth."""
        direct = set(self._folder_of_file[0])
        return sorted({str(one) for folder in direct for one in (Path(folder), *Path(folder).parents)} - {"."})

    def require_subfolder(self, folder: str) -> None:
        """Raises unless `folder`, as a name within the library, holds an indexed file. It looks at nothing on disk."""
        self._in_folder(folder, may_be_path=False)

    def _in_folder(self, folder: str, may_be_path: bool = True) -> np.ndarray:
        """bool (F,): the files at any depth in `folder`, which is relative to the library, or else a path into it.

        It is text: a `$` in it names no variable.
        """
        spellings = [Path(folder).as_posix(), Path(folder.replace("\\", "/")).as_posix()]
        if may_be_path and "\0" not in folder:
            given = Path(os.path.expanduser(folder))  # noqa: PTH111 - it never raises.
            for library in (self._files.library, self._files.library.resolve()):
                for path in (given.absolute(), Path(os.path.realpath(given))):
                    if library in (path, *path.parents):
                        spellings.append(path.relative_to(library).as_posix())
        folders, folder_of_file = self._folder_of_file
        for spelling in spellings:
            prefix = "" if spelling == "." else f"{unicodedata.normalize('NFC', spelling)}/"
            chosen = np.array([f"{one}/".startswith(prefix) for one in folders])
            if chosen.any():
                return chosen[folder_of_file]
        hint = did_you_mean(folder, self.folders[:50]) if self.folders else "The library has no folders."
        raise ConfigError(
            f"No indexed file is in the folder {folder!r:.200}, or all of them were away at the last indexing. {hint}"
        )

    @cached_property
    def _folder_of_file(self) -> tuple[list[str], np.ndarray]:
        """The distinct folders, and (F,) indices into them."""
        numbers: dict[str, int] = {}
        folders = (unicodedata.normalize("NFC", unescape_name(key).rpartition("/")[0]) for key in self._files.keys)
        folder_of_file = np.array([numbers.setdefault(folder, len(numbers)) for folder in folders])
        return list(numbers), folder_of_file

    @cached_property
    def _days(self) -> np.ndarray:
        return np.array([self._files.date(number) for number in range(len(self._files.keys))], "datetime64[D]")
