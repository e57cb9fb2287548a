"""The annotations of a dataset: its videos, its captions, and which caption describes which video."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any, Iterable, Iterator, Literal, Mapping, NamedTuple, Protocol, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core import limits
from freezeframe.core.clips import FRAGMENT, ClipRef
from freezeframe.core.errors import DataError
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import distinct_names, shared_folder_length, unescape_name
from freezeframe.core.probes import hash_of
from freezeframe.core.remote.urls import URL
from freezeframe.core.seeding import rng_for
from freezeframe.media.frames import MAYBE_ANIMATED_SUFFIXES, PICTURE_SUFFIXES, is_animation

# The version of the rules for hold-outs and subsampling. A resumed run keeps the version that it began with.
SPLIT_VERSION = 3
# How many strings are held as Python objects at once. Millions of them would take gigabytes.
CHUNK_SIZE = 4096
OTHER_COLUMN = "column:"  # Comes before the name of one of `Catalogue.columns`, where it stands beside our own.
NO_CAPTION = "(no caption)"  # The one row of a clip in `data.uncaptioned`. It is never a query, nor a positive.
MODEL_LABELLED = "model_labelled"  # One of `Catalogue.columns`: the signal whose words stand in for a caption.

Queries = Literal["caption", "paragraph", "distinct", "moment"]


class Size(NamedTuple):
    videos: int
    queries: int


class LostPart(NamedTuple):
    """A shard or a table, or a part of one, that cannot be read. How many clips it held is not known."""

    path: str
    reason: str


class Looks(NamedTuple):
    """What listing a shard has seen of its clips. Asking each again would take a store several requests."""

    paths: pa.Array  # (N,)
    probes: np.ndarray  # uint64 (N,), or UNKNOWN for a clip that was not looked at.
    is_no_video: np.ndarray  # (N,) bool


class FrameSource(Protocol):
    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """Upright uint8 (len(positions), H, W, 3), or a MediaError."""


@dataclass(frozen=True, eq=False)
class Catalogue:
    """V videos and C captions. Each caption has the index of its video, and a video may have many captions.

    A video here is a clip: a file, or a segment of one.
    """

    name: str
    paths: pa.Array  # (V,) distinct keys of `ClipRef`s, as `escape_name` gives them
    captions: pa.Array  # (C,)
    video_of_caption: np.ndarray  # (C,) into `paths`
    # Stores and generated datasets supply their own frames. None stands for the file system.
    sources: tuple[FrameSource | None, ...]
    source_of_video: np.ndarray  # (V,) into `sources`
    queries: Queries = "caption"  # What `data.queries` has made of the captions.
    # (C,): captions with the same number are one query, which each of their videos answers. None gives each its own.
    query_of_caption: np.ndarray | None = None
    standard_size: Size | None = None  # That of a benchmark's whole split, as papers score it.
    negatives: pa.Array | None = None  # (C,): for each row, a caption that is wrong for its video, or an empty string.
    # (C,): each row's group, or an empty string. A hold-out takes all the videos of a group, or none.
    groups: pa.Array | None = None
    columns: Mapping[str, pa.Array] = field(default_factory=dict)  # Each (C,): those of `Source.columns`, as text.
    lost: tuple[LostPart, ...] = ()
    looks: tuple[Looks, ...] = ()

    @classmethod
    def from_rows(
        cls, name: str, paths: Any, captions: Any, frames: FrameSource | None = None, columns: Any = None
    ) -> Catalogue:
        """From one path and one caption a row, as lists or Arrow arrays. A path may come many times.

        `columns` has more such lists by name, for a loss. They hold text, as a CSV file's cells do.
        """
        paths, captions = strings(paths), strings(captions)
        if paths.null_count or captions.null_count:
            raise DataError(f"{name} has a path or a caption that is None.")
        distinct, video_of_caption = factorize(paths)
        if len(video_of_caption) != len(captions):
            raise DataError(f"{name} has {len(video_of_caption)} paths for {len(captions)} captions.")
        # Lengths in bytes are free, and bound the lengths in characters, which need a scan.
        if (pc.max(pc.binary_length(captions)).as_py() or 0) > limits.CAPTION_CHARACTERS:
            row = int(pc.utf8_length(captions).to_numpy().argmax())
            require_caption(captions[row].as_py(), f"{name}: a caption of {distinct[video_of_caption[row]]}")
        others = {key: strings(cells).fill_null("") for key, cells in (columns or {}).items()}
        if any(len(cells) != len(captions) for cells in others.values()):
            raise DataError(f"{name} has {len(captions)} captions, and a column of another length.")
        sources = np.zeros(len(distinct), np.int16)
        return cls(name, distinct, captions, video_of_caption, (frames,), sources, columns=others)

    @classmethod
    def join(cls, parts: Sequence[Catalogue]) -> Catalogue:
        """Concatenates catalogues. A file that is in several parts stays one video."""
        if len(parts) == 1:
            return parts[0]
        encoded = pa.concat_arrays([part.paths for part in parts]).dictionary_encode()
        new_indices = np.split(encoded.indices.to_numpy(), np.cumsum([len(part) for part in parts])[:-1])
        sources: list[FrameSource | None] = []
        source_of_video = np.zeros(len(encoded.dictionary), np.int16)
        for part, indices in zip(parts, new_indices):
            source_of_video[indices] = part.source_of_video + len(sources)
            sources += part.sources
        video_of_caption = [indices[part.video_of_caption] for part, indices in zip(parts, new_indices)]
        query_of_caption = None
        if any(part.query_of_caption is not None for part in parts):
            offsets = np.cumsum([0, *(len(part.captions) for part in parts)])
            query_of_caption = np.concatenate([part.query_numbers + offset for part, offset in zip(parts, offsets)])
        kinds = {part.queries for part in parts}
        roles = dict.fromkeys(role for part in parts for role in part.optional)
        return cls(
            " + ".join(part.name for part in parts),
            encoded.dictionary,
            pa.concat_arrays([part.captions for part in parts]),
            np.concatenate(video_of_caption).astype(np.int64),
            tuple(sources),
            source_of_video,
            kinds.pop() if len(kinds) == 1 else "caption",
            query_of_caption,
            lost=tuple(dict.fromkeys(lost for part in parts for lost in part.lost)),
            looks=tuple(looks for part in parts for looks in part.looks),
        ).with_optional({role: _join_column(parts, role) for role in roles})

    @property
    def optional(self) -> dict[str, pa.Array]:
        """Whichever columns (C,) it has beside its captions, by their roles in tables and files."""
        others = {OTHER_COLUMN + name: cells for name, cells in self.columns.items()}
        columns = {"negative": self.negatives, "group": self.groups, **others}
        return {role: cells for role, cells in columns.items() if cells is not None}

    def with_optional(self, table: Mapping[str, Any]) -> Catalogue:
        """The inverse of `optional`. It ignores the table's other roles."""
        negatives, groups = (strings(table[role]) if role in table else None for role in ("negative", "group"))
        others = {role[len(OTHER_COLUMN) :]: strings(table[role]) for role in table if role.startswith(OTHER_COLUMN)}
        return replace(self, negatives=negatives, groups=groups, columns=others)

    def __len__(self) -> int:
        return len(self.paths)

    def path(self, video: int) -> str:
        """Its key, which readers and stores take. For a segment, that ends in the times."""
        return unescape_name(self.paths[int(video)].as_py())

    def clip(self, video: int) -> ClipRef:
        return ClipRef.from_key(self.path(video))

    def caption(self, row: int) -> str:
        return self.captions[int(row)].as_py()

    def negative(self, row: int) -> str:
        return "" if self.negatives is None else self.negatives[int(row)].as_py()

    def distinct_texts(self) -> pa.Array:
        """Its captions and negatives."""
        negatives = [] if self.negatives is None else [self.negatives.filter(pc.not_equal(self.negatives, ""))]
        return pc.unique(pa.chunked_array([self.captions, *negatives]))

    def source(self, video: int) -> FrameSource | None:
        return self.sources[self.source_of_video[video]]

    def query_texts(self) -> list[str]:
        return self.captions.take(self.query_rows).to_pylist()

    def sample_rows(self, count: int) -> np.ndarray:
        """A fixed choice of at most `count` captions, as for a query bank."""
        rows = np.flatnonzero(self.is_captioned[self.video_of_caption])
        return np.sort(rng_for("bank").permutation(rows)[:count])

    @property
    def is_real_caption(self) -> np.ndarray:
        """(C,) bool, false for `NO_CAPTION`."""
        return pc.not_equal(self.captions, NO_CAPTION).to_numpy(zero_copy_only=False)

    @property
    def is_model_labelled(self) -> np.ndarray:
        """(C,) bool, true where no person wrote the caption to describe its clip."""
        if MODEL_LABELLED not in self.columns:
            return np.zeros(len(self.captions), bool)
        return pc.not_equal(self.columns[MODEL_LABELLED], "").to_numpy(zero_copy_only=False)

    @cached_property
    def is_captioned(self) -> np.ndarray:
        """(V,) bool, false for the clips that have only `NO_CAPTION`."""
        return np.bincount(self.video_of_caption[self.is_real_caption], minlength=len(self)) > 0

    def without_spare_placeholders(self) -> Catalogue:
        """A clip may be listed both with captions and without. It then has its captions."""
        is_spare = ~self.is_real_caption & self.is_captioned[self.video_of_caption]
        return self._select_captions(~is_spare) if is_spare.any() else self

    def caption_rows(self, video: int) -> np.ndarray:
        order, starts = self._captions_by_video
        return order[starts[video] : starts[video + 1]]

    @cached_property
    def _captions_by_video(self) -> tuple[np.ndarray, np.ndarray]:
        """Caption rows sorted by video, and where each video's rows start."""
        counts = np.bincount(self.video_of_caption, minlength=len(self))
        return np.argsort(self.video_of_caption, kind="stable"), np.concatenate([[0], np.cumsum(counts)])

    @cached_property
    def query_numbers(self) -> np.ndarray:
        """(C,): each caption's query, numbered from 0 in order of first appearance."""
        if self.query_of_caption is None:
            return np.arange(len(self.captions))
        return pa.array(self.query_of_caption).dictionary_encode().indices.to_numpy().astype(np.int64)

    @property
    def query_rows(self) -> np.ndarray:
        """(Q,): the first caption of each query."""
        return np.unique(self.query_numbers, return_index=True)[1]

    @cached_property
    def is_remote(self) -> bool:
        """Whether any of its clips is read from object storage, itself or in a store."""
        has_files = None in self.sources and pc.any(pc.match_substring_regex(self.paths, URL)).as_py()
        return bool(has_files) or any(getattr(source, "is_remote", False) for source in self.sources)

    @cached_property
    def has_segments(self) -> bool:
        return bool(pc.any(pc.match_substring_regex(self.paths, FRAGMENT)).as_py())

    @cached_property
    def files(self) -> tuple[pa.Array, np.ndarray]:
        """The distinct files (F,), and each video's index into them (V,)."""
        if not self.has_segments:
            return self.paths, np.arange(len(self))
        return factorize(without_times(self.paths))

    @property
    def source_of_file(self) -> np.ndarray:
        """(F,) into `sources`: that of each file's first clip."""
        return self.source_of_video[np.unique(self.files[1], return_index=True)[1]]

    @cached_property
    def is_picture(self) -> np.ndarray:
        """(V,) bool, true for still images."""
        return self._has_suffix(PICTURE_SUFFIXES) & ~self.is_animation

    @cached_property
    def is_animation(self) -> np.ndarray:
        """(V,) bool, true for animated pictures. A store answers through its own `is_animation`, without the files."""
        found = self._has_suffix(MAYBE_ANIMATED_SUFFIXES).copy()
        sources = {self.path(video): self.source(video) for video in np.flatnonzero(found).tolist()}

        def check(path: str) -> bool:
            return getattr(sources[path], "is_animation", is_animation)(path)

        found[found.copy()] = list(map_over_files(check, list(sources), "looking for animations", 256))
        return found

    def _has_suffix(self, suffixes: Sequence[str]) -> np.ndarray:
        pattern = "\\.(" + "|".join(suffix[1:] for suffix in suffixes) + ")$"
        return pc.match_substring_regex(self.paths, pattern, ignore_case=True).to_numpy(zero_copy_only=False)

    def select(self, keep: np.ndarray) -> Catalogue:
        """The videos where `keep` (V,) is true, with their captions."""
        captioned = self._select_captions(keep[self.video_of_caption])
        return replace(
            captioned,
            paths=self.paths.filter(pa.array(keep)),
            video_of_caption=(np.cumsum(keep) - 1)[captioned.video_of_caption],
            source_of_video=self.source_of_video[keep],
        )

    def first_captions(self, count: int) -> Catalogue:
        """All the videos, each with at most its first `count` captions."""
        order, starts = self._captions_by_video
        place_in_video = np.empty_like(order)
        place_in_video[order] = np.arange(len(order)) - starts[self.video_of_caption[order]]
        return self._select_captions(place_in_video < count)

    def _select_captions(self, rows: np.ndarray) -> Catalogue:
        return replace(
            self,
            captions=self.captions.filter(pa.array(rows)),
            video_of_caption=self.video_of_caption[rows],
            query_of_caption=None if self.query_of_caption is None else self.query_of_caption[rows],
        ).with_optional({role: cells.filter(pa.array(rows)) for role, cells in self.optional.items()})

    def with_queries(self, queries: Queries) -> Catalogue:
        """The catalogue under that setting of `data.queries`."""
        if queries == self.queries:
            return self
        if queries == "paragraph":
            return self._paragraphs()
        query_of_caption = None
        if queries == "distinct":
            _, query_of_caption = factorize(self.captions)
        elif queries == "moment":
            if not self.has_segments:
                raise DataError(f"data.queries=moment needs start and end times, and {self.name} has none.")
            _, texts = factorize(self.captions)
            query_of_caption = self.files[1][self.video_of_caption] * len(texts) + texts
        return replace(self, queries=queries, query_of_caption=query_of_caption, standard_size=None)

    def restored(self, queries: Queries, standard_size: Any, lost: Iterable[Any]) -> Catalogue:
        """For saved rows, with those fields as JSON gave them back. Paragraphs are then joined already."""
        catalogue = replace(self, queries=queries) if queries == "paragraph" else self.with_queries(queries)
        lost_parts = tuple(LostPart(*part) for part in lost)
        return replace(catalogue, standard_size=Size(*standard_size) if standard_size else None, lost=lost_parts)

    def _paragraphs(self) -> Catalogue:
        """Each whole file, with all its captions joined in the order of their starts, or else of their rows."""
        files, file_of_video = self.files
        file_of_caption = file_of_video[self.video_of_caption]
        starts = np.concatenate([[0], np.cumsum(np.bincount(file_of_caption, minlength=len(files)))])
        start_times = np.array([self.clip(video).start or 0 for video in range(len(self))])
        order = np.lexsort((start_times[self.video_of_caption], file_of_caption))
        sentences = pa.LargeListArray.from_arrays(starts, self.captions.take(order))
        joined = Catalogue.from_rows(self.name, files, pc.binary_join(sentences, pa.scalar(" ", pa.large_string())))
        joined = replace(joined, sources=self.sources, source_of_video=self.source_of_file, lost=self.lost)
        firsts = {role: cells.take(order[starts[:-1]]) for role, cells in self.optional.items() if role != "negative"}
        return replace(joined, queries="paragraph").with_optional(firsts)

    @property
    def in_files(self) -> np.ndarray:
        """(V,) bool: whether each clip is decoded from a file, and not taken from a store or from memory."""
        return np.array([source is None for source in self.sources])[self.source_of_video]

    def reading_from(self, source: FrameSource) -> Catalogue:
        """The same videos and captions, with all frames from `source`."""
        return replace(self, sources=(source,), source_of_video=np.zeros(len(self), np.int16))

    def draw(self, count: int, purpose: str, seed: int, version: int = SPLIT_VERSION) -> np.ndarray:
        """(V,) bool, true for a seeded choice of `count` files, each with all its segments.

        The choice is by a hash of each file's name, so sorting a table or adding to it hardly changes it.
        """
        files, file_of_video = self.files
        names = self._version_1_names() if version == 1 else self.file_names()
        hashes = _hashes(texts_of(names), f"{purpose} {seed}")
        chosen = np.zeros(len(files), bool)
        chosen[np.argsort(hashes, kind="stable")[:count]] = True
        return chosen[file_of_video]

    def fingerprint(self, ordered: bool = True) -> str:
        """Changes with any file name, caption or pairing, but not when the folder moves."""
        pairs = zip(texts_of(self._version_1_names().take(self.video_of_caption)), texts_of(self.captions))
        hashes = _hashes(map("\0".join, pairs))
        if not ordered:
            hashes.sort()
        return hashlib.sha256(hashes.tobytes()).hexdigest()[:16]

    def names(self) -> pa.Array:
        """(V,) unique names: file names, with parent folders added to those that collide."""
        return _distinct_names(self.paths)

    def file_names(self) -> pa.Array:
        """(F,): likewise for `files`."""
        return _distinct_names(self.files[0])

    def _version_1_names(self) -> pa.Array:
        """Like `names`, but one collision makes every name a relative path. Stored fingerprints depend on this."""
        names = file_names(self.paths)
        if _all_distinct(names):
            return names
        first_and_last = list(pc.min_max(self.paths).as_py().values())
        return pc.utf8_slice_codeunits(self.paths, shared_folder_length(first_and_last))


