"""What a clip is: a whole file, or a segment of a video. Catalogues, stores and readers name either by one string."""

from __future__ import annotations

import datetime
import hashlib
import math
import re
from pathlib import Path
from typing import Callable, Iterator, NamedTuple, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.archives import status_of
from freezeframe.core.errors import DataError
from freezeframe.core.fingerprints import content_digest, content_fingerprint, file_state
from freezeframe.core.parallel import Result, map_over_files
from freezeframe.core.remote.urls import is_url

# A segment's key ends in a W3C media fragment, such as `talk.mp4#t=12.5,20`. Without an end, it lasts to the file's.
FRAGMENT = r"#t=(\d+(?:\.\d+)?)(?:,(\d+(?:\.\d+)?))?$"
_FRAGMENT = re.compile(FRAGMENT)
_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)")
# With `PT` in front, it is ISO 8601's duration.
_WITH_UNITS = re.compile(r"(?:pt(?=\d))?(?:(\d+(?:\.\d+)?)h)?(?:(\d+(?:\.\d+)?)m(?:in)?)?(?:(\d+(?:\.\d+)?)s(?:ec)?)?")


class ClipRef(NamedTuple):
    """A whole video or picture file, or the segment of a video from `start` to `end` seconds after its first frame."""

    path: str
    start: float | None = None
    end: float | None = None

    @classmethod
    def of(cls, path: str, start: object = None, end: object = None) -> ClipRef:
        """From times as a user gave them, either of which may be None or empty."""
        first, last = parse_time(start), parse_time(end)
        if last is not None and last <= (first or 0):
            raise DataError(
                f"A segment of {path} ends at {last:g} s, which is not after its start at {first or 0:g} s."
            )
        return cls(path) if not first and last is None else cls(path, first or 0.0, last)

    @classmethod
    def from_key(cls, key: str) -> ClipRef:
        fragment = _FRAGMENT.search(key)
        if fragment is None:
            return cls(key)
        return cls(key[: fragment.start()], float(fragment[1]), float(fragment[2]) if fragment[2] else None)

    @property
    def key(self) -> str:
        """The key of a whole file is its bare path."""
        if self.start is None:
            return self.path
        times = (f"{time:.3f}".rstrip("0").rstrip(".") for time in (self.start, self.end) if time is not None)
        return f"{self.path}#t={','.join(times)}"

    def end_within(self, duration: float) -> float:
        """Where it ends in a file of that duration."""
        return duration if self.end is None else min(self.end, duration)

    def positions_in_file(self, positions: Sequence[float] | np.ndarray, duration: float) -> np.ndarray:
        """Converts fractions of this clip's length to fractions of its file's `duration`."""
        start = self.start or 0.0
        end = self.end_within(duration)
        # Rounding lets overlapping segments find that they share a frame.
        seconds = (start + (end - start) * np.asarray(positions)).round(6)
        return seconds / (duration or 1)


def parse_time(value: object) -> float | None:
    """Seconds, to the millisecond, from a number, `1:02.5`, `01:02:03,500` or `1m30s`; None for an empty value."""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", str(value)):
        raise DataError(f"{value!r} is not a time: its comma could mark thousands or decimals. Write it without one.")
    text = "" if value is None else "".join(str(value).lower().replace(",", ".").split())
    if not text:
        return None
    try:
        parts = _CLOCK_TIME.fullmatch(text) or _WITH_UNITS.fullmatch(text)
        hours, minutes, seconds = (float(part or 0) for part in parts.groups()) if parts else (0, 0, float(text))
    except ValueError:
        hours = minutes = seconds = math.nan
    total = 3600 * hours + 60 * minutes + seconds
    if not 0 <= total <= limits.SEGMENT_SECONDS:
        raise DataError(
            f"{str(value)[:50]!r} is not a time. Write seconds from 0 to {limits.SEGMENT_SECONDS:,}, "
            "or a clock time such as 1:02.5 or 01:02:03."
        )
    return round(total, 3)


def clip_state(key: str) -> str:
    """The `file_state` of a clip's file. That of a folder of frames is the state of its latest frame, or its own."""
    path = ClipRef.from_key(key).path
    try:
        status = status_of(path)
    except (OSError, ValueError):
        return ""
    if not status.is_folder or is_url(path):
        return status.state
    states = filter(None, [status.state, *map(file_state, Path(path).glob("*"))])
    return max(states, key=lambda state: int(state.split(":")[2]))


def clip_states(keys: Sequence[str]) -> Iterator[str]:
    return map_over_files(clip_state, keys, "listing files") if any(map(is_url, keys)) else map(clip_state, keys)


def clip_fingerprints(keys: Sequence[str]) -> list[str]:
    """The fingerprint of each clip's content, or an empty string."""
    return [_with_times(clip, hashed) for clip, hashed in _with_their_files(keys, content_fingerprint)]


def clip_hashes(keys: Sequence[str]) -> list[tuple[str, str]]:
    """Each one's fingerprint and digest, in one pass, so that an object is fetched once for both."""
    found = _with_their_files(keys, lambda path: (content_fingerprint(path), content_digest(path)))
    return [(_with_times(clip, fingerprint), _with_times(clip, digest)) for clip, (fingerprint, digest) in found]


def _with_their_files(keys: Sequence[str], read: Callable[[str], Result]) -> Iterator[tuple[ClipRef, Result]]:
    """A file is read once for all its segments."""
    clips = [ClipRef.from_key(key) for key in keys]
    paths = list(dict.fromkeys(clip.path for clip in clips))
    of_file = dict(zip(paths, map_over_files(read, paths, "hashing files")))
    return ((clip, of_file[clip.path]) for clip in clips)


def _with_times(clip: ClipRef, of_file: str) -> str:
    if not of_file or clip.start is None:
        return of_file
    return hashlib.blake2b(clip._replace(path=of_file).key.encode(), digest_size=16).hexdigest()
