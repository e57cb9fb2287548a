"""`freezeframe index`: bringing an index up to date with a library."""

from __future__ import annotations

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generator

import numpy as np

from freezeframe.backends.base import Backend
from freezeframe.batch import Embeddings
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import DataError, MediaError, MediaErrorKind, StorageError
from freezeframe.core.files import locked, remove_drafts
from freezeframe.core.fingerprints import stamp_of
from freezeframe.core.host import cores, map_ahead
from freezeframe.core.paths import expand, unescape_name
from freezeframe.core.plugins import require
from freezeframe.datasets.errors import require_few
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.rescoring import hubness
from freezeframe.inference.windows import Chunk, WindowEmbedder
from freezeframe.media.reading import Reader
from freezeframe.models.building import build_model
from freezeframe.models.dual_encoder import Model
from freezeframe.models.settings import find_model
from freezeframe.models.tensors import fingerprint_tensors
from freezeframe.preprocess.table_builder import BuildResult, Outcome, TableBuilder, UpdatePolicy
from freezeframe.search import lookup
from freezeframe.search.library import Scan, scan
from freezeframe.search.manifest import NAME, WINDOWS, IndexManifest, IndexSettings
from freezeframe.store.manifest import Listing, read_listing, update_listing, write_listing
from freezeframe.store.parquet import Row
from freezeframe.training.settings import Job