def _join_column(parts: Sequence[Catalogue], role: str) -> pa.Array:
    """Of one of `Catalogue.optional`. A part without it gets empty strings."""
    return pa.concat_arrays([strings(part.optional.get(role, pa.repeat("", len(part.captions)))) for part in parts])


def _distinct_names(paths: pa.Array) -> pa.Array:
    names = file_names(paths)
    return names if _all_distinct(names) else strings(distinct_names(paths.to_pylist()))


def without_times(keys: pa.Array) -> pa.Array:
    """The file of each clip."""
    return pc.replace_substring_regex(keys, FRAGMENT, "")


def require_caption(text: str, which: str) -> None:
    if len(text) > limits.CAPTION_CHARACTERS:
        raise DataError(f"{which} has {len(text):,} characters, and the limit is {limits.CAPTION_CHARACTERS:,}.")


def _hashes(texts: Iterable[str], salt: str = "") -> np.ndarray:
    return np.fromiter((hash_of(f"{salt}\0{text}".encode()) for text in texts), "<u8")


def strings(values: Any) -> pa.Array:
    """Converts a list or any Arrow column to one contiguous array of strings."""
    if isinstance(values, pa.ChunkedArray):
        values = values.cast(pa.large_string()).combine_chunks()
    if isinstance(values, pa.Array):
        return values.cast(pa.large_string())
    try:
        return pa.array(values, pa.large_string())
    except pa.ArrowTypeError as error:
        raise DataError(f"Paths, captions and cells must be strings, one for each row: {error}.") from None
    except UnicodeEncodeError as error:
        row = list(values).index(error.object) + 1
        raise DataError(f"Row {row}, {error.object!r:.200}, is not valid Unicode; fix the text.") from None


