"""Decoding in the current process. Run as a module, it is the child process that serves a `Reader`."""

from __future__ import annotations

import os
import pickle
import re
import select
import signal
import sys
from contextlib import contextmanager, suppress
from datetime import date, datetime, timezone
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Iterator, Sequence

import numpy as np

from freezeframe.core.archives import Member
from freezeframe.core.cues import Cue
from freezeframe.core.errors import MediaError, MediaErrorKind, first_line
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import native_path
from freezeframe.core.signals import ignore_signals
from freezeframe.core.states import Relay, relays
from freezeframe.media.containers import inspect_file, opened
from freezeframe.media.display import display_size
from freezeframe.media.frames import FrameTimes, ShortSides, has_picture_suffix, holds_frames, is_picture
from freezeframe.media.pictures import Animation, read_exif_date, read_frame_sequence, read_picture
from freezeframe.media.pyav_reader import Video, read_audio
from freezeframe.media.reading import IDLE_DECODER_SECONDS, BlockRequest
from freezeframe.media.streams import StreamFacts
from freezeframe.media.subtitle_tracks import read_subtitle_tracks
from freezeframe.media.writing import transcode_clip

_KEEP_OPEN_SECONDS = 2.0  # A file that stayed open for longer would keep its drive from being unmounted.
_REMEMBERED_VIDEOS = 64
_FIRST_PLAUSIBLE_YEAR = 1971  # A camera whose clock was never set counts from 1904 or 1970.


class _VideoCache:
    """Keeps the last video open, and what is known of the ones before it.

    Opening a video may take a full scan, which its many windows or shuffled segments must not each repeat.
    """

    def __init__(self) -> None:
        self._videos: dict[tuple[str, str, bool], Video | Animation] = {}  # The latest is last.

    @contextmanager
    def open(self, path: str, skip_loop_filter: bool = False) -> Iterator[Video | Animation]:
        key = (path, file_state(path), skip_loop_filter)
        if key != next(reversed(self._videos), None):
            self.close()
        video = self._videos.pop(key, None)
        if video is None:
            video = Animation(path) if has_picture_suffix(path) else Video(path, skip_loop_filter)
        try:
            yield video
        except BaseException:
            video.close()  # It is forgotten too, since an error may have left it in any state.
            raise
        self._videos[key] = video
        if len(self._videos) > _REMEMBERED_VIDEOS:
            del self._videos[next(iter(self._videos))]

    def close(self) -> None:
        if self._videos:
            self._videos[next(reversed(self._videos))].close()


_cache = _VideoCache()


def decode(
    path: str,
    positions: Sequence[float],
    sides: ShortSides,
    reader: str = "pyav",
    keyframe_seconds: float | None = None,
    skip_loop_filter: bool = False,
    earliest: float = 0.0,
) -> list[np.ndarray]:
    """Upright uint8 (len(positions), H, W, 3) for each short side. A still image is repeated.

    The later arguments are the fields of `Shortcuts`, and the position at which the clip starts in its file.
    """
    if holds_frames(path):
        return [read_frame_sequence(path, positions, side) for side in sides]
    if is_picture(path):
        return [np.repeat(read_picture(path, side)[None], len(positions), axis=0) for side in sides]
    with _cache.open(path, skip_loop_filter) as video:
        if keyframe_seconds is not None and isinstance(video, Video):
            positions = video.near_keyframes(positions, keyframe_seconds, earliest)
        # decord mishandles cover art, timestamp discontinuities, mirroring, crops and HDR, so PyAV reads those files.
        # It also cannot open a shard's member, or a long video that is fetched block by block.
        is_for_decord = reader == "decord" and Member.of(path) is None and path not in relays
        if is_for_decord and isinstance(video, Video) and video.has_one_timeline and video.converter.only_rotates:
            return [_decode_with_decord(video, positions, side) for side in sides]
        ascending = sorted(set(positions))
        frames = dict(zip(ascending, list(video.frames(ascending, sides))))
    return [np.stack([frames[position][side] for position in positions]) for side in range(len(sides))]


def _decode_with_decord(video: Video, positions: Sequence[float], short_side: int | None) -> np.ndarray:
    """Upright uint8 (len(positions), H, W, 3), with exactly the pixels that the original Frozen in Time reads."""
    import decord

    # PyAV has opened the file first. It refuses playlists, which decord would follow, and tells the size to decode at.
    converter = video.converter
    width, height = display_size(converter.crop.width, converter.crop.height, converter.pixel_aspect, short_side)
    if converter.orientation.transpose:
        width, height = height, width
    try:
        with native_path(Path(video.path)) as name:
            reader = decord.VideoReader(name, width=width, height=height, num_threads=1)
        times = np.sort(reader.get_frame_timestamp(range(len(reader)))[:, 0])
        if not np.all(np.diff(times) > 0):
            times = np.arange(len(reader))
        return reader.get_batch(FrameTimes(times.tolist()).indices_at(positions)).asnumpy()
    except (decord.DECORDError, RuntimeError, IndexError):
        # PyAV has just decoded a frame of it, so the file must not be recorded as corrupt.
        raise MediaError(video.path, "decord cannot decode it; try data.reader=pyav", MediaErrorKind.CRASHED) from None


