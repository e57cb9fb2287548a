"""Segments as an editor's timeline, which points at the original files."""

from __future__ import annotations

import math
import os
import re
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple, Sequence
from urllib.parse import quote_from_bytes
from xml.etree import ElementTree

from freezeframe.core import limits
from freezeframe.core.console import printable
from freezeframe.core.errors import ConfigError, StorageError, some_of
from freezeframe.core.plugins import require
from freezeframe.media.reading import Reader
from freezeframe.media.streams import StreamFacts
from freezeframe.search.segments import Segment

FORMATS = ("otio", "fcpxml", "edl")
_NAME = "freezeframe"
_ROUNDING_SECONDS = Fraction(1, 1000)  # A hit's times are rounded to it, so they may lie just beside a frame's start.


class _Clip(NamedTuple):
    """Frames are counted by the file's timecode, as editors count them."""

    name: str
    url: str
    facts: StreamFacts
    file_frames: range
    frames: range


def require_format(form: str) -> None:
    if form not in FORMATS:
        raise ConfigError(f"A timeline's format is one of {', '.join(FORMATS)}, not {form!r:.40}.")
    require("opentimelineio", "A timeline", extra="timeline")
    require("otio_cmx3600_adapter", "A timeline", extra="timeline")


def require_target(path: Path) -> str:
    """Returns its format."""
    form = path.suffix.lower().lstrip(".")
    require_format(form)
    if os.path.lexists(path):
        raise StorageError(f"{path} exists, and the timeline would replace it. Choose another path.")
    return form


def timeline_text(segments: Sequence[Segment], form: str, reader: Reader, relative_to: Path | None = None) -> str:
    """The segments one after another, each with every frame that it touches."""
    require_format(form)
    if not 0 < len(segments) <= limits.TIMELINE_CLIPS:
        raise ConfigError(f"A timeline takes from 1 to {limits.TIMELINE_CLIPS} hits, not {len(segments):,}.")
    one_of_each_file = {segment.path: segment for segment in segments}
    facts = {path: _facts_of(segment, reader) for path, segment in one_of_each_file.items()}
    clips = [_clip_of(segment, facts[segment.path], relative_to) for segment in segments]
    return {"otio": _as_otio, "fcpxml": _as_fcpxml, "edl": _as_edl}[form](clips)


def _facts_of(segment: Segment, reader: Reader) -> StreamFacts:
    facts = reader.stream_facts(str(segment.path)) if segment.is_local_file and not segment.is_picture else None
    if facts is None:
        raise ConfigError(f"An editor needs video files on a disk, and {segment.path.name} is not one.")
    return facts


def _clip_of(segment: Segment, facts: StreamFacts, relative_to: Path | None) -> _Clip:
    import opentimelineio as otio

    try:
        origin = otio.opentime.from_timecode(facts.timecode, float(facts.rate)).to_frames() if facts.timecode else 0
    except ValueError:  # SMPTE has no timecode at its rate.
        origin = 0
    count = max(1, round(facts.seconds * facts.rate))
    first = min(math.floor((Fraction(segment.start) + _ROUNDING_SECONDS) * facts.rate), count - 1)
    end = min(max(math.ceil((Fraction(segment.end) - _ROUNDING_SECONDS) * facts.rate), first + 1), count)
    url = quote_from_bytes(bytes(segment.path.relative_to(relative_to))) if relative_to else segment.path.as_uri()
    name = " ".join(printable(segment.path.name).split())
    return _Clip(name, url, facts, range(origin, origin + count), range(origin + first, origin + end))


def _timeline(clips: Sequence[_Clip]) -> Any:
    import opentimelineio as otio

    def span(frames: range, rate: Fraction) -> Any:
        start, length = (otio.opentime.RationalTime(value, float(rate)) for value in (frames.start, len(frames)))
        return otio.opentime.TimeRange(start, length)

    video, audio = otio.schema.Track("V1", kind="Video"), otio.schema.Track("A1", kind="Audio")
    for clip in clips:
        used = span(clip.frames, clip.facts.rate)
        reference = otio.schema.ExternalReference(clip.url, span(clip.file_frames, clip.facts.rate))
        video.append(otio.schema.Clip(clip.name, reference, used))
        audio.append(video[-1].deepcopy() if clip.facts.audio_codec else otio.schema.Gap(duration=used.duration))
    return otio.schema.Timeline(_NAME, [video, audio])


