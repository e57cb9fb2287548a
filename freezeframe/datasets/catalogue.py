"""A data set without its pixels: videos, captions, and which belongs to which."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Iterable, Iterator, NamedTuple, Protocol, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core import limits
from freezeframe.core.errors import DataError
from freezeframe.core.paths import distinct_names, unescape_name
from freezeframe.media.frames import MAYBE_ANIMATED_SUFFIXES, PICTURE_SUFFIXES, is_animation

# The rules by which videos are held out and subsampled. A run keeps those that it began with.
SPLIT_VERSION = 2


class ClipRef(NamedTuple):
    """A whole video or picture file, or the segment of a video from `start` to `end` seconds."""

    path: str
    start: float | None = None
    end: float | None = None

    def positions_in_file(self, positions: np.ndarray, duration: float) -> np.ndarray:
        """Converts fractions of this clip's length to fractions of its file's `duration`."""
        if self.start is None or self.end is None:
            return positions
        # Rounding lets overlapping segments find that they share a frame.
        seconds = (self.start + (self.end - self.start) * positions).round(6)
        return seconds / (duration or 1)


class FrameSource(Protocol):
    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """Upright uint8 (len(positions), H, W, 3), or a MediaError."""


@dataclass(frozen=True, eq=False)
class Catalogue:
    """V videos and C captions. Captions name their video, so neither side depends on the other's order."""

    name: str
    paths: pa.Array  # (V,) distinct, as `escape_name` gives them
    captions: pa.Array  # (C,)
    video_of_caption: np.ndarray  # (C,) into `paths`
    # Sets that are not files bring their own frames; source 0 is the file system.
    sources: tuple[FrameSource | None, ...]
    source_of_video: np.ndarray  # (V,) into `sources`

    @classmethod
    def from_rows(cls, name: str, paths: Any, captions: Any, frames: FrameSource | None = None) -> Catalogue:
        """From one path and one caption a row, as lists or Arrow arrays. A path may come many times."""
        (distinct, owners), captions = numbered(strings(paths)), strings(captions)
        if len(owners) != len(captions):
            raise DataError(f"{name} has {len(owners)} paths for {len(captions)} captions.")
        # A character has at least a byte, and bytes are counted without reading them.
        if (pc.max(pc.binary_length(captions)).as_py() or 0) > limits.CAPTION_CHARACTERS:
            row = int(pc.utf8_length(captions).to_numpy().argmax())
            require_caption(captions[row].as_py(), f"{name}: a caption of {distinct[owners[row]]}")
        return cls(name, distinct, captions, owners, (frames,), np.zeros(len(distinct), np.int16))

    @classmethod
    def join(cls, parts: Sequence[Catalogue]) -> Catalogue:
        """One catalogue of all; a file that is in several parts stays one video."""
        if len(parts) == 1:
            return parts[0]
        encoded = pa.concat_arrays([part.paths for part in parts]).dictionary_encode()
        merged = np.split(encoded.indices.to_numpy(), np.cumsum([len(part) for part in parts])[:-1])
        sources: list[FrameSource | None] = []
        source_of_video = np.zeros(len(encoded.dictionary), np.int16)
        for part, rows in zip(parts, merged):
            source_of_video[rows] = part.source_of_video + len(sources)
            sources += part.sources
        return cls(
            " + ".join(part.name for part in parts),
            encoded.dictionary,
            pa.concat_arrays([part.captions for part in parts]),
            np.concatenate([rows[part.video_of_caption] for part, rows in zip(parts, merged)]).astype(np.int64),
            tuple(sources),
            source_of_video,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, video: int) -> str:
        return unescape_name(self.paths[int(video)].as_py())

    def clip(self, video: int) -> ClipRef:
        return ClipRef(self.path(video))

    def caption(self, row: int) -> str:
        return self.captions[int(row)].as_py()

    def source(self, video: int) -> FrameSource | None:
        return self.sources[self.source_of_video[video]]

    def caption_rows(self, video: int) -> np.ndarray:
        order, starts = self.grouping
        return order[starts[video] : starts[video + 1]]

    @cached_property
    def grouping(self) -> tuple[np.ndarray, np.ndarray]:
        """Caption rows sorted by video, and where each video's rows start."""
        counts = np.bincount(self.video_of_caption, minlength=len(self))
        return np.argsort(self.video_of_caption, kind="stable"), np.concatenate([[0], np.cumsum(counts)])

    @cached_property
    def is_picture(self) -> np.ndarray:
        """(V,) bool, true for stills."""
        return self._has_suffix(PICTURE_SUFFIXES) & ~self.is_animation

    @cached_property
    def is_animation(self) -> np.ndarray:
        """(V,) bool. A source that stands in for the files may know them by an `is_animation` of its own."""
        found = self._has_suffix(MAYBE_ANIMATED_SUFFIXES).copy()
        for video in np.flatnonzero(found).tolist():
            found[video] = getattr(self.source(video), "is_animation", is_animation)(self.path(video))
        return found

    def _has_suffix(self, suffixes: Sequence[str]) -> np.ndarray:
        pattern = "\\.(" + "|".join(suffix[1:] for suffix in suffixes) + ")$"
        return pc.match_substring_regex(self.paths, pattern, ignore_case=True).to_numpy(zero_copy_only=False)

    def select(self, keep: np.ndarray) -> Catalogue:
        """The videos where `keep` (V,) is true, with their captions."""
        rows = keep[self.video_of_caption]
        return replace(
            self,
            paths=self.paths.filter(pa.array(keep)),
            captions=self.captions.filter(pa.array(rows)),
            video_of_caption=(np.cumsum(keep) - 1)[self.video_of_caption[rows]],
            source_of_video=self.source_of_video[keep],
        )

    def reading_from(self, source: FrameSource) -> Catalogue:
        """The same videos and captions, with all frames from `source`."""
        return replace(self, sources=(source,), source_of_video=np.zeros(len(self), np.int16))

    def draw(self, count: int, purpose: str, seed: int, version: int = SPLIT_VERSION) -> np.ndarray:
        """(V,) bool, true for a seeded choice of `count` videos.

        Each video's name decides its lot, so sorting a table or adding to it hardly changes the choice.
        """
        names = self._uniform_names() if version == 1 else self.names()
        lots = np.fromiter(_digests(texts_of(names), f"{purpose} {seed}"), np.uint64, len(self))
        chosen = np.zeros(len(self), bool)
        chosen[np.argsort(lots, kind="stable")[:count]] = True
        return chosen

    def fingerprint(self, ordered: bool = True) -> str:
        """Changes with any file name, caption or pairing, but not when the folder moves."""
        pairs = zip(texts_of(self._uniform_names().take(self.video_of_caption)), texts_of(self.captions))
        rows = np.fromiter(_digests(map("\0".join, pairs)), "<u8", len(self.captions))
        return hashlib.sha256((rows if ordered else np.sort(rows)).tobytes()).hexdigest()[:16]

    def names(self) -> pa.Array:
        """(V,) file names, each after as many of its folders as tell it from its namesakes."""
        names = file_names(self.paths)
        if len(numbered(names)[0]) == len(self):
            return names
        return strings(distinct_names(self.paths.to_pylist()))

    def _uniform_names(self) -> pa.Array:
        """(V,) file names; or if any two are the same, all paths below the folder that they share."""
        names = file_names(self.paths)
        if len(numbered(names)[0]) == len(self):
            return names
        shared = os.path.commonprefix(list(pc.min_max(self.paths).as_py().values()))  # noqa: RUF071
        return pc.utf8_slice_codeunits(self.paths, shared.rfind("/") + 1)


