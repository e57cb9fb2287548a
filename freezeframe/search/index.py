"""An open index, which is searched by text or by example."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Dict, Iterable, Mapping

import numpy as np
from pydantic import ValidationError

from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.settings import MachineSettings
from freezeframe.batch import split
from freezeframe.core import limits
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ConfigError, DataError, ModelError, StorageError
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import expand
from freezeframe.datasets.settings import DataSettings
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.loaded import LoadedModel
from freezeframe.inference.moments import Moment
from freezeframe.inference.settings import EmbedSettings
from freezeframe.models.building import build_model
from freezeframe.models.settings import ModelSettings
from freezeframe.search import lookup
from freezeframe.search.index_builder import signature_of
from freezeframe.search.library import Day, Filters, IndexedFiles, Segment
from freezeframe.search.lookup import MAX_MOMENTS_PER_FILE, top_moments
from freezeframe.search.manifest import NAME, IndexManifest
from freezeframe.search.reranking import QueryReranker
from freezeframe.store.manifest import read_listing

Hit = Dict[str, Any]
_WINDOWS_PER_HIT = 20
_MIN_WINDOWS = 200
_ENOUGH_WINDOWS = 10_000


class Index:
    """A hit is a dict of `path`, `start`, `end` and `best` in seconds, `score`, and its file's `id`, `version`
    and `date`.

    Every search takes the same filters. `folder` is one within the library. `since` and `until` are dates, or text such
    as 2024, 2024-06 or 2024-06-30, and both ends count. Hits below `min_score` are left out.
    """

    def __init__(
        self, folder: str, library: str | None, model: str | None, exact: bool, rescore: str, rerank: int | None
    ) -> None:
        if rerank is not None and not 0 <= rerank <= limits.HITS:
            raise ConfigError(f"rerank must be from 0 to {limits.HITS:,}, not {rerank!r}.")
        if rescore not in ("bank", "none"):
            raise ConfigError(f"rescore must be 'bank' or 'none', not {rescore!r}.")
        self._folder = expand(folder).absolute()
        self._arguments = (library, model, exact, rescore, rerank)
        self._state = file_state(self._folder / NAME)  # Taken first, so that a change from here on is noticed.
        self._manifest = IndexManifest.read(self._folder)
        if not self._manifest.complete:
            logger.warning(f"{folder} was not finished, so some files are missing. Run `freezeframe index` again.")
        self._model = model or self._manifest.model
        self._qb_norm = rescore == "bank"
        self._rerank = rerank
        self.library = expand(library).absolute() if library else Path(self._manifest.library)
        listing = read_listing(self._folder)
        self._lookup = lookup.load(self._folder, listing, exact)
        self.files, self.windows = len(self._lookup.files), len(self._lookup.windows)
        if not self.windows:
            raise StorageError(f"The index {folder} is empty. Run `freezeframe index` again.")
        self.indexed_files = IndexedFiles(self._folder, self.library, self._lookup.files, listing)

    def latest(self) -> Index:
        """This index; or if `freezeframe index` has since finished with its folder, the new one."""
        if file_state(self._folder / NAME) == self._state:
            return self
        with suppress(StorageError, OSError):  # It is being replaced just now.
            if IndexManifest.read(self._folder).complete:
                newer = Index(str(self._folder), *self._arguments)
                if "_embedder" in vars(self) and newer._manifest.signature == self._manifest.signature:
                    newer._embedder = self._embedder
                return newer
        return self

    @cached_property
    def _embedder(self) -> Embedder:
        manifest = self._manifest
        try:
            asked = ModelSettings(**{**manifest.model_settings, "init": self._model})
            settings = EmbedSettings(frames=manifest.asked["frames"])
        except ValidationError:
            raise StorageError(f"The settings in {self._folder / NAME} are damaged. Index with --overwrite.") from None
        try:
            model = build_model(asked)
        except ModelError as error:
            raise ModelError(f"{error} If the index's model has moved, pass --model.") from None
        embedder = Embedder(model, choose_torch(MachineSettings()), settings, DataSettings())
        if found := manifest.differences_from(signature_of(embedder)):
            raise ModelError(
                f"The index {self._folder} was made with {found}. Pass --model, or index with --overwrite."
            )
        return embedder

    def search(
        self,
        text: str,
        k: int = 10,
        *,
        folder: str | os.PathLike[str] | None = None,
        since: Day | None = None,
        until: Day | None = None,
        min_score: float | None = None,
    ) -> list[Hit]:
        """The `k` moments that best fit a sentence."""
        return self.search_many([text], k, folder=folder, since=since, until=until, min_score=min_score)[0]

    def search_many(
        self,
        texts: Iterable[str],
        k: int = 10,
        *,
        folder: str | os.PathLike[str] | None = None,
        since: Day | None = None,
        until: Day | None = None,
        min_score: float | None = None,
    ) -> list[list[Hit]]:
        filters = Filters.of(folder, since, until, min_score)
        queries = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(queries):
            if isinstance(text, str) and not 0 < len(text.strip()) <= limits.QUERY_CHARACTERS:
                which = "A query" if len(queries) == 1 else f"Query {number}"
                raise DataError(f"{which} must have from 1 to {limits.QUERY_CHARACTERS:,} characters.")
        embedder = self._embedder
        shortlist = embedder.shortlist_length(self._rerank, "--rerank")
        hits = []
        for query in split(embedder.encode_text(queries, with_tokens=shortlist > 0), 1):
            rerank = QueryReranker(query, embedder, self._lookup, self.indexed_files, shortlist) if shortlist else None
            hits.append(self._hits(query.vector[0].numpy(), k, self._qb_norm, filters, rerank))
        return hits

    def search_like(
        self,
        path: str | os.PathLike[str],
        k: int = 10,
        *,
        folder: str | os.PathLike[str] | None = None,
        since: Day | None = None,
        until: Day | None = None,
        min_score: float | None = None,
    ) -> list[Hit]:
        """The `k` moments that look most like a picture or a clip."""
        filters = Filters.of(folder, since, until, min_score)
        return self._hits(LoadedModel(self._embedder, "").encode_video(path)[0].numpy(), k, False, filters)

    def more_like(
        self,
        file_id: str,
        time: float,
        k: int = 10,
        *,
        folder: str | os.PathLike[str] | None = None,
        since: Day | None = None,
        until: Day | None = None,
        min_score: float | None = None,
    ) -> list[Hit]:
        """Other moments that look like an indexed file at `time` seconds."""
        filters = Filters.of(folder, since, until, min_score)
        file = self.indexed_files.number_of(file_id)
        rows = self._lookup.rows_of(file)
        own = self._lookup.windows[rows]
        middles = (own["start"] + own["end"]) / 2
        nearest = int(np.abs(middles - time).argmin())
        return self._hits(self._lookup.vectors[rows][nearest], k, False, filters, without=(file, middles[nearest]))

    def path_of(self, file_id: str) -> str:
        return str(self.indexed_files.path(self.indexed_files.number_of(file_id)))

    def duration_of(self, file_id: str) -> float:
        return self._lookup.duration_of(self.indexed_files.number_of(file_id))

    def save_clip(self, hit: Mapping[str, Any], out: str | os.PathLike[str]) -> Path:
        """Saves a hit from its `start` to its `end` as an MP4 with its audio, or copies a picture, and gives the path.

        `out` is a new file, or else a folder in which the clip gets a name of its own.
        """
        if not isinstance(hit, Mapping) or not hit.keys() >= {"id", "start", "end"}:
            raise DataError("save_clip takes one hit, as a search gives it.")
        return whole_file(self, hit["id"], hit.get("version")).cut(hit["start"], hit["end"]).save(expand(out))

    def _hits(
        self,
        query: np.ndarray,
        k: int,
        qb_norm: bool,
        filters: Filters,
        rerank: QueryReranker | None = None,
        without: tuple[int, float] | None = None,
    ) -> list[Hit]:
        """`without` is a file and a time, whose moment is left out."""
        if not isinstance(k, (int, np.integer)) or not 1 <= k <= limits.HITS:
            raise ConfigError(f"k must be from 1 to {limits.HITS:,}, not {k!r}.")
        files = self.indexed_files.matching(filters)
        # With few files, no number of candidates can give k moments without taking more than its share from one.
        most_varied = MAX_MOMENTS_PER_FILE * (len(self._lookup.files) if files is None else int(files.sum()))
        count = max(_MIN_WINDOWS, _WINDOWS_PER_HIT * int(k), 2 * (self._rerank or 0))
        while most_varied:
            rows, scores = self._lookup.top(query, count, qb_norm, files)
            if rerank is not None:
                rows, scores = rerank(rows, scores)
            moments = self._lookup.moments(query, qb_norm, rows, scores)
            moments = [one for one in moments if round(one.score, 6) >= filters.min_score]
            if without is not None:
                moments = [one for one in moments if one.file != without[0] or not one.start <= without[1] <= one.end]
            chosen, varied = top_moments(moments, k)
            exhausted = len(rows) < count or scores[-1] < filters.min_score
            # Otherwise a few long videos took every candidate, and more are needed.
            if exhausted or (len(chosen) == k and (varied >= min(k, most_varied) or count >= _ENOUGH_WINDOWS)):
                return [self._hit(moment) for moment in chosen]
            count = min(8 * count, _ENOUGH_WINDOWS) if count < _ENOUGH_WINDOWS else 8 * count
        return []

    def _hit(self, moment: Moment) -> Hit:
        files = self.indexed_files
        if not files.has_indexed_size(moment.file):
            warn_once(
                f"some hits are not in {self.library} as they were indexed. "
                "Index it again, or pass --library if it has moved."
            )
        day = files.date(moment.file)
        return {
            "path": str(files.path(moment.file)),
            "start": moment.start,
            "end": moment.end,
            "best": moment.best,
            "score": round(moment.score, 6),
            "id": files.id_of(moment.file),
            "version": files.version(moment.file),
            "date": day and day.isoformat(),
        }


def whole_file(index: Index, file_id: str, version: str | None) -> Segment:
    """An indexed file from start to end. It raises MediaError if the file has changed, or has another `version`."""
    files = index.indexed_files
    number = files.number_of(file_id)
    files.require_as_indexed(number, version)
    return Segment(files.path(number), files.version(number), 0, index.duration_of(file_id))
