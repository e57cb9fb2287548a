"""The text subtitles inside a video file. Those that are pictures, as on a DVD, are passed over."""

from __future__ import annotations

import re
from typing import Any

from freezeframe.core.cues import Cue
from freezeframe.media.containers import inspect_file, opened

_ASS_FIELDS_BEFORE_TEXT = 8
_ASS_OVERRIDES = re.compile(r"\{[^{}]*\}")
_TEXT_CODECS = ("mov_text", "subrip", "srt", "webvtt", "text", "ass", "ssa")


def read_subtitle_tracks(path: str) -> list[list[Cue]]:
    """Their text may still hold tags. A file that has none is only opened, and not read through."""
    with opened(path, inspect_file(path)) as container:
        streams = [one for one in container.streams.subtitles if getattr(one.codec_context, "name", "") in _TEXT_CODECS]
        if not streams or not container.streams.video:
            return []
        video = container.streams.video[0]
        origin = float((video.start_time or 0) * video.time_base)
        tracks: dict[int, list[Cue]] = {stream.index: [] for stream in streams}
        for packet in container.demux(streams):
            if packet.size and packet.pts is not None:
                start = max(0.0, float(packet.pts * packet.time_base) - origin)
                end = start + float((packet.duration or 0) * packet.time_base)
                tracks[packet.stream.index].append(Cue(start, end, _text_of(packet)))
        return list(tracks.values())


def _text_of(packet: Any) -> str:
    codec, data = packet.stream.codec_context.name, bytes(packet)
    if codec == "mov_text":  # Its length comes first, and styles follow.
        data = data[2 : 2 + int.from_bytes(data[:2], "big")]
    text = data.decode("utf-16" if data.startswith(b"\xfe\xff") else "utf-8", "replace")
    if codec not in ("ass", "ssa"):
        return text
    text = text.split(",", _ASS_FIELDS_BEFORE_TEXT)[-1]
    is_drawing = re.search(r"\{[^{}]*\\p[1-9]", text)
    return (
        "" if is_drawing else _ASS_OVERRIDES.sub("", text).replace("\\N", "\n").replace("\\n", "\n").replace("\\h", " ")
    )