@dataclass
class IndexBuilder:
    model: str
    library: Path
    folder: Path
    job: Job
    settings: IndexSettings
    backend: Backend
    _file_count: int = 0
    _errors: dict[str, MediaError] = field(default_factory=dict)  # Those that this process knows of.

    @cached_property
    def _embedder(self) -> Embedder:
        """Built only if there is something to embed, or the model's files have changed."""
        logger.info(f"Back end: {self.backend.summary()}")
        built = build_model(self.job.model.model_copy(update={"init": self.model}), self.job.seed)
        return Embedder(built, self.backend, self.job.eval, self.job.data)

    def run(self, overwrite: bool, policy: UpdatePolicy) -> dict[str, Any]:
        """What was `kept`, `added`, `away`, `removed` and `skipped`; nothing in any process but the main one."""
        distributed = self.backend.distributed
        builder = TableBuilder(self.folder / WINDOWS, distributed, by_row=False)
        with ExitStack() as stack, self.backend.session(), quiet(not distributed.is_main):
            stack.callback(lambda: self._embedder.close() if "_embedder" in vars(self) else None)
            if not distributed.is_main:
                self._build(builder)
                return {}
            files = scan(self.library)
            stack.enter_context(locked(self.folder, StorageError(f"Another process is writing to {self.folder}.")))
            manifest, library_before = self._open_manifest(overwrite)
            listing = self._prepare(builder, files, manifest, library_before, policy)
            result = self._build(builder)
            errors = {**self._errors, **result.errors}
            self._read_dates(listing, errors)
            windows = lookup.refresh(self.folder, self.settings.faiss)
            stamps = {key: listing[key].fingerprint if key in listing else "" for key in errors}
            manifest.rejected = {key: [stamps[key], one.reason, one.kind.value] for key, one in sorted(errors.items())}
            manifest.complete, manifest.overwriting = True, False
            manifest.write(self.folder)
        if windows == 0:
            first = f" The first is {errors[min(errors)]}." if errors else ""
            raise DataError(f"None of the {len(files.paths)} files in {self.library} can be read.{first}")
        if errors:  # Those of earlier runs count too.
            data = self.job.data
            require_few(str(errors[max(errors)]), len(errors), self._file_count, data.strict, data.max_skipped)
        return {
            "index": str(self.folder),
            "kept": self._file_count - len(errors) - result.written,
            "added": result.written,
            "away": len(builder.plan.away),
            "removed": builder.plan.pruned,
            "windows": windows,
            "skipped": [{"path": error.path, "reason": error.reason} for _, error in sorted(errors.items())],
        }

    def _open_manifest(self, overwrite: bool) -> tuple[IndexManifest, str]:
        """The manifest that the index is to have, and the library that its rows are of."""
        exists = (self.folder / NAME).is_file()
        if not exists and any(self.folder.glob("[!.]*")):
            raise StorageError(f"{self.folder} holds files, and is not an index. Choose another folder.")
        old = IndexManifest.read(self.folder) if exists else None  # Even to overwrite: it may be some other tool's.
        if old and not overwrite:  # What is not given again stays as it was.
            before = {**{key: old.asked[key] for key in ("window", "stride", "features")}, "faiss": old.faiss}
            self.settings = self.settings.model_copy(update={**before, **self.settings.model_dump(exclude_unset=True)})
            self._keep_fast_embedding(was_fast=old.asked["precision"] == "fast")
        if self.settings.faiss:
            require("faiss", "index.faiss", "faiss-cpu")
        new = self._manifest(None if overwrite else old)
        remove_drafts(self.folder)
        same_job = old and (old.library, old.asked, old.signature) == (new.library, new.asked, new.signature)
        if old and (not overwrite or (old.overwriting and same_job)):
            self._require_same(old, new.signature)
            return replace(new, rejected=old.rejected, complete=old.complete, overwriting=old.overwriting), old.library
        shutil.rmtree(self.folder / WINDOWS, ignore_errors=True)
        new.overwriting = overwrite
        new.write(self.folder)
        return new, new.library

    def _keep_fast_embedding(self, was_fast: bool) -> None:
        """Other precisions differ by rounding alone, but `fast` leaves out frames, so an index cannot mix it in."""
        embedding = self.job.eval
        if was_fast and "precision" not in embedding.model_fields_set:
            self.job = self.job.model_copy(update={"eval": embedding.model_copy(update={"precision": "fast"})})
        elif was_fast != (embedding.precision == "fast"):
            raise StorageError(
                f"The index {self.folder} was made {'with' if was_fast else 'without'} eval.precision=fast. "
                "Pass --overwrite to make it afresh."
            )

    def _manifest(self, old: IndexManifest | None) -> IndexManifest:
        path, job = expand(self.model), self.job
        weights = sorted((find_model(path) or path).glob("*.safetensors")) or [path]
        windows = {
            "window": self.settings.window,
            "stride": self.settings.effective_stride,
            "features": self.settings.features,
        }
        new = IndexManifest(
            library=str(self.library),
            model=str(path.resolve()) if path.exists() else self.model,
            model_stamp=" ".join(map(stamp_of, weights)),
            model_settings=job.model.model_dump(mode="json", exclude_unset=True),
            asked={**windows, "frames": job.eval.frames, "precision": job.eval.precision},
            signature={},
            faiss=self.settings.faiss,
        )
        inputs = ("model", "model_stamp", "model_settings", "asked")
        if old and old.complete and all(getattr(old, key) == getattr(new, key) for key in inputs):
            return replace(new, signature=old.signature)
        self._embedder.shortlist_length(int(self.settings.features), "index.features")
        return replace(new, signature={**windows, **signature_of(self._embedder)})

    def _require_same(self, manifest: IndexManifest, signature: dict[str, Any]) -> None:
        if found := manifest.differences_from(signature):
            raise StorageError(f"The index {self.folder} was made with {found}. Pass --overwrite to make it afresh.")

    def _prepare(
        self, builder: TableBuilder, files: Scan, manifest: IndexManifest, library_before: str, policy: UpdatePolicy
    ) -> Listing:
        """Plans the work, and marks the index as unfinished if there is any."""
        before = read_listing(self.folder) or {}
        listing = update_listing(files.paths, before, forget=policy.prune or manifest.overwriting)
        keys = dict.fromkeys(key for key in files.paths if key in listing and listing[key].state)
        plan = builder.prepare(keys, listing, lambda key: policy.prune and not key.startswith(files.unlistable))
        if library_before != str(self.library) and plan.is_other_collection():
            raise StorageError(f"{self.folder} is the index of {library_before}. Choose another, or pass --overwrite.")
        if not policy.replace and (swapped := plan.swapped_folder()) is not None:
            raise StorageError(
                f"{self.folder} is the index of other files with the same names as those in {self.library / swapped}. "
                "Choose another, or if these are to replace them, pass --replace."
            )
        for key in files.paths.keys() - keys.keys() - plan.away:  # A dangling link is away, if it was ever there.
            self._errors[key] = MediaError(files.paths[key], "the file does not exist", MediaErrorKind.MISSING)
        self._file_count = len(keys) + len(self._errors)
        for key, stamp in list(plan.to_compute.items()):
            if (error := manifest.permanent_error(key, stamp)) is not None:
                self._errors[key] = error
                del plan.to_compute[key]
        if plan.to_compute:  # A hub model has no stamp to go by.
            self._require_same(manifest, signature_of(self._embedder))
        if builder.has_work or listing != before:
            manifest.complete = False
            manifest.write(self.folder)
            write_listing(self.folder, listing)
        return listing

    def _build(self, builder: TableBuilder) -> BuildResult:
        distributed, data = self.backend.distributed, self.job.data
        decided = (self._file_count, self.settings, self.job.eval)  # Only the main process has read the manifest.
        self._file_count, self.settings, embedding = distributed.all_gather_object(decided)[0]
        self.job = self.job.model_copy(update={"eval": embedding})
        own_count = math.ceil(self._file_count / distributed.world_size)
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
        chunks = WindowEmbedder(embedder, settings.features).embed_files(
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
        reader = Reader(deadline=self.job.data.deadline)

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


def _rows(model: Model, chunk: Chunk, embeddings: Embeddings) -> list[Row]:
    """One for each window. The column `popularity` holds its hubness, for QB-Norm."""
    vectors = embeddings.vector.numpy()
    offsets = np.zeros(len(vectors)) if model.bank is None else hubness(vectors, model.bank.numpy(), model.temperature)
    bounds = np.round([(window.start, window.end) for window in chunk.windows], 3).tolist()
    rows: list[Row] = []
    for (start, end), vector, offset in zip(bounds, vectors, offsets.tolist()):
        rows.append({"start": start, "end": end, "embedding": vector, "popularity": offset})
    if embeddings.tokens is not None:
        for row, tokens in zip(rows, embeddings.tokens.half().numpy()):
            row["features"] = tokens
    return rows


def signature_of(embedder: Embedder) -> dict[str, Any]:
    """The properties of a model that an index's embeddings depend on."""
    model = embedder.model
    return {
        "weights": model.fingerprint(),
        "bank_captions": 0 if model.bank is None else len(model.bank),
        "bank": None if model.bank is None else fingerprint_tensors({"bank": model.bank}),
        "frames": embedder.frames,
        "image_size": model.architecture.video.size,
        "preprocessing": model.architecture.preprocess.model_dump(mode="json"),
    }
