"""`freezeframe index`: bringing an index up to date with a library."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generator, NamedTuple

import numpy as np

from freezeframe.backends.base import Backend
from freezeframe.batch import Embeddings
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import DataError, MediaError, MediaErrorKind, StorageError
from freezeframe.core.files import locked, remove_drafts
from freezeframe.core.host import cores
from freezeframe.core.parallel import map_ahead
from freezeframe.core.paths import unescape_name
from freezeframe.core.plugins import require
from freezeframe.datasets.errors import require_few
from freezeframe.datasets.library import Library, Scan
from freezeframe.inference.commits import Commits
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.rescoring import hubness
from freezeframe.inference.windows import Chunk, WindowEmbedder
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.names import require_model
from freezeframe.preprocess.table_builder import BuildResult, Outcome, TableBuilder, UpdatePolicy
from freezeframe.runs.settings import TrainConfig
from freezeframe.search import lookup, staging
from freezeframe.search.manifest import FAST_VERSION, NAME, SPEECH, STAGING, WINDOWS, IndexManifest, IndexSettings
from freezeframe.search.model import model_and_stamp
from freezeframe.search.words import fulltext, speech
from freezeframe.search.words.tables import CueTables, require_extras
from freezeframe.storage.listing import Listing, read_listing, update_listing, write_listing
from freezeframe.storage.parquet import Row
from freezeframe.storage.shards import clear_table


class _Target(NamedTuple):
    """Where a run writes."""

    folder: Path  # The index's own, or the one in which its successor is staged.
    manifest: IndexManifest
    library_before: str  # The library that the index's rows are of. The new one must be that, moved.


@dataclass
class IndexBuilder:
    model: str
    source: Library
    folder: Path
    config: TrainConfig
    settings: IndexSettings
    backend: Backend
    _file_count: int = 0
    _errors: dict[str, MediaError] = field(default_factory=dict)  # Those that this process knows of.

    @property
    def library(self) -> Path:
        return self.source.root

    @cached_property
    def _embedder(self) -> Embedder:
        """Built only if there is something to embed, or the model's files have changed."""
        logger.info(f"Back end: {self.backend.summary()}")
        built = build_model(self.config.model.model_copy(update={"init": self.model}), self.config.seed)
        return Embedder(built, self.backend, self.config.eval, self.config.data)

    def run(self, overwrite: bool, policy: UpdatePolicy) -> dict[str, Any]:
        """What was `kept`, `added`, `removed` and so on; nothing in any process but the main one."""
        distributed = self.backend.distributed
        with ExitStack() as stack, self.backend.session(), quiet(not distributed.is_main):
            stack.callback(lambda: self._embedder.close() if "_embedder" in vars(self) else None)
            if not distributed.is_main:
                self._build(self._table_in(self._share_decisions(self.folder)))
                self._cue_tables().update(self.settings.signals, {}, policy)
                return {}
            files = self.source.files()
            if not (self.folder / NAME).is_file() and any(self.folder.glob("[!.]*")):
                raise StorageError(f"{self.folder} holds files, and is not an index. Choose another folder.")
            stack.enter_context(locked(self.folder, StorageError(f"Another process is writing to {self.folder}.")))
            target = self._open_target(overwrite)
            manifest, builder = target.manifest, self._table_in(target.folder)
            listing = self._prepare(builder, files, target, replace(policy, spared=files.unlistable))
            self._share_decisions(target.folder)
            result = self._build(builder)
            errors = {**self._errors, **result.errors}
            if target.folder != self.folder:
                self._require_readable(errors, f" The index {self.folder} is as it was.")
                staging.swap_in(self.folder, manifest, listing)
            elif policy.prune:
                staging.discard(self.folder)
            self._read_dates(listing, errors)
            windows = lookup.refresh(self.folder, listing, self.settings.faiss)
            # The other signals' rows of a library that was overwritten go with its windows.
            policy = replace(policy, spared=files.unlistable, prune=policy.prune or target.folder != self.folder)
            without_words = self._read_words(manifest, listing, errors, policy)
            digests = {key: listing[key].best_hash if key in listing else "" for key in errors}
            manifest.rejected = {key: [digests[key], one.reason, one.kind.value] for key, one in sorted(errors.items())}
            manifest.complete, manifest.overwriting = True, False
            manifest.write(self.folder)
        self._require_readable(errors)
        return {
            "index": str(self.folder),
            "kept": self._file_count - len(errors) - result.written,
            "added": result.written,
            "away": len(builder.plan.away),
            "replaced": builder.plan.replaced,
            "removed": builder.plan.pruned,
            "windows": windows,
            "skipped": [{"path": error.path, "reason": error.reason} for _, error in sorted(errors.items())],
            "left_out": [{"path": path, "reason": reason} for path, reason in files.left_out.items()],
            "signals": manifest.signals,
            "words_left_out": without_words,
        }

    def _table_in(self, folder: Path) -> TableBuilder:
        return TableBuilder(folder / WINDOWS, self.backend.distributed, by_row=False)

    def _cue_tables(self) -> CueTables:
        return CueTables(self.folder, self.library, self.config, self.backend.distributed, self.settings.speech_model)

    def _read_words(
        self, manifest: IndexManifest, listing: Listing, errors: dict[str, MediaError], policy: UpdatePolicy
    ) -> list[dict[str, str]]:
        """Returns the `path` of each video whose words could not all be read, and the `reason`."""
        signals = self.settings.signals
        if SPEECH in signals and manifest.speech_model != self.settings.speech_model:
            clear_table(self.folder / SPEECH)
            manifest.speech_model = self.settings.speech_model
            manifest.write(self.folder)
        readable = {key: file for key, file in listing.items() if file.state and key not in errors}
        faults = self._cue_tables().update(signals, readable, policy)
        manifest.signals = list(signals)
        words = fulltext.path_in(self.folder)
        fulltext.refresh(words, self.folder, manifest.word_signals, listing)
        for key, fault in fulltext.faults_in(words):
            faults.append({"path": str(self.library / unescape_name(key)), "reason": unescape_name(fault)})
        return faults

    def _require_readable(self, errors: dict[str, MediaError], outcome: str = "") -> None:
        """`errors` include those of earlier runs."""
        if len(errors) >= self._file_count:
            first = f" The first is {errors[min(errors)]}." if errors else ""
            raise DataError(f"None of the {self._file_count} files in {self.library} can be read.{first}{outcome}")
        if errors:
            data = self.config.data
            require_few(str(errors[max(errors)]), len(errors), self._file_count, data.strict, data.max_skipped)

    def _open_target(self, overwrite: bool) -> _Target:
        exists = (self.folder / NAME).is_file()
        old = IndexManifest.read(self.folder) if exists else None  # Even to overwrite: it may be some other tool's.
        staged = staging.read(self.folder)
        # Without --overwrite, only another model or library shows that the staged index is meant.
        resumes_staged = bool(old and staged and self._is_meant(staged) and not self._is_meant(old))
        earlier = None if overwrite else staged if resumes_staged else old
        self._pin_model(earlier)
        if earlier:
            self._keep_settings_of(earlier)
        elif "features" not in self.settings.model_fields_set and self._embedder.model.architecture.query_scoring:
            self.settings = self.settings.model_copy(update={"features": True})
        if self.settings.faiss:
            require("faiss", "index.faiss", "faiss-cpu")
        require_extras(self.settings.signals)
        if SPEECH in self.settings.signals:
            require_model(self.settings.speech_model)
            pinned = Commits([old.speech_model] if old and old.speech_model else []).pin(self.settings.speech_model)
            self.settings = self.settings.model_copy(update={"speech_model": pinned})
            if not old or old.speech_model != pinned:  # A bad model is refused before any picture is embedded.
                speech.converted(pinned)
        new = self._manifest(earlier)
        if old:
            new.signals, new.speech_model = old.signals, old.speech_model
        remove_drafts(self.folder)
        if old is None:
            new.write(self.folder)
            return _Target(self.folder, new, new.library)
        if earlier is old and not old.is_outdated:
            new.rejected, new.ran_with = old.rejected, old.ran_with
            return _Target(self.folder, replace(new, complete=old.complete, overwriting=old.overwriting), old.library)
        if old.overwriting and old.has_same_job(new):
            return _Target(self.folder, replace(new, overwriting=True), new.library)
        if earlier is old:
            logger.info(f"An earlier eval.precision=fast made {self.folder}, so its files are embedded again.")
        if staged and staged.has_same_job(new):
            new.ran_with = staged.ran_with
        else:
            staging.discard(self.folder)
        return _Target(self.folder / STAGING, new, old.library if earlier is old else new.library)

    def _is_meant(self, manifest: IndexManifest) -> bool:
        """Whether it is of this run's library and model."""
        model, model_stamp = model_and_stamp(self.model)
        ours = (str(self.library), Commits([manifest.model]).recorded_for(model), model_stamp)
        return (manifest.library, manifest.model, manifest.model_stamp) == ours

    def _pin_model(self, earlier: IndexManifest | None) -> None:
        """A hub name gets the commit that made the `earlier` index, or else the hub's latest."""
        commits = Commits([earlier.model, earlier.model_settings.get("tokenizer") or ""] if earlier else [])
        self.model = commits.pin(self.model)
        if tokenizer := self.config.model.tokenizer:
            model = self.config.model.model_copy(update={"tokenizer": commits.pin(tokenizer)})
            self.config = self.config.model_copy(update={"model": model})

    def _keep_settings_of(self, earlier: IndexManifest) -> None:
        """What is not given again stays as it was."""
        before = {**{key: earlier.asked[key] for key in ("window", "stride", "features")}, "faiss": earlier.faiss}
        before.update({key: value for key in ("signals", "speech_model") if (value := getattr(earlier, key))})
        self.settings = self.settings.model_copy(update={**before, **self.settings.model_dump(exclude_unset=True)})
        embedding = self.config.eval
        if earlier.is_fast and "precision" not in embedding.model_fields_set:
            self.config = self.config.model_copy(update={"eval": embedding.model_copy(update={"precision": "fast"})})

    def _manifest(self, earlier: IndexManifest | None) -> IndexManifest:
        """It raises if this run's windows would not go with those of the `earlier` manifest."""
        config = self.config
        model, model_stamp = model_and_stamp(self.model)
        new = IndexManifest(
            library=str(self.library),
            model=model,
            model_stamp=model_stamp,
            model_settings=config.model.model_dump(mode="json", exclude_unset=True),
            asked={**self._window_settings, "frames": config.eval.frames, "precision": config.eval.precision},
            signature={},
            faiss=self.settings.faiss,
        )
        if earlier and earlier.complete and not earlier.is_outdated and earlier.is_fast == new.is_fast:
            new.asked["precision"] = earlier.asked["precision"]
            inputs = ("model", "model_stamp", "model_settings", "asked")
            if all(getattr(earlier, key) == getattr(new, key) for key in inputs):
                return replace(new, signature=earlier.signature)
        self._embedder.shortlist_length(int(self.settings.features), "index.features")
        if earlier:
            self._require_same(earlier)
        new.asked["precision"] = self._embedder.spec.precision
        return replace(new, signature={**self._signature(), "fast": FAST_VERSION if new.is_fast else None})

    @property
    def _window_settings(self) -> dict[str, Any]:
        settings = self.settings
        return {"window": settings.window, "stride": settings.effective_stride, "features": settings.features}

    def _signature(self) -> dict[str, Any]:
        return {**self._window_settings, **self._embedder.spec.for_index()}

    def _require_same(self, manifest: IndexManifest) -> None:
        if found := manifest.differences_from(self._signature()):
            raise StorageError(f"The index {self.folder} was made with {found}. Pass --overwrite to make it afresh.")
        # Other precisions differ by rounding alone, but `fast` leaves out frames and tokens.
        if manifest.is_outdated or manifest.is_fast == (self._embedder.spec.precision == "fast"):
            return
        if manifest.is_fast and self.config.eval.precision == "fast":
            raise StorageError(
                f"The index {self.folder} was made with eval.precision=fast, which {self.backend.capabilities.devices} "
                "cannot run. Set backend=cpu or cuda, or pass --overwrite to make it afresh."
            )
        raise StorageError(
            f"The index {self.folder} was made {'with' if manifest.is_fast else 'without'} eval.precision=fast. "
            "Pass --overwrite to make it afresh."
        )

    def _prepare(self, builder: TableBuilder, files: Scan, target: _Target, policy: UpdatePolicy) -> Listing:
        """Plans the work, and marks the target as unfinished if there is any."""
        folder, manifest, library_before = target
        is_staged, moved = folder != self.folder, library_before != str(self.library)
        before = read_listing(folder) or read_listing(self.folder) or {}
        listing = update_listing(files.paths, before, policy.prune or is_staged or manifest.overwriting, moved)
        keys = dict.fromkeys(key for key in files.paths if key in listing and listing[key].state)
        plan = builder.prepare(keys, listing, policy)
        if moved:
            over_old_rows = self._table_in(self.folder).prepare(keys, listing, policy) if is_staged else plan
            if over_old_rows.is_other_collection():
                raise StorageError(
                    f"{self.folder} is the index of {library_before}. Choose another, or pass --overwrite."
                )
        for key in files.paths.keys() - keys.keys() - plan.away:  # A dangling link is away, if it was ever there.
            self._errors[key] = MediaError(files.paths[key], "the file does not exist", MediaErrorKind.MISSING)
        self._file_count = len(keys) + len(self._errors)
        for key, digest in list(plan.to_compute.items()):
            if (error := manifest.permanent_error(key, digest)) is not None:
                self._errors[key] = error
                del plan.to_compute[key]
        if plan.to_compute:  # The manifest may have been made without a look at the model or the back end.
            self._require_same(manifest)
            spec = self._embedder.spec
            manifest.asked["precision"] = spec.precision
            if spec.ran_with not in manifest.ran_with:
                manifest.ran_with.append(spec.ran_with)
        if builder.has_work or listing != before:
            manifest.complete = False
            manifest.write(folder)
            write_listing(folder, listing)
        return listing

    def _share_decisions(self, folder: Path) -> Path:
        """Gives every process what the main one, which alone reads the manifest, has decided, and its `folder`."""
        decided = (folder.relative_to(self.folder), self.model, self._file_count, self.settings, self.config)
        shared = self.backend.distributed.all_gather_object(decided)[0]
        within, self.model, self._file_count, self.settings, self.config = shared
        return self.folder / within

    def _build(self, builder: TableBuilder) -> BuildResult:
        data = self.config.data
        own_count = math.ceil(self._file_count / self.backend.distributed.world_size)
        failed = []

        def count(key: str, error: MediaError) -> None:
            failed.append(key)
            require_few(str(error), len(failed), own_count, data.strict, data.max_skipped)

        return builder.build(self._windows, count, "indexing")

    def _windows(self, keys: list[str]) -> Generator[Outcome, None, None]:
        embedder, settings = self._embedder, self.settings
        key_of = {str(self.library / unescape_name(key)): key for key in keys}
        rows: list[Row] = []
        error = None
        chunks = WindowEmbedder(embedder, settings.features, with_cuts=True).embed_files(
            key_of, settings.window, settings.effective_stride
        )
        with closing(chunks):
            for chunk, embeddings in chunks:
                key = key_of[chunk.path]
                error = error or chunk.error
                if embeddings is not None:
                    rows += _rows(embedder.model, chunk, embeddings)
                if chunk.ends_file:
                    yield Outcome(key, rows, error)
                    rows, error = [], None
                else:
                    yield Outcome(key, note=f"{chunk.windows[-1].end:.0f} s into {key}")

    def _read_dates(self, listing: Listing, errors: dict[str, MediaError]) -> None:
        """Reads the recording dates that the listing still lacks."""
        keys = [key for key, file in listing.items() if file.state and file.recorded is None and key not in errors]
        if not keys:
            return
        reader = Reader(deadline=self.config.data.deadline)

        def date_of(key: str) -> str | None:
            try:
                return reader.recording_date(str(self.library / unescape_name(key)))
            except MediaError as error:
                return None if error.kind.is_transient else ""

        workers = min(cores(), 8)
        with ThreadPoolExecutor(workers) as pool:
            for key, day in zip(keys, map_ahead(pool, date_of, keys, workers)):
                listing[key] = listing[key]._replace(recorded=day)
        write_listing(self.folder, listing)


def _rows(model: ModelBundle, chunk: Chunk, embeddings: Embeddings) -> list[Row]:
    """One for each window. The column `popularity` holds its hubness, for QB-Norm."""
    vectors = embeddings.vector.numpy()
    offsets = np.zeros(len(vectors)) if model.bank is None else hubness(vectors, model.bank.numpy(), model.temperature)
    bounds = np.round([(window.start, window.end) for window in chunk.windows], 3).tolist()
    rows: list[Row] = []
    cuts = np.split(chunk.cuts, np.searchsorted(chunk.cuts, [start for start, _ in bounds[1:]]))
    for (start, end), vector, offset, own_cuts in zip(bounds, vectors, offsets.tolist(), cuts):
        rows.append({"start": start, "end": end, "embedding": vector, "popularity": offset, "cuts": own_cuts})
    if embeddings.tokens is not None:
        for row, tokens in zip(rows, embeddings.tokens.half().numpy()):
            row["features"] = tokens
    return rows