def require_caption(text: str, which: str) -> None:
    if len(text) > limits.CAPTION_CHARACTERS:
        raise DataError(f"{which} has {len(text):,} characters, and the limit is {limits.CAPTION_CHARACTERS:,}.")


def _digests(texts: Iterable[str], salt: str = "") -> Iterator[int]:
    for text in texts:
        yield int.from_bytes(hashlib.blake2b(f"{salt}\0{text}".encode(), digest_size=8).digest(), "little")


CHUNK = 4096


def strings(values: Any) -> pa.Array:
    """A list or any Arrow column as one array."""
    if isinstance(values, pa.ChunkedArray):
        values = values.cast(pa.large_string()).combine_chunks()
    if isinstance(values, pa.Array):
        return values.cast(pa.large_string())
    try:
        return pa.array(values, pa.large_string())
    except UnicodeEncodeError as error:
        row = list(values).index(error.object) + 1
        raise DataError(f"Row {row}, {error.object!r:.200}, is not valid Unicode; mend the text.") from None


def texts_of(column: pa.Array) -> Iterator[str]:
    for start in range(0, len(column), CHUNK):
        yield from column[start : start + CHUNK].to_numpy(zero_copy_only=False)


def file_names(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, "^.*/", "")


class TextBuffer:
    """An array that grows in place. Joining chunks at the end would need its memory twice."""

    def __init__(self) -> None:
        self._data, self._offsets = bytearray(), bytearray(8)

    def extend(self, chunk: pa.Array) -> None:
        _, offsets, data = chunk.buffers()
        bounds = np.frombuffer(offsets, np.int64)[chunk.offset : chunk.offset + len(chunk) + 1]
        self._offsets += (bounds[1:] - bounds[0] + len(self._data)).tobytes()
        self._data += memoryview(data)[bounds[0] : bounds[-1]]

    def finish(self) -> pa.Array:
        buffers = pa.py_buffer(self._offsets), pa.py_buffer(self._data)
        return pa.LargeStringArray.from_buffers(len(self._offsets) // 8 - 1, *buffers)


def collected(texts: Iterable[str]) -> pa.Array:
    buffer, remaining = TextBuffer(), iter(texts)
    while chunk := list(islice(remaining, CHUNK)):
        buffer.extend(strings(chunk))
    return buffer.finish()


def numbered(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts, in order of appearance, and each row's number among them."""
    hashes = np.sort(np.fromiter(map(hash, texts_of(column)), np.int64, len(column)))
    if (hashes[1:] != hashes[:-1]).all():  # Arrow's dictionary would take three times the column's memory.
        return column, np.arange(len(column))
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
