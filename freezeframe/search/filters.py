"""Narrowing a search by folder, date and score."""

from __future__ import annotations

import calendar
import datetime
import math
import numbers
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Union

from freezeframe.core.errors import ConfigError

Day = Union[str, datetime.date]


@dataclass(frozen=True)
class Filters:
    folder: str | None = None
    first_day: datetime.date | None = None
    last_day: datetime.date | None = None
    min_score: float = -math.inf

    @classmethod
    def of(
        cls, folder: str | os.PathLike[str] | None, since: Day | None, until: Day | None, min_score: float | None
    ) -> Filters:
        """From values as users give them. An empty folder or date is no filter, as in a form."""
        if folder is not None and not isinstance(folder, (str, os.PathLike)):
            raise ConfigError(f"folder must be one path, not {folder!r:.80}.")
        if min_score is not None and not (isinstance(min_score, numbers.Real) and math.isfinite(min_score)):
            raise ConfigError(f"The least score must be a number, not {min_score!r:.80}.")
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
    if found := re.fullmatch(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?", str(value).strip()):
        year, month, day_of_month = (int(part) if part else None for part in found.groups())
        assert year is not None
        with suppress(ValueError):
            if month is None:
                return datetime.date(year, 1, 1), datetime.date(year, 12, 31)
            if day_of_month is None:
                return datetime.date(year, month, 1), datetime.date(year, month, calendar.monthrange(year, month)[1])
            return datetime.date(year, month, day_of_month), datetime.date(year, month, day_of_month)
    raise ConfigError(f"{name} is {value!r:.40}, which is not a date. Write 2024, 2024-06 or 2024-06-30.")
