"""A video's subtitles: files beside it, and its own tracks."""

from __future__ import annotations

import html
import re
from functools import lru_cache
from typing import Iterable, NamedTuple

from freezeframe.core import limits
from freezeframe.core.console import logger
from freezeframe.core.cues import Cue
from freezeframe.core.errors import DataError, first_line
from freezeframe.core.remote.paths import as_path, entries_in
from freezeframe.core.remote.urls import is_url
from freezeframe.core.suffixes import VIDEO_SUFFIXES
from freezeframe.core.tars import Member
from freezeframe.core.text import encoding_of
from freezeframe.media.reading import Reader

_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
_MOST_SUFFIXES = 4  # As in `talk.mp4.en.forced.srt`.
# A player's markup, such as `<i>`, `<c.yellow>` or `{\an8}`, and WebVTT's times within a cue. `List<T>` is neither.
_TAG = re.compile(r"(?i)</?(?:[bciusv]|br|font|lang|rt|ruby|span)(?:[ ./][^<>\n]*)?>|\{\\[^{}]*\}|<[\d:.]+>")
_TIME = r"[ \t]*((?:\d+:)?\d+:\d+(?:[.,]\d+)?)[ \t]*"
_TIMES = re.compile(rf"(?m)^{_TIME}-->{_TIME}(?:[ \t].*)?$")
_BROKEN_TIMES = re.compile(r"(?m)^[ \t]*(?:\S*\d:\d\S*[ \t]*-->|\S*[ \t]*-->[ \t]*\d+:\d)")
_NEXT_NUMBER = re.compile(r"\n[ \t]*\n\s*\d+\s*$")
_COMMAS_BEFORE_ASS_TEXT = 9
_ROLLING_GAP_SECONDS = 0.1


class Sidecars:
    """Finds the subtitle files of videos, and lists each folder once."""

    def __init__(self) -> None:
        self._by_video = lru_cache(maxsize=1024)(_by_video)

    def of(self, video: str) -> list[str]:
        folder, _, name = video.rpartition("/")
        return [] if Member.of(video) else [f"{folder}/{file}" for file in self._by_video(folder).get(name, [])]


def _by_video(folder: str) -> dict[str, list[str]]:
    """A file belongs to the videos with the longest start of its name: `a.1.srt` to `a.1.mp4`, and not to `a.mp4`."""
    names: list[str] = []
    try:
        names = sorted(name for name, is_folder in entries_in(folder) if not (is_folder or name.startswith(".")))
    except OSError as error:
        if not is_url(folder):  # A web server need not list its folders.
            logger.warning(f"no subtitle files are read in {folder}, which cannot be listed: {error.strerror}.")
    subtitles = [name for name in names if name.lower().endswith(_SUFFIXES)]
    if not subtitles:
        return {}
    videos: dict[str, list[str]] = {}
    for name in (name for name in names if name.lower().endswith(VIDEO_SUFFIXES)):
        for spelling in (name, name.rpartition(".")[0]):
            videos.setdefault(spelling.casefold(), []).append(name)
    found: dict[str, list[str]] = {}
    for name in subtitles:
        starts = (name.casefold().rsplit(".", count)[0] for count in range(1, _MOST_SUFFIXES + 1))
        for video in next((videos[start] for start in starts if start in videos), []):
            found.setdefault(video, []).append(name)
    return found


class Subtitles(NamedTuple):
    tracks: list[list[Cue]]  # Each comes once.
    faults: dict[str, str]  # By file. One that is faulty costs the video none of its other subtitles.


def subtitles_of(video: str, sidecars: Sidecars, reader: Reader, encoding: str | None) -> Subtitles:
    tracks, faults = list(map(cleaned, reader.subtitle_tracks(video))), {}
    for file in sidecars.of(video):
        try:
            tracks.append(read_subtitle_file(file, encoding))
        except DataError as error:
            faults[file] = str(error)
    return Subtitles(list(map(list, dict.fromkeys(map(tuple, tracks)))), faults)


def read_subtitle_file(file: str, encoding: str | None = None) -> list[Cue]:
    """Its content says what format it has. Raises DataError for a file that cannot be read whole."""
    path = as_path(file)
    try:
        if path.stat().st_size > limits.SUBTITLE_BYTES:
            raise DataError(f"{path} is larger than {limits.SUBTITLE_BYTES >> 20} MiB, the limit for subtitles.")
        text = path.read_text(encoding=encoding_of(path, encoding))
        return cleaned(_ass_cues(text) if re.search(r"(?m)^\[Script Info\]", text) else _srt_or_vtt_cues(text))
    except DataError:
        raise
    except (OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read: {first_line(error)}.") from None


def _ass_cues(text: str) -> list[Cue]:
    import pysubs2

    if any(line.count(",") < _COMMAS_BEFORE_ASS_TEXT for line in re.findall(r"(?m)^Dialogue:.*", text)):
        raise ValueError("a Dialogue line lacks some of its ten fields")
    events = pysubs2.SSAFile.from_string(text, format_="ass").events
    shown = (event for event in events if not (event.is_comment or event.is_drawing))
    return [Cue(event.start / 1000, event.end / 1000, event.plaintext) for event in shown]


def _srt_or_vtt_cues(text: str) -> list[Cue]:
    """pysubs2 would lose a last line that is a number, text in braces, and cues that mention two times."""
    head, *parts = _TIMES.split(text)
    is_vtt = head.lstrip().startswith("WEBVTT")
    if broken := _BROKEN_TIMES.search("\n".join([head, *parts[2::3]])):
        raise ValueError(f"the times of the cue '{broken[0].strip():.40}' are not understood")
    if head.strip() and not (parts or is_vtt):
        raise ValueError("it is not SRT, WebVTT or ASS")
    # After a cue's text come comments and the next cue's name, or its number.
    texts = (body.partition("\n\n")[0] if is_vtt else _NEXT_NUMBER.sub("", body) for body in parts[2::3])
    return list(map(Cue, map(_seconds, parts[0::3]), map(_seconds, parts[1::3]), texts))


def _seconds(time: str) -> float:
    parts = time.replace(",", ".").split(":")
    return round(sum(float(part) * 60**place for place, part in enumerate(reversed(parts))), 3)


def cleaned(cues: Iterable[Cue]) -> list[Cue]:
    """One track in order of time, as plain lines, each of which comes once.

    In rolling captions, as YouTube makes them, a cue begins with the lines that the one before it ended with.
    """
    kept: list[Cue] = []
    before: list[str] = []
    end_before = 0.0
    for start, end, text in sorted(cues):
        lines = [" ".join(line.split()) for line in html.unescape(_TAG.sub("", text)).splitlines() if line.strip()]
        follows = start - end_before <= _ROLLING_GAP_SECONDS
        counts = (count for count in range(len(lines), 0, -1) if lines[:count] == before[-count:])
        repeated = next(counts, 0) if follows else 0
        if lines[repeated:]:
            kept.append(Cue(start, max(start, end), " ".join(lines[repeated:])))
        elif lines:
            kept[-1] = kept[-1]._replace(end=max(end, kept[-1].end))
        before, end_before = lines or before, end
    return kept
