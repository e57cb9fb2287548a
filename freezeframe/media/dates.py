"""The day on which a video or a picture was recorded, by its own metadata."""

from __future__ import annotations

import re
from contextlib import closing, suppress
from datetime import date, datetime, timezone

from freezeframe.media.inspection import inspect_file
from freezeframe.media.pictures import exif_of
from freezeframe.media.streams import media_errors, open_container
from freezeframe.media.suffixes import has_picture_suffix

_EXIF_DIRECTORY, _DATE_TIME_ORIGINAL = 0x8769, 0x9003
_FIRST_YEAR = 1971  # A camera whose clock was never set counts from 1904 or 1970.


def recording_date(path: str) -> str:
    """As YYYY-MM-DD; empty if the file does not say."""
    if has_picture_suffix(path):
        stated = exif_of(path).get_ifd(_EXIF_DIRECTORY).get(_DATE_TIME_ORIGINAL, "")
    else:
        with media_errors(path), closing(open_container(path, inspect_file(path))) as container:
            # The first is in the time zone of the recording, and the second in UTC.
            stated = container.metadata.get("com.apple.quicktime.creationdate") or container.metadata.get(
                "creation_time"
            )
    with suppress(ValueError, TypeError, OverflowError):
        year, month, day, *clock = map(int, re.findall(r"\d+", stated)[:6])
        if year >= _FIRST_YEAR and stated.endswith("Z"):
            hour, minute, second = clock
            return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).astimezone().date().isoformat()
        if year >= _FIRST_YEAR:
            return date(year, month, day).isoformat()
    return ""