def _as_otio(clips: Sequence[_Clip]) -> str:
    return _timeline(clips).to_json_string()


def _as_edl(clips: Sequence[_Clip]) -> str:
    import opentimelineio as otio

    rates = sorted({clip.facts.rate for clip in clips})
    if len(rates) > 1 or not otio.opentime.RationalTime.is_smpte_timecode_rate(float(rates[0])):
        have = some_of(f"{float(rate):.5g}" for rate in rates)
        raise ConfigError(f"An EDL has one of timecode's frame rates, and these files have {have}. Use otio or fcpxml.")
    drops_frames = any(";" in clip.facts.timecode for clip in clips)
    # The adapter drops frames whenever the rate allows it. Labels that drop none are those of the whole rate.
    rate = rates[0] if drops_frames else Fraction(round(rates[0]))
    timeline = _timeline([clip._replace(facts=clip.facts._replace(rate=rate)) for clip in clips])
    text = otio.adapters.write_to_string(timeline, "cmx_3600", rate=float(rate), style="nucoda")
    # It writes neither how frames are counted, nor that an event has sound.
    channels = iter("AA/V" if clip.facts.audio_codec else "V   " for clip in clips)
    text = re.sub(r"(?m)^(\d{3}  .{8} )V   ", lambda event: event[1] + next(channels), text)
    return text.replace("\n", f"\nFCM: {'' if drops_frames else 'NON-'}DROP FRAME\n", 1)


def _as_fcpxml(clips: Sequence[_Clip]) -> str:
    """OpenTimelineIO's adapter takes 23.976 frames a second for 23, so it is not used for this."""
    root = ElementTree.Element("fcpxml", version="1.8")
    resources = ElementTree.SubElement(root, "resources")
    project = ElementTree.SubElement(ElementTree.SubElement(root, "event", name=_NAME), "project", name=_NAME)
    sequence = ElementTree.SubElement(project, "sequence", format="f0")
    spine = ElementTree.SubElement(sequence, "spine")
    numbers: dict[str, int] = {}
    rate, offset = clips[0].facts.rate, 0
    for clip in clips:
        if clip.url not in numbers:
            numbers[clip.url] = len(numbers)
            _add_asset(resources, clip, numbers[clip.url])
        # Cuts lie on the sequence's own frames, which are those of its first clip.
        length = max(1, math.floor(len(clip.frames) * rate / clip.facts.rate))
        times = {"offset": offset / rate, "start": clip.frames.start / clip.facts.rate, "duration": length / rate}
        ElementTree.SubElement(spine, "asset-clip", _in_seconds(times), name=clip.name, ref=f"a{numbers[clip.url]}")
        offset += length
    sequence.attrib.update(_in_seconds({"duration": offset / rate}))
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<!DOCTYPE fcpxml>\n{ElementTree.tostring(root, "unicode")}\n'


def _add_asset(resources: ElementTree.Element, clip: _Clip, number: int) -> None:
    facts = clip.facts
    size = {"width": str(facts.width), "height": str(facts.height)}
    ElementTree.SubElement(resources, "format", _in_seconds({"frameDuration": 1 / facts.rate}), id=f"f{number}", **size)
    about = {"id": f"a{number}", "name": clip.name, "src": clip.url, "format": f"f{number}", "hasVideo": "1"}
    times = {"start": clip.file_frames.start / facts.rate, "duration": len(clip.file_frames) / facts.rate}
    sound = {"hasAudio": "1" if facts.audio_codec else "0"}
    ElementTree.SubElement(resources, "asset", {**about, **_in_seconds(times), **sound})


def _in_seconds(times: dict[str, Fraction]) -> dict[str, str]:
    return {name: f"{time}s" for name, time in times.items()}
