"""Decoding in the current process. Run as a module, it is the child that `Reader` talks to."""

from __future__ import annotations

import json
import os
import re
import select
import signal
import sys
from contextlib import closing, contextmanager, suppress
from datetime import date, datetime, timezone
from typing import Any, BinaryIO, Callable, Iterator, Sequence

import numpy as np

from freezeframe.core.errors import MediaError, MediaErrorKind, first_line
from freezeframe.core.fingerprints import file_state
from freezeframe.core.host import ignore_signals
from freezeframe.media.audio import read_audio
from freezeframe.media.containers import inspect_file
from freezeframe.media.frames import has_picture_suffix, is_picture
from freezeframe.media.geometry import Sides
from freezeframe.media.packets import media_errors, open_container
from freezeframe.media.pictures import Animation, exif_of, read_picture
from freezeframe.media.pyav_reader import Video
from freezeframe.media.reading import IDLE_DECODER_SECONDS
from freezeframe.media.writing import write_clip

_SECONDS_HELD_OPEN = 2.0  # An open file would keep its drive from being unmounted.


class _LatestVideo:
    """Indexing asks for one video many times in a row, and opening it may take time in proportion to its length."""

    def __init__(self) -> None:
        self._video: Video | Animation | None = None
        self._state = ""

    @contextmanager
    def open(self, path: str) -> Iterator[Video | Animation]:
        state = file_state(path)
        video, self._video = self._video, None
        if video is None or (video.path, self._state) != (path, state):
            if video is not None:
                video.close()
            video = Animation(path) if has_picture_suffix(path) else Video(path)
        try:
            yield video
        except BaseException:
            video.close()
            raise
        self._video, self._state = video, state

    def close(self) -> None:
        if self._video is not None:
            self._video.close()


_latest = _LatestVideo()


def decode(path: str, positions: Sequence[float], sides: Sides = (None,), reader: str = "pyav") -> list[np.ndarray]:
    """For each short side, upright uint8 (len(positions), H, W, 3); a picture is repeated."""
    if is_picture(path):
        return [np.repeat(read_picture(path, side)[None], len(positions), axis=0) for side in sides]
    with _latest.open(path) as video:
        if reader == "decord" and isinstance(video, Video):
            from freezeframe.media import decord_reader

            if decord_reader.shows_rightly(video):
                return [decord_reader.read_video(video, positions, side) for side in sides]  # It scales as it decodes.
        rising = sorted(set(positions))
        frames = dict(zip(rising, list(video.frames(rising, sides))))
    return [np.stack([frames[position][side] for position in positions]) for side in range(len(sides))]


def decode_audio(path: str, seconds: float) -> np.ndarray:
    """float32 (n,), in mono at 16 kHz; empty if there is nothing to hear."""
    if has_picture_suffix(path):
        inspect_file(path)
        return np.empty(0, np.float32)
    return read_audio(path, seconds)


def duration(path: str) -> float:
    with _latest.open(path) as video:
        return video.seconds


def is_plain(path: str) -> bool:
    with _latest.open(path) as video:
        return isinstance(video, Video) and video.is_plain


def clip(path: str, start: float, end: float, out: str, preview: bool) -> None:
    with _latest.open(path) as video:
        write_clip(video, start, end, out, preview)


def serve() -> None:
    """Answers each line of JSON arguments with a line of JSON, then the arrays it announces."""
    tasks: dict[str, Callable[..., Any]] = {
        "frames": decode,
        "sound": decode_audio,
        "duration": duration,
        "date": recording_date,
        "is_plain": is_plain,
        "clip": clip,
    }
    ignore_signals()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code may print.
    _reply(replies, {})
    while True:
        if not _is_asked_within(_SECONDS_HELD_OPEN):
            _latest.close()
            if not _is_asked_within(IDLE_DECODER_SECONDS):
                return
        line = sys.stdin.buffer.readline()
        if not line:
            return
        request = json.loads(line)
        # The default action ends a hung decoder even if its parent was killed meanwhile.
        signal.alarm(int(request.pop("deadline")) + 5)
        try:
            found = tasks[request.pop("task")](**request)
        except MediaError as error:
            _reply(replies, {"reason": error.reason, "kind": error.kind})
        except Exception as error:
            reason = f"the decoder failed ({type(error).__name__}: {first_line(error)})"
            _reply(replies, {"reason": reason, "kind": MediaErrorKind.CRASHED})
        else:
            if isinstance(found, (list, np.ndarray)):
                arrays = found if isinstance(found, list) else [found]
                _reply(replies, {"arrays": [(array.shape, array.dtype.name) for array in arrays]}, arrays)
            else:
                _reply(replies, {"value": found})
        signal.alarm(0)


def _is_asked_within(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _reply(replies: BinaryIO, message: dict[str, Any], arrays: Sequence[np.ndarray] = ()) -> None:
    replies.write(json.dumps(message).encode() + b"\n")
    replies.writelines(np.ascontiguousarray(array).data for array in arrays)
    replies.flush()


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


if __name__ == "__main__":
    serve()
