"""What `embed` makes vectors of: clips, sliding windows or texts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing
from itertools import islice
from typing import Any, Generator, Iterator, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.clips import clip_states
from freezeframe.core.errors import DataError, MediaError
from freezeframe.core.fingerprints import size_and_time_in, size_of
from freezeframe.core.paths import escape_name
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.core.tars import Member
from freezeframe.core.text import read_text
from freezeframe.datasets.catalogue import Catalogue, paths_of, require_caption, strings, texts_of
from freezeframe.datasets.opening import open_whole
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import DataSettings, Source
from freezeframe.datasets.tables import read_table
from freezeframe.datasets.tables.columns import CAPTION
from freezeframe.embedding.parts import Item, Part
from freezeframe.inference.embedder import Embedder, embedded_batches, require_finite
from freezeframe.inference.moments import WindowVectors
from freezeframe.inference.settings import WindowSettings
from freezeframe.inference.windows import WindowEmbedder

_BYTES_OF_A_CLIP = 1 << 20  # To weigh a long video, whose duration is not known before it is read.
_TEXTS_LIKE_A_CLIP = 16


class Rows(NamedTuple):
    table: pa.Table
    errors: list[MediaError]


class Subject(ABC):
    keys: pa.Array  # Of its items.
    present: pa.Array  # Once `series` has been asked for: the values of the first column whose items are there.

    @abstractmethod
    def signature(self, embedder: Embedder) -> dict[str, Any]:
        """What its rows depend on, beside the model."""

    @abstractmethod
    def series(self) -> list[Sequence[Item]]:
        """Its items, in the order that they are embedded. No part spans two series."""

    @abstractmethod
    def embed(self, embedder: Embedder, parts: Sequence[Part]) -> Generator[Rows, None, None]:
        """The rows of each part, in order."""


class Clips(Subject):
    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self.keys = catalogue.paths

    def signature(self, embedder: Embedder) -> dict[str, Any]:
        return {"of": "segments" if self._catalogue.has_segments else "clips", "offsets": embedder.settings.offsets}

    def series(self) -> list[Sequence[Item]]:
        files, file_of_video = self._catalogue.files
        states = _file_states(self._catalogue)
        self.present = files.filter(pa.array([bool(state) for state in states]))
        items = [Item(video, key, states[file_of_video[video]]) for video, key in enumerate(texts_of(self.keys))]
        is_picture = self._catalogue.is_picture
        return [[item for item in items if is_picture[item.number] == pictures] for pictures in (False, True)]

    def embed(self, embedder: Embedder, parts: Sequence[Part]) -> Generator[Rows, None, None]:
        videos = np.concatenate([part.indices for part in parts])
        found: dict[int, np.ndarray | MediaError] = {}
        with closing(embedded_batches([embedder], self._catalogue, videos)) as batches:
            for part in parts:
                while int(part.indices[-1]) not in found:
                    batch = next(batches)
                    found.update(batch.errors)
                    for embeddings in batch.embeddings:
                        require_finite(embeddings, list(map(self._catalogue.path, batch.videos)).__getitem__)
                        found.update(zip(batch.videos, embeddings.vector.numpy()))
                yield self._rows({video: found.pop(video) for video in part.indices.tolist()}, embedder.dim)

    def _rows(self, found: dict[int, np.ndarray | MediaError], dim: int) -> Rows:
        vectors = {video: vector for video, vector in found.items() if not isinstance(vector, MediaError)}
        clips = [self._catalogue.clip(video) for video in vectors]
        columns: dict[str, Any] = {"video": [escape_name(clip.path) for clip in clips]}
        if self._catalogue.has_segments:
            columns.update(start=[clip.start or 0.0 for clip in clips], end=[clip.end for clip in clips])
        errors = [error for error in found.values() if isinstance(error, MediaError)]
        return Rows(_table(columns, list(vectors.values()), dim), errors)


class Windows(Subject):
    """Those of whole files, as an index has them."""

    def __init__(self, catalogue: Catalogue, settings: WindowSettings) -> None:
        if any(source is not None for source in catalogue.sources):
            raise DataError(f"Windows are read from video files, and {catalogue.name} has none.")
        self._catalogue = catalogue
        self._settings = settings
        self.keys = catalogue.files[0]

    def signature(self, embedder: Embedder) -> dict[str, Any]:
        return {"of": "windows", "window": self._settings.window, "stride": self._settings.effective_stride}

    def series(self) -> list[Sequence[Item]]:
        states = _file_states(self._catalogue)
        self.present = self.keys.filter(pa.array([bool(state) for state in states]))
        weights = (max(1.0, (size_of(state) or 0) / _BYTES_OF_A_CLIP) for state in states)
        return [list(map(Item, range(len(states)), texts_of(self.keys), states, weights))]

    def embed(self, embedder: Embedder, parts: Sequence[Part]) -> Generator[Rows, None, None]:
        paths = (path for part in parts for path in paths_of(self.keys.take(part.indices)))
        with closing(WindowEmbedder(embedder, with_tokens=False).embed_whole_files(paths, self._settings)) as files:
            for part in parts:
                found = dict(zip(self.keys.take(part.indices).to_pylist(), islice(files, len(part.indices))))
                read = {key: windows for key, windows in found.items() if isinstance(windows, WindowVectors)}
                bounds = np.concatenate([np.empty((0, 2)), *(own.bounds for own in read.values())]).round(3)
                videos = [key for key, own in read.items() for _ in own.bounds]
                columns = {"video": videos, "start": bounds[:, 0], "end": bounds[:, 1]}
                table = _table(columns, [own.vectors for own in read.values()], embedder.dim)
                yield Rows(table, [error for error in found.values() if isinstance(error, MediaError)])


class Texts(Subject):
    """The distinct lines of a text file, or the distinct captions of a table or of any other dataset."""

    def __init__(self, name: str, data: DataSettings) -> None:
        path, source = user_path(name), data.complete(Source(path=name))
        if path.suffix.lower() == ".txt" and path.is_file() and not source.caption_column:
            texts = strings([line.strip() for line in read_text(path).split("\n")])
        elif kind_of(source) == "table" and path.is_file() and not source.split:
            texts = read_table(path, [CAPTION.named(source.caption_column)], source.encoding, source.sheet)["caption"]
        else:
            texts = open_whole(source, data.split_seed or 0).captions
        self.keys = self.present = pc.unique(texts.filter(pc.not_equal(texts, "")))
        if not len(self.keys):
            raise DataError(f"{name} has no texts.")
        for text in texts_of(self.keys):
            require_caption(text, f"{name}: the text {text[:40]!r}")

    def signature(self, embedder: Embedder) -> dict[str, Any]:
        return {"of": "texts", **embedder.model.tokenizer.signature}

    def series(self) -> list[Sequence[Item]]:
        return [[Item(number, text, weight=1 / _TEXTS_LIKE_A_CLIP) for number, text in enumerate(texts_of(self.keys))]]

    def embed(self, embedder: Embedder, parts: Sequence[Part]) -> Generator[Rows, None, None]:
        for part in parts:
            texts = self.keys.take(part.indices).to_pylist()
            yield Rows(_table({"text": texts}, [embedder.encode_text(texts).vector.numpy()], embedder.dim), [])


def _file_states(catalogue: Catalogue) -> list[str]:
    """(F,), empty for a file that is not there. Each is the same on every host, as an inode is not."""
    paths = paths_of(catalogue.files[0])
    states = list(_known_states(catalogue, paths))
    unknown = [number for number, state in enumerate(states) if state is None]
    for number, state in zip(unknown, clip_states([paths[number] for number in unknown])):
        states[number] = state if is_url(paths[number]) else size_and_time_in(state)
    return [state or "" for state in states]


def _known_states(catalogue: Catalogue, paths: Sequence[str]) -> Iterator[str | None]:
    """A member's path holds a hash of its content, and a store has one. None for a file that must be asked."""
    for path, number in zip(paths, catalogue.source_of_file.tolist()):
        source, member = catalogue.sources[number], Member.of(path)
        if source is not None:
            yield f"0:{getattr(source, 'fingerprint', escape_name)(path)}"
        else:
            yield f"{member.size}:" if member and member.hash else None


def _table(columns: dict[str, Any], vectors: Sequence[np.ndarray], dim: int) -> pa.Table:
    """The first column is text, and any others are times. Vector databases want lists of a fixed size."""
    kinds = [pa.string(), pa.float64(), pa.float64()]
    arrays = {name: pa.array(values, kind) for (name, values), kind in zip(columns.items(), kinds)}
    values = np.concatenate([np.empty(0, np.float32), *(vector.ravel() for vector in vectors)])
    return pa.table({**arrays, "embedding": pa.FixedSizeListArray.from_arrays(pa.array(values), dim)})
