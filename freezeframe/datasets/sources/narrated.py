"""Videos without captions, whose subtitles or transcripts stand in for them, as in HowTo100M (Miech et al., 2019)."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from freezeframe.core import limits
from freezeframe.core.clips import ClipRef
from freezeframe.core.cues import Cue
from freezeframe.core.errors import DataError, MediaError
from freezeframe.core.fingerprints import content_fingerprint, file_state
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.core.remote.paths import as_path, user_path, walk
from freezeframe.core.suffixes import VIDEO_SUFFIXES
from freezeframe.core.text import read_json
from freezeframe.datasets.catalogue import MODEL_LABELLED, Catalogue
from freezeframe.datasets.library import files_under
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import left_out
from freezeframe.media.reading import Reader
from freezeframe.media.subtitles import Sidecars, subtitles_of
from freezeframe.storage.cues import INDEX_MANIFEST, SPEECH, SUBTITLES, is_index_folder, keys_with_subtitles, tracks_in
from freezeframe.storage.listing import read_listing

# A single cue is often half a sentence, and what it speaks of is shown a little before or after it.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 4.0, 15.0
_LONGEST_PAUSE_SECONDS = 2.0
_MOST_WORDS = 40  # Text backbones take about 64 tokens.
# Sounds such as `[Music]` or `(laughs)`, lyrics, and what marks or names a new speaker.
_SOUND = r"\[[^\[\]]*\]|[(（][^()（）]*[)）]|[♪♫][^♪♫]*[♪♫]?"  # noqa: RUF001
_NOT_SPEECH = re.compile(_SOUND + r"|>>|(?<!\S)-(?= )|^-|\b[A-Z]{2,}(?: \d)?:(?= )")
_SENTENCE_END = re.compile(r"[.!?…。！？][\"'”’)]*$")  # noqa: RUF001
_VIDEOS_PROBED = 8  # For tracks of their own, to tell what a folder is.


class _Narration(NamedTuple):
    path: str
    signal: str
    segments: list[Cue]
    faults: list[str]


def segments_of(cues: Sequence[Cue], duration: float) -> list[Cue]:
    """A track's cues, joined into sentences of a useful length, within a video of that duration."""
    joined: list[Cue] = []
    for cue in (part for whole in cues for part in _spoken_parts(whole) if part.start < duration):
        if joined and _goes_on(joined[-1], cue):
            joined[-1] = Cue(joined[-1].start, max(joined[-1].end, cue.end), f"{joined[-1].text} {cue.text}")
        else:
            joined.append(cue)
    return [_fitted(segment, duration) for segment in joined]


