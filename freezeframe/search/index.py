"""An open index, which is searched by text or by example."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Mapping, Sequence, Union

import numpy as np

from freezeframe.backends.devices import DEVICES
from freezeframe.backends.settings import MachineSettings
from freezeframe.core import limits
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ConfigError, DataError, StorageError, did_you_mean
from freezeframe.core.files import is_locked, write_text
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import expand
from freezeframe.core.remote import urls
from freezeframe.core.remote.paths import as_path, user_path
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.loaded import LoadedModel
from freezeframe.inference.moments import Moment
from freezeframe.media.reading import Reader
from freezeframe.search import lookup, timelines
from freezeframe.search.files import IndexedFiles
from freezeframe.search.filters import Facets, Filters
from freezeframe.search.manifest import LOOKUP, NAME, SIGNALS, SPEECH, VISION, IndexManifest
from freezeframe.search.model import query_embedder
from freezeframe.search.ranking import Query, rank
from freezeframe.search.reranking import encode_queries
from freezeframe.search.segments import Segment
from freezeframe.search.signals import signals_for
from freezeframe.search.words.finder import WordFinder
from freezeframe.storage.listing import read_listing

Hit = Dict[str, Any]
Signals = Union[str, Iterable[str], None]  # As a list, or with commas between them.


@dataclass(frozen=True)
class SearchOptions:
    """As `open_index` describes them."""

    library: str | None
    model: str | None
    exact: bool
    rescore: str
    rerank: int | None
    unfinished: bool
    backend: str

    def __post_init__(self) -> None:
        if self.rerank is not None and not 0 <= self.rerank <= limits.HITS:
            raise ConfigError(f"rerank must be from 0 to {limits.HITS:,}, not {self.rerank!r}.")
        if self.rescore not in ("bank", "none"):
            raise ConfigError(f"rescore must be 'bank' or 'none', not {self.rescore!r}.")
        if self.backend not in ("auto", *DEVICES):
            raise ConfigError(f"A search's backend must be one of auto, {', '.join(DEVICES)}, not {self.backend!r}.")


class Index:
    """A hit is a dict of `path`, `start`, `end` and `best` in seconds, `score`, and its file's `id`, `version`
    and `date`. `signals` names those that found it, and `words` has each one's `signal`, `start`, `end` and `text`.

    Every search takes the same `filters`. `folder` is one within the library. `since` and `until` are dates, or text
    such as 2024, 2024-06 or 2024-06-30, and both ends count. Hits below `min_score` are left out.
    """

    def __init__(self, folder: str, options: SearchOptions) -> None:
        self._folder = expand(folder).absolute()
        self._options = options
        self._state = file_state(self._folder / NAME)  # Taken first, so that a change from here on is noticed.
        self._manifest = IndexManifest.read(self._folder)
        remedy = "Let `freezeframe index` run to its end, or pass --unfinished to search what it has."
        # An update that is still running takes nothing from what the last one made searchable.
        was_finished = (self._folder / LOOKUP).is_dir()
        is_updating = was_finished and not self._manifest.complete and is_locked(self._folder)
        if is_updating:
            logger.warning(f"{folder} is being updated, so its newest files may not be found yet.")
        unfinished = options.unfinished or is_updating
        if not (self._manifest.complete or unfinished):
            raise StorageError(f"The index {folder} is not finished, so a search would miss some files. {remedy}")
        if self._manifest.is_outdated:
            logger.warning(
                f"an earlier eval.precision=fast made {folder}, so a search may miss new text, small objects and "
                "changes in dark footage. Run `freezeframe index` again, which mends it."
            )
        self.library = user_path(options.library).absolute() if options.library else as_path(self._manifest.library)
        urls.allow([str(self.library)] if urls.is_url(self.library) else [])  # Its maker named it.
        listing = read_listing(self._folder)
        self._lookup = lookup.load(self._folder, listing, options.exact)
        self.files, self.windows = len(self._lookup.files), len(self._lookup.windows)
        if not self.windows:
            raise StorageError(f"The index {folder} is empty. Run `freezeframe index` again.")
        present = {key for key, file in (listing or {}).items() if file.state}
        if not unfinished and (lost := present.difference(self._lookup.files, self._manifest.rejected)):
            raise StorageError(f"The index {folder} has lost the windows of {len(lost):,} file(s). {remedy}")
        moved = self.library != as_path(self._manifest.library)
        self.indexed_files = IndexedFiles(self._folder, self.library, self._lookup.files, listing, moved)
        self.facets = Facets(self.indexed_files)
        self.signals = [VISION, *self._manifest.word_signals]
        self.words = WordFinder(self._folder, self.signals[1:], listing or {}, self._lookup, self._manifest.complete)

    def latest(self) -> Index:
        """This index; or if `freezeframe index` has since finished with its folder, the new one."""
        if file_state(self._folder / NAME) == self._state:
            return self
        with suppress(StorageError, OSError):  # It is being replaced just now.
            if IndexManifest.read(self._folder).complete:
                newer = Index(str(self._folder), self._options)
                if "_embedder" in vars(self) and newer._manifest.signature == self._manifest.signature:
                    newer._embedder = self._embedder
                return newer
        return self

    @cached_property
    def _embedder(self) -> Embedder:
        machine = MachineSettings.model_validate({"backend": self._options.backend})
        return query_embedder(self._folder, self._manifest, self._options.model, machine)

    def search(self, text: str, k: int = 10, *, signals: Signals = None, **filters: Any) -> list[Hit]:
        """The `k` moments that best fit a sentence, by all the index's `signals` or by those that are named."""
        return self.search_many([text], k, signals=signals, **filters)[0]

    def search_many(
        self, texts: Iterable[str], k: int = 10, *, signals: Signals = None, **filters: Any
    ) -> list[list[Hit]]:
        checked, chosen = Filters.of(**filters), self._chosen(signals)
        texts = [texts] if isinstance(texts, str) else list(texts)
        for number, text in enumerate(texts):
            if not isinstance(text, str):
                raise DataError(f"Text {number} is {text!r}, not a string.")
            if not 0 < len(text.strip()) <= limits.QUERY_CHARACTERS:
                which = "A query" if len(texts) == 1 else f"Query {number}"
                raise DataError(f"{which} must have from 1 to {limits.QUERY_CHARACTERS:,} characters.")
        return [hits for (hits,) in self.search_each_way(texts, k, [chosen], checked)]

    def search_each_way(
        self, texts: list[str], k: int, ways: Sequence[Sequence[str]], filters: Filters
    ) -> Iterator[list[list[Hit]]]:
        """For each text, its hits by each list of signals. It is embedded once."""
        unpictured = Query(None, {})
        pictured = self._by_picture(texts) if any(VISION in way for way in ways) else [unpictured] * len(texts)
        filters = Filters(min_score=filters.min_score, files=self.facets.matching(filters))

        def hits_for(text: str, query: Query, signals: Sequence[str]) -> list[Hit]:
            words = self.words.signal_for(text, signals, filters.files, query.signals.get(VISION))
            return self._hits(query._replace(words=words), k, filters)

        for text, query in zip(texts, pictured):
            yield [hits_for(text, query if VISION in way else unpictured, way) for way in ways]

    def protocol(self) -> dict[str, Any]:
        """What its scores depend on, for a result."""
        asked = self._manifest.asked
        return {
            "index_model": self._manifest.model,
            **{key: asked[key] for key in ("window", "stride", "precision")},
            "frames": self._embedder.frames,
            "rerank": self._embedder.shortlist_length(self._options.rerank, "eval.rerank"),
            "speech_model": self._manifest.speech_model if SPEECH in self.signals else None,
        }

    def _chosen(self, signals: Signals) -> list[str]:
        names = signals.split(",") if isinstance(signals, str) else list(signals or ())
        chosen = [name.strip() for name in names if name.strip()]
        for name in (name for name in chosen if name not in self.signals):
            fix = "Add it with index.signals." if name in SIGNALS else did_you_mean(name, self.signals)
            raise ConfigError(f"This index has no signal {name!r:.40}. {fix}")
        return chosen or self.signals

    def _by_picture(self, texts: list[str]) -> Iterator[Query]:
        own_bank = self._embedder.model.bank
        bank = own_bank.numpy() if own_bank is not None and self._options.rescore == "bank" else None
        files, shortlist = self.indexed_files, self._options.rerank
        encoded = encode_queries(texts, self._embedder, self._lookup, files, shortlist, with_bias=bank is None)
        return (Query(vector, signals_for(vector, self._lookup, bank), rerank) for vector, rerank in encoded)

    def search_like(self, path: str | os.PathLike[str], k: int = 10, **filters: Any) -> list[Hit]:
        """The `k` moments that look most like a picture or a clip."""
        checked = Filters.of(**filters)
        vector = LoadedModel(self._embedder, "").encode_video(path)[0].numpy()
        return self._hits(Query(vector, signals_for(vector, self._lookup)), k, checked)

    def more_like(self, file_id: str, time: float, k: int = 10, **filters: Any) -> list[Hit]:
        """Other moments that look like an indexed file at `time` seconds."""
        checked = Filters.of(**filters)
        file = self.indexed_files.number_of(file_id)
        row = self._lookup.row_at(file, time)
        vector, window = self._lookup.vectors[row], self._lookup.windows[row]
        middle = (window["start"] + window["end"]) / 2
        return self._hits(Query(vector, signals_for(vector, self._lookup), without=(file, middle)), k, checked)

    def path_of(self, file_id: str) -> str:
        return str(self.indexed_files.path(self.indexed_files.number_of(file_id)))

    def duration_of(self, file_id: str) -> float:
        return self._lookup.duration_of(self.indexed_files.number_of(file_id))

    def transcript(self, file_id: str) -> list[dict[str, Any]]:
        """All of a file's words: each cue's `signal`, `track`, `start`, `end` and `text`."""
        return self.words.transcript(self.indexed_files.keys[self.indexed_files.number_of(file_id)])

    def save_clip(self, hit: Mapping[str, Any], out: str | os.PathLike[str]) -> Path:
        """Saves a hit from its `start` to its `end` as an MP4 with its audio, or copies a picture, and gives the path.

        `out` is a new file, or else a folder in which the clip gets a name of its own.
        """
        return self._segment_of(hit, "save_clip takes one hit").save(expand(out))

    def save_timeline(self, hits: Iterable[Mapping[str, Any]], out: str | os.PathLike[str]) -> Path:
        """Saves hits, in their order, as a new .otio, .fcpxml or .edl file that points at the original videos."""
        target = expand(out)
        form = timelines.require_target(target)
        segments = [self._segment_of(hit, "save_timeline takes a list of hits") for hit in hits]
        write_text(target, timelines.timeline_text(segments, form, Reader()))
        return target

    def _segment_of(self, hit: Mapping[str, Any], usage: str) -> Segment:
        if not isinstance(hit, Mapping) or not hit.keys() >= {"id", "start", "end"}:
            raise DataError(f"{usage}, as a search gives it.")
        return whole_file(self, hit["id"], hit.get("version")).cut(hit["start"], hit["end"])

    def _hits(self, query: Query, k: int, filters: Filters) -> list[Hit]:
        if not isinstance(k, (int, np.integer)) or not 1 <= k <= limits.HITS:
            raise ConfigError(f"k must be from 1 to {limits.HITS:,}, not {k!r}.")
        if query.vector is None and query.words is None:
            return []
        moments = rank(query, self._lookup, int(k), self.facets.matching(filters), filters.min_score, self._is_stale)
        return [self._hit(moment, query) for moment in moments]

    def _is_stale(self, file: int) -> bool:
        has_changed = self.indexed_files.has_changed(file)
        if has_changed:
            warn_once(f"leaving out files of {self.library} that have changed. Run `freezeframe index` again.")
        return has_changed

    def _hit(self, moment: Moment, query: Query) -> Hit:
        matches = query.words.at_peak_of(moment) if query.words else []
        if matches:  # Words have times of their own, which are finer than a window's.
            duration = self._lookup.duration_of(moment.file)
            start, end = min(matches[0].start, duration), min(matches[0].end, duration)
            moment = moment._replace(start=start, end=end, best=round((start + end) / 2, 3)) if end > start else moment
        files = self.indexed_files
        if not file_state(files.path(moment.file)):
            warn_once(f"some hits are not in {self.library} now. Index it again, or pass --library if it has moved.")
        day = files.date(moment.file)
        return {
            "path": str(files.path(moment.file)),
            "start": moment.start,
            "end": moment.end,
            "best": moment.best,
            "score": moment.score,
            "id": files.id_of(moment.file),
            "version": files.version(moment.file),
            "date": day and day.isoformat(),
            "signals": [match.signal for match in matches] or [VISION],
            "words": [{key: getattr(match, key) for key in ("signal", "start", "end", "text")} for match in matches],
        }


def whole_file(index: Index, file_id: str, version: str | None) -> Segment:
    """An indexed file from start to end. It raises MediaError if the file has changed, or has another `version`."""
    files = index.indexed_files
    number = files.number_of(file_id)
    files.require_as_indexed(number, version)
    return Segment(files.path(number), files.version(number), 0, index.duration_of(file_id))