def paths_of(keys: pa.Array) -> list[str]:
    """As the file system and the readers take them."""
    return [unescape_name(key) for key in texts_of(keys)]


def texts_of(column: pa.Array) -> Iterator[str]:
    for start in range(0, len(column), CHUNK_SIZE):
        yield from column[start : start + CHUNK_SIZE].to_numpy(zero_copy_only=False)


def is_in(values: pa.Array, others: pa.Array) -> np.ndarray:
    """(len(values),) bool."""
    return pc.is_in(values, value_set=others).to_numpy(zero_copy_only=False)


def file_names(paths: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(paths, "^.*/", "")


def collect_strings(texts: Iterable[str]) -> pa.Array:
    """Like `strings`, for an iterator that is too long to hold as a list."""
    remaining = iter(texts)
    chunks = []
    while chunk := list(islice(remaining, CHUNK_SIZE)):
        chunks.append(strings(chunk))
    return join_chunks(chunks)


def join_chunks(chunks: list[pa.Array]) -> pa.Array:
    """Concatenates arrays of strings, and empties the list so that their memory goes back to the system."""
    joined = pa.chunked_array(chunks, pa.large_string()).combine_chunks()
    chunks.clear()
    pa.default_memory_pool().release_unused()
    return joined


def factorize(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The distinct strings, in order of appearance, and each row's index into them."""
    if _all_distinct(column):
        return column, np.arange(len(column))
    encoded = column.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def _all_distinct(column: pa.Array) -> bool:
    """Compares 64-bit hashes, because Arrow's hash table would take three times the column's memory."""
    hashes = np.sort(np.fromiter(map(hash, texts_of(column)), np.int64, len(column)))
    return bool((hashes[1:] != hashes[:-1]).all())