def _spoken_parts(cue: Cue) -> Iterator[Cue]:
    """One that is too long is divided evenly, as far as it has spaces."""
    words = _NOT_SPEECH.sub(" ", cue.text).split()
    if not any(map(str.isalpha, "".join(words))):
        return
    seconds = cue.end - cue.start
    count = min(len(words), math.ceil(max(seconds / _LONGEST_SECONDS, len(words) / _MOST_WORDS)))
    for part in range(count):
        own = words[part * len(words) // count : (part + 1) * len(words) // count]
        yield Cue(cue.start + seconds * part / count, cue.start + seconds * (part + 1) / count, " ".join(own))


def _goes_on(segment: Cue, cue: Cue) -> bool:
    is_whole = segment.end - segment.start >= _SHORTEST_SECONDS and _SENTENCE_END.search(segment.text)
    is_near = cue.start - segment.end <= _LONGEST_PAUSE_SECONDS and cue.end - segment.start <= _LONGEST_SECONDS
    return not is_whole and is_near and len(f"{segment.text} {cue.text}".split()) <= _MOST_WORDS


def _fitted(segment: Cue, duration: float) -> Cue:
    """Of an allowed length around its middle, unless the video is shorter."""
    end = min(segment.end, duration)
    length = min(max(end - segment.start, _SHORTEST_SECONDS), _LONGEST_SECONDS, duration)
    start = min(max(0.0, (segment.start + end - length) / 2), duration - length)
    end = start + length
    return Cue(round(start, 3), round(end, 3), segment.text[: limits.CAPTION_CHARACTERS])


def _is_narrated(root: Path) -> bool:
    if is_index_folder(root):
        return True
    videos = (f"{folder}/{name}" for folder, _, names in walk(root) for name in names if _is_video(name))
    sidecars, first = Sidecars(), list(islice(videos, _VIDEOS_PROBED))
    return any(map(sidecars.of, first)) or any(map(_has_tracks, first)) or any(map(sidecars.of, videos))


def _is_video(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES)


def _has_tracks(video: str) -> bool:
    with suppress(MediaError):
        return any(Reader().subtitle_tracks(video))
    return False


@register_dataset("narrated", detect=_is_narrated, options=["encoding"])
def open_narrated(source: Source, split: Split) -> Catalogue | None:
    """A folder of videos with subtitles, or an index. All of it is the training split."""
    if split != "train":
        return None
    root, name = user_path(source.path).resolve(), f"{source.path} (model-labelled)"
    is_index = is_index_folder(root)
    videos = list(_in_index(root) if is_index else _in_folder(root, source.encoding))
    lost = left_out(name, "file(s) cannot be used", [fault for video in videos for fault in video.faults])
    rows = [
        (escape_name(ClipRef(video.path, start, end).key), text, video.signal)
        for video in videos
        for start, end, text in dict.fromkeys(video.segments)
    ]
    if lost and not rows:
        raise DataError(f"{source.path} has nothing to train on: {lost[0].reason}.")
    if not rows:
        raise DataError(
            f"No video of {source.path} has subtitles or a transcript. Index them with "
            "'index.signals=[vision,subtitles,speech]', and name the index."
        )
    keys, captions, signals = map(list, zip(*rows))
    return replace(Catalogue.from_rows(name, keys, captions, columns={MODEL_LABELLED: signals}), lost=lost)


def _in_folder(root: Path, encoding: str | None) -> Iterator[_Narration]:
    reader, sidecars = Reader(), Sidecars()

    def narration_of(path: str) -> _Narration:
        try:
            tracks, faults = subtitles_of(path, sidecars, reader, encoding)
            return _Narration(path, SUBTITLES, _all_segments(path, tracks, reader), list(faults.values()))
        except MediaError as error:
            return _Narration(path, SUBTITLES, [], [str(error)])

    videos = list(filter(_is_video, files_under(root, strict=False).paths.values()))
    return map_over_files(narration_of, videos, "reading subtitles")


def _in_index(index: Path) -> Iterator[_Narration]:
    manifest, listing, reader = read_json(index / INDEX_MANIFEST), read_listing(index) or {}, Reader()
    if not (isinstance(manifest, dict) and manifest.get("complete") and "library" in manifest):
        raise DataError(f"{index} is not a finished index. Let `freezeframe index` run to its end.")
    signals = [signal for signal in (SUBTITLES, SPEECH) if signal in (manifest.get("signals") or ())]
    subtitled = keys_with_subtitles(index) if SUBTITLES in signals else set()
    spoken: dict[str, tuple[str, list[list[Cue]]]] = {}
    for signal in signals:  # A transcript replaces subtitles that are too few to stand in for it.
        found = tracks_in(index, signal).items()
        spoken.update({key: (signal, own) for key, own in found if signal == SUBTITLES or key not in subtitled})
    library = as_path(manifest["library"])
    key_of = {str(library / unescape_name(key)): key for key, file in listing.items() if file.state and key in spoken}

    def narration_of(path: str) -> _Narration:
        (signal, tracks), listed = spoken[key_of[path]], listing[key_of[path]]
        try:
            if file_state(path) != listed.state and content_fingerprint(path) != listed.fingerprint:
                raise MediaError(path, "it has changed or gone since it was indexed")
            return _Narration(path, signal, _all_segments(path, tracks, reader), [])
        except MediaError as error:
            return _Narration(path, signal, [], [str(error)])

    return map_over_files(narration_of, sorted(key_of), "reading transcripts")


def _all_segments(path: str, tracks: Sequence[Sequence[Cue]], reader: Reader) -> list[Cue]:
    duration = reader.duration(path) if any(tracks) else 0.0
    if any(tracks) and all(cue.start >= duration for track in tracks for cue in track):
        raise MediaError(path, "all its subtitles begin after its end")
    return [segment for track in tracks for segment in segments_of(track, duration)]
