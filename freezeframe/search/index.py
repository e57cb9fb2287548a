"""An open index, and the questions that it answers."""

from __future__ import annotations

import hashlib
import os
from functools import cached_property
from typing import Any, Dict, Iterable

import numpy as np
from pydantic import ValidationError

from freezeframe.backends.choosing import choose_torch
from freezeframe.backends.settings import MachineSettings
from freezeframe.core import limits
from freezeframe.core.console import warn, warn_once
from freezeframe.core.errors import ConfigError, DataError, ModelError, StorageError
from freezeframe.core.files import expand
from freezeframe.datasets.settings import DataSettings
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.settings import EmbedSettings
from freezeframe.models.building import build_model
from freezeframe.models.settings import ModelSettings
from freezeframe.search import lookup
from freezeframe.search.indexing import signature_of
from freezeframe.search.manifest import NAME, IndexManifest
from freezeframe.search.moments import Moment, choose, merge
from freezeframe.search.second_stage import Rerank, SecondStage
from freezeframe.store.manifest import differences

Hit = Dict[str, Any]
_WINDOWS_A_HIT, _FEWEST_WINDOWS, _ENOUGH_WINDOWS = 20, 200, 10_000


class Index:
    """A hit is a dict of `path`, `start`, `end` and `best` in seconds, `score`, and the file's `id`."""

    def __init__(
        self, folder: str, library: str | None, model: str | None, exact: bool, rescore: str, rerank: int | None
    ) -> None:
        if rerank is not None and not 0 <= rerank <= limits.HITS:
            raise ConfigError(f"rerank must be from 0 to {limits.HITS:,}, not {rerank!r}.")
        if rescore not in ("bank", "none"):
            raise ConfigError(f"rescore must be 'bank' or 'none', not {rescore!r}.")
        self._folder, self._manifest = folder, IndexManifest.read(expand(folder))
        if not self._manifest.complete:
            warn(f"{folder} was not finished, so some files are missing. Run `freezeframe index` again.")
        self._model, self._rescore, self._rerank = model or self._manifest.model, rescore == "bank", rerank
        self.library = expand(library or self._manifest.library).absolute()
        self._lookup = lookup.load(expand(folder), exact)
        self.files, self.windows = len(self._lookup.files), len(self._lookup.windows)
        if not self.windows:
            raise StorageError(f"The index {folder} is empty. Run `freezeframe index` again.")

    @cached_property
    def _embedder(self) -> Embedder:
        manifest = self._manifest
        try:
            asked = ModelSettings(**{**manifest.model_settings, "init": self._model})
            settings = EmbedSettings(frames=manifest.asked["frames"])
        except ValidationError:
            raise StorageError(f"The settings in {self._folder}/{NAME} are damaged. Index with --overwrite.") from None
        try:
            model = build_model(asked)
        except ModelError as error:
            raise ModelError(f"{error} If the index's model has moved, pass --model.") from None
        embedder = Embedder(model, choose_torch(MachineSettings()), settings, DataSettings())
        if found := differences(manifest.signature, signature_of(embedder)):
            raise ModelError(
                f"The index {self._folder} was made with {found}. Pass --model, or index with --overwrite."
            )
        return embedder

    @cached_property
    def _second_stage(self) -> SecondStage | None:
        count = self._embedder.shortlist(self._rerank, "--rerank")
        return SecondStage(self._embedder, self._lookup, expand(self._folder), self.library, count) if count else None

    def search(self, text: str, k: int = 10) -> list[Hit]:
        """The `k` moments that best fit a sentence."""
        return self.search_many([text], k)[0]

    def search_many(self, texts: Iterable[str], k: int = 10) -> list[list[Hit]]:
        queries = [texts] if isinstance(texts, str) else list(texts)
        for text in queries:
            if isinstance(text, str) and not 0 < len(text.strip()) <= limits.QUERY_CHARACTERS:
                raise DataError(f"A query must have from 1 to {limits.QUERY_CHARACTERS:,} characters.")
        second = self._second_stage
        return [
            self._hits(caption[0].numpy(), k, self._rescore, rerank=second.for_caption(caption) if second else None)
            for caption in self._embedder.text_rows(queries, second is not None)
        ]

    def search_like(self, path: str | os.PathLike[str], k: int = 10) -> list[Hit]:
        """The `k` moments that look most like a picture or a clip."""
        return self._hits(self._embedder.encode_video(path)[0].numpy(), k, rescored=False)

    def _hits(
        self, query: np.ndarray, k: int, rescored: bool, without: Any = None, rerank: Rerank | None = None
    ) -> list[Hit]:
        if not isinstance(k, (int, np.integer)) or not 1 <= k <= limits.HITS:
            raise ConfigError(f"k must be from 1 to {limits.HITS:,}, not {k!r}.")
        count = max(_FEWEST_WINDOWS, _WINDOWS_A_HIT * int(k), 2 * (self._rerank or 0))
        while True:
            rows, scores = self._lookup.top(query, count, rescored)
            rows, scores = rerank(rows, scores) if rerank else (rows, scores)
            moments = merge(self._lookup.windows[rows], scores)
            others = [m for m in moments if not without or m.file != without[0] or not m.start <= without[1] <= m.end]
            chosen, varied = choose(others, k)
            # Else a few long videos took every candidate.
            if varied or len(rows) < count or (len(chosen) == k and count >= _ENOUGH_WINDOWS):
                return [self._hit(moment) for moment in chosen]
            count *= 8

    def _hit(self, moment: Moment) -> Hit:
        name = self._lookup.files[moment.file]
        if not (self.library / name).exists():
            warn_once(f"some hits are not in {self.library}. Index it again, or pass --library if it has moved.")
        times = {"start": moment.start, "end": moment.end, "best": moment.best}
        return {"path": str(self.library / name), **times, "score": round(moment.score, 6), "id": _id(name)}

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {_id(name): number for number, name in enumerate(self._lookup.files)}

    def _number_of(self, file_id: str) -> int:
        if file_id not in self._numbers:
            raise DataError(f"No file of {self._folder} has the id {file_id!r:.40}. Take it from a hit.")
        return self._numbers[file_id]

    def path_of(self, file_id: str) -> str:
        return str(self.library / self._lookup.files[self._number_of(file_id)])

    def duration_of(self, file_id: str) -> float:
        return float(self._lookup.windows["end"][self._rows_of(file_id)[-1]])

    def more_like(self, file_id: str, time: float, k: int = 10) -> list[Hit]:
        """Other moments that look like an indexed file at `time` seconds."""
        rows = self._rows_of(file_id)
        own = self._lookup.windows[rows]
        middles = (own["start"] + own["end"]) / 2
        nearest = int(np.abs(middles - time).argmin())
        return self._hits(self._lookup.vectors[rows[nearest]], k, False, (self._number_of(file_id), middles[nearest]))

    def _rows_of(self, file_id: str) -> np.ndarray:
        return np.flatnonzero(self._lookup.windows["file"] == self._number_of(file_id))


def _id(name: str) -> str:
    """It depends on the name alone, so that a shared link outlives new indexing."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]