def decode_audio(path: str, seconds: float, start: float | None = None) -> np.ndarray:
    """float32 (n,), in mono at 16 kHz. It is empty for a file that is silent or has no audio."""
    if holds_frames(path):
        return np.empty(0, np.float32)
    if has_picture_suffix(path):
        inspect_file(path)
        return np.empty(0, np.float32)
    if start is None:
        return read_audio(path, seconds)
    with _cache.open(path) as video:
        return video.read_mono(start, seconds) if isinstance(video, Video) else np.empty(0, np.float32)


def duration(path: str, skip_loop_filter: bool = False) -> float:
    """`skip_loop_filter` opens the file as the next `decode` will want it."""
    if holds_frames(path):
        raise MediaError(path, "it is a sequence of pictures, which has no frame rate, and so no start and end times")
    with _cache.open(path, skip_loop_filter) as video:
        return video.seconds


def stream_facts(path: str) -> StreamFacts | None:
    with _cache.open(path) as video:
        return video.facts if isinstance(video, Video) else None


def subtitle_tracks(path: str) -> list[list[Cue]]:
    return [] if holds_frames(path) else read_subtitle_tracks(path)


def transcode(path: str, start: float, end: float, out: str, preview: bool) -> None:
    with _cache.open(path) as video:
        transcode_clip(video, start, end, out, preview)


def recording_date(path: str) -> str:
    """As YYYY-MM-DD; empty if the file's metadata has none."""
    if has_picture_suffix(path):
        text = read_exif_date(path)
    else:
        with opened(path, inspect_file(path)) as container:
            tags = container.metadata
            # Apple's tag is preferred because it is in the time zone of the recording. The other is in UTC.
            text = tags.get("com.apple.quicktime.creationdate") or tags.get("creation_time")
    with suppress(ValueError, TypeError, OverflowError):
        year, month, day, *time_of_day = map(int, re.findall(r"\d+", text)[:6])
        if year >= _FIRST_PLAUSIBLE_YEAR and text.endswith("Z"):
            hour, minute, second = time_of_day
            return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).astimezone().date().isoformat()
        if year >= _FIRST_PLAUSIBLE_YEAR:
            return date(year, month, day).isoformat()
    return ""


def serve() -> None:
    """Answers each request, which names a function of this module, with its result or with a MediaError."""
    ignore_signals()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything that native code prints goes to stderr, where it cannot corrupt a reply.
    _reply(replies, None)  # This tells the parent that the process has started.
    while _request_arrives():
        task, arguments, deadline, remote_status = pickle.load(sys.stdin.buffer)
        relays.clear()
        if remote_status is not None:
            relays[arguments["path"]] = Relay(remote_status, partial(_ask_for_block, replies))
        # SIGALRM's default action ends a hung decoder even if its parent was killed meanwhile.
        signal.alarm(int(deadline) + 5)
        try:
            _reply(replies, globals()[task](**arguments))
        except MediaError as error:
            _reply(replies, error)
        except Exception as error:
            reason = f"the decoder failed ({type(error).__name__}: {first_line(error)})"
            _reply(replies, MediaError(arguments["path"], reason, MediaErrorKind.CRASHED))
        signal.alarm(0)


def _ask_for_block(replies: BinaryIO, position: int, wanted: int) -> tuple[int, bytes]:
    seconds_left = signal.alarm(0)
    _reply(replies, BlockRequest(position))
    try:
        return pickle.load(sys.stdin.buffer)
    finally:
        signal.alarm(seconds_left)


def _request_arrives() -> bool:
    """False once the parent has gone, or has asked nothing for long."""
    for timeout in (_KEEP_OPEN_SECONDS, IDLE_DECODER_SECONDS):
        if select.select([sys.stdin], [], [], timeout)[0]:
            return bool(sys.stdin.buffer.peek(1))  # type: ignore[union-attr]
        _cache.close()
    return False


def _reply(replies: BinaryIO, value: Any) -> None:
    pickle.dump(value, replies, protocol=5)  # This protocol moves arrays without copying them.
    replies.flush()


if __name__ == "__main__":
    serve()
