"""`freezeframe index`: bringing an index up to date with a library."""

from __future__ import annotations

import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from freezeframe.backends.base import Backend
from freezeframe.core.console import Bar, quiet, say, warn
from freezeframe.core.errors import DataError, StorageError
from freezeframe.core.files import expand, remove_drafts, stamp_of
from freezeframe.core.locks import locked
from freezeframe.core.optional import require
from freezeframe.core.signals import deferred_signals
from freezeframe.datasets.faults import require_few
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.hubs import popularity
from freezeframe.models.building import build_model
from freezeframe.models.fingerprint import fingerprint
from freezeframe.models.formats.folder import find_model
from freezeframe.search import lookup
from freezeframe.search.library import scan
from freezeframe.search.manifest import NAME, WINDOWS, IndexManifest
from freezeframe.search.settings import IndexSettings
from freezeframe.search.windows import chunk_loader, embed_chunks
from freezeframe.store import shards
from freezeframe.store.manifest import differences
from freezeframe.training.settings import Job


@dataclass
class Indexing:
    model: str
    library: Path
    folder: Path
    job: Job
    settings: IndexSettings
    backend: Backend
    _before: str | None = None  # The library that the index had.

    @cached_property
    def _embedder(self) -> Embedder:
        """Built only if there is something to embed, or the model's files have changed."""
        say(f"Back end: {self.backend.summary()}")
        built = build_model(self.job.model.model_copy(update={"init": self.model}), self.job.seed)
        return Embedder(built, self.backend, self.job.eval, self.job.data)

    def run(self, overwrite: bool) -> dict[str, Any]:
        """What was `kept`, `added`, `removed` and `skipped`; nothing in a process that is not the writer."""
        team = self.backend.team
        with ExitStack() as stack, self.backend.session(), quiet(not team.is_writer):
            stack.callback(lambda: self._embedder.close() if "_embedder" in vars(self) else None)
            if not team.is_writer:
                orders: tuple[dict[str, str], int, IndexSettings] = ({}, 0, self.settings)
                todo, total, self.settings = team.gather(orders)[0]
                team.gather(self._embed(todo, total))
                return {}
            files = scan(self.library)
            stack.enter_context(locked(self.folder, StorageError(f"Another process is writing to {self.folder}.")))
            manifest = self._opened(overwrite)
            todo, kept, removed = self._outstanding(files, manifest)
            team.gather((todo, len(files), self.settings))
            failed = {key: why for part in team.gather(self._embed(todo, len(files))) for key, why in part.items()}
            manifest.rejected.update({key: [todo[key], why] for key, why in failed.items()})
            windows = lookup.refresh(self.folder, self.settings.faiss)
            manifest.complete = True
            manifest.write(self.folder)
        if windows == 0:
            raise DataError(f"None of the {len(files)} files in {self.library} can be read.")
        skipped = [
            {"path": str(self.library / key), "reason": why} for key, (_, why) in sorted(manifest.rejected.items())
        ]
        if skipped:  # Those of earlier runs count too.
            data = self.job.data
            require_few(
                "{path}: {reason}".format(**skipped[-1]), len(skipped), len(files), data.strict, data.max_skipped
            )
        counts = {"kept": kept, "added": len(todo) - len(failed), "removed": removed, "windows": windows}
        return {"index": str(self.folder), **counts, "skipped": skipped}

    def _opened(self, overwrite: bool) -> IndexManifest:
        exists = (self.folder / NAME).is_file()
        if not exists and any(self.folder.glob("[!.]*")):
            raise StorageError(f"{self.folder} holds files, and is not an index. Choose another folder.")
        old = IndexManifest.read(self.folder) if exists else None  # Even to overwrite: it may be some other tool's.
        old = None if overwrite else old
        if old:  # What is not given again stays as it was.
            before = {**{key: old.asked[key] for key in ("window", "stride", "features")}, "faiss": old.faiss}
            given = self.settings.model_dump(exclude_unset=True)
            self.settings = self.settings.model_copy(update={**before, **given})
        if self.settings.faiss:
            require("faiss", "index.faiss", "faiss-cpu")
        self._before = old.library if old else None
        path, job = expand(self.model), self.job
        weights = sorted((find_model(path) or path).glob("*.safetensors")) or [path]
        windows = {"window": self.settings.window, "stride": self.settings.step, "features": self.settings.features}
        new = IndexManifest(
            library=str(self.library),
            model=str(path.resolve()) if path.exists() else self.model,
            model_stamp=" ".join(map(stamp_of, weights)),
            model_settings=job.model.model_dump(mode="json", exclude_unset=True),
            asked={**windows, "frames": job.eval.frames, "precision": job.eval.precision},
            signature={},
            faiss=self.settings.faiss,
        )
        as_before = old and all(
            getattr(old, key) == getattr(new, key) for key in ("model", "model_stamp", "model_settings", "asked")
        )
        if old and as_before and old.complete:
            new.signature = old.signature
        else:
            self._embedder.shortlist(int(self.settings.features), "index.features")
            new.signature = {**windows, **signature_of(self._embedder)}
        if old:
            self._require_same(old.signature, new.signature)
            new.rejected, new.complete = old.rejected, old.complete
        else:
            shutil.rmtree(self.folder / WINDOWS, ignore_errors=True)
        remove_drafts(self.folder)
        remove_drafts(self.folder / WINDOWS)
        return new

    def _require_same(self, stored: dict[str, Any], wanted: dict[str, Any]) -> None:
        if found := differences(stored, wanted):
            raise StorageError(f"The index {self.folder} was made with {found}. Pass --overwrite to make it afresh.")

    def _outstanding(self, files: dict[str, str], manifest: IndexManifest) -> tuple[dict[str, str], int, int]:
        """The files to embed with their stamps, how many stay, and how many went, once stale rows are dropped."""
        damaged: list[Path] = []
        held = dict(shards.stamps_in(self.folder / WINDOWS, damaged.append))
        stale = dict.fromkeys(key for key, stamp in held.items() if files.get(key) != stamp)
        if self._before not in (None, str(self.library)) and 2 * len(held.keys() & files.keys()) < len(held):
            raise StorageError(f"{self.folder} is the index of {self._before}. Choose another, or pass --overwrite.")
        # A file that took too long may only have met a busy machine, and permissions are not in a stamp.
        manifest.rejected = {
            key: entry
            for key, entry in manifest.rejected.items()
            if files.get(key) == entry[0] and "data.deadline" not in entry[1] and not entry[1].startswith("the file ")
        }
        todo = {key: stamp for key, stamp in files.items() if held.get(key) != stamp and key not in manifest.rejected}
        if todo:  # A hub model has no stamp to go by.
            self._require_same(manifest.signature, signature_of(self._embedder))
        manifest.complete = manifest.complete and not (todo or stale or damaged)
        manifest.write(self.folder)
        for path in damaged:
            warn(f"{path} is damaged, so its files are indexed again.")
            path.unlink()
        for path in shards.shards_in(self.folder / WINDOWS) if stale else []:
            shards.rekey(path, stale)
        return todo, len(held) - len(stale), len(stale.keys() - files.keys())

    def _embed(self, todo: dict[str, str], total: int) -> dict[str, str]:
        """Writes the windows of this process's share, and gives the reason for each file that has none.

        `total` is the number of files in the library.
        """
        keys = {str(self.library / key): key for key in self.backend.team.share_of(list(todo))}
        if not keys:
            return {}
        embedder, settings, data = self._embedder, self.settings, self.job.data
        share = -(-total // self.backend.team.size)
        loader = chunk_loader(embedder, settings.window, settings.step)
        failed: dict[str, str] = {}
        rows: list[dict[str, Any]] = []
        table, chunks = shards.ShardWriter(self.folder / WINDOWS, by_row=False), loader.chunks(keys)
        with deferred_signals() as stop, closing(chunks), closing(table), Bar("indexing", len(keys)) as bar:
            for chunk, embedded in embed_chunks(embedder, chunks, settings.features):
                vectors = embedded[:, 0]
                key, rows = keys[chunk.path], [] if chunk.first else rows
                if chunk.fault is not None and key not in failed:
                    failed[key] = chunk.fault
                    require_few(f"{chunk.path}: {chunk.fault}", len(failed), share, data.strict, data.max_skipped)
                bank = embedder.bank
                hubs = (
                    np.zeros(len(vectors)) if bank is None else popularity(vectors, bank.numpy(), embedder.temperature)
                )
                rows += [
                    {"start": start, "end": end, "embedding": row[0].copy(), "popularity": hub, **_features(row)}
                    for (start, end), row, hub in zip(chunk.bounds.round(3).tolist(), embedded, hubs.tolist())
                ]
                if chunk.last and key not in failed:
                    table.add(key, todo[key], *rows)
                bar.advance(int(chunk.last), f"{chunk.bounds[-1, 1]:.0f} s into {key}" if len(vectors) else "")
                stop.honour()
        stop.honour()  # One may have come while the last shard was written.
        return failed


def _features(row: np.ndarray) -> dict[str, np.ndarray]:
    return {"features": row[1:].astype(np.float16)} if len(row) > 1 else {}


def signature_of(embedder: Embedder) -> dict[str, Any]:
    """What an index's vectors take from a model."""
    model = embedder.model
    return {
        "weights": fingerprint(model.network),
        "bank_captions": 0 if model.bank is None else len(model.bank),
        "frames": embedder.viewer.frames,
        "image_size": model.architecture.video.size,
    }
