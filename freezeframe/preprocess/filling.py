"""Bringing one store up to date with a catalogue. A kill at any moment loses only what was not yet in a shard."""

from __future__ import annotations

import json
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from freezeframe.backends.team import Team
from freezeframe.core.console import Bar, warn
from freezeframe.core.errors import MediaError, ModelError, StorageError
from freezeframe.core.files import remove_drafts, stamp_of
from freezeframe.core.locks import locked
from freezeframe.core.signals import deferred_signals
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.faults import Skipped
from freezeframe.datasets.loader import load_batches
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.stored import CAPTIONS, Store
from freezeframe.datasets.texts import texts_of
from freezeframe.media.reading import Reader
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.store import shards
from freezeframe.store.manifest import Manifest, differences, is_store
from freezeframe.store.parquet import write_parquet


@dataclass(frozen=True)
class _Items:
    """A dataset of (number, what the extractor's loader gave, or its MediaError)."""

    keys: pa.Array
    load: Callable[[Any], Any]
    catalogue: Catalogue | None  # None for captions.
    files: Reader

    def __getitem__(self, number: int) -> tuple[int, Any]:
        key = self.keys[number].as_py()
        try:
            item = key if self.catalogue is None else Clip(key, self.catalogue.source(number) or self.files, self.files)
            return number, self.load(item)
        except MediaError as error:
            return number, error

    def collate(self, samples: list[Any]) -> Any:
        return samples


@dataclass(frozen=True)
class FilledStore:
    store: Store
    tables: dict[str, dict[str, Any]]


@dataclass
class Filling:
    folder: Path
    catalogue: Catalogue
    set_of_caption: np.ndarray | None
    extractors: Mapping[str, Extractor]
    team: Team
    workers: int
    batch_size: int
    data: DataSettings

    def run(self, is_cache: bool) -> FilledStore:
        """For each extractor: how many were `kept` from before, `read` now, and of those `written` and `rejected`."""
        writer = self.team.is_writer
        with locked(self.folder) if writer else nullcontext():
            manifest = self._opened() if writer else Manifest()
            if writer and not is_cache:
                self._require_same_data()
            skipped = Skipped(self.catalogue, self.data.strict, self.data.max_skipped)
            reports = {
                name: self._fill(name, extractor, manifest, skipped) for name, extractor in self.extractors.items()
            }
            if writer:
                self._finish(manifest, reports)
            self.team.gather(None)
            store = Store(self.folder)  # Before another run can take the lock, and change what it lists.
            self.team.gather(None)
        return FilledStore(store, reports)

    def _opened(self) -> Manifest:
        if not is_store(self.folder) and any(self.folder.glob("[!.]*")):
            raise StorageError(f"{self.folder} holds files, and is not a store. Choose another folder.")
        manifest = Manifest.read(self.folder) if is_store(self.folder) else Manifest()
        for name in manifest.signatures.keys() - self.extractors.keys():
            raise StorageError(
                f"The store {self.folder} also holds '{name}', which would fall out of date. "
                "Add that to preprocess.extractors, or choose another folder."
            )
        for name, extractor in self.extractors.items():
            signature = json.loads(json.dumps(extractor.signature()))
            manifest.complete &= name in manifest.signatures
            if found := differences(manifest.signatures.setdefault(name, signature), signature):
                raise StorageError(
                    f"The '{name}' rows of the store {self.folder} were made with {found}. Choose another folder."
                )
        for folder in (self.folder, *(self.folder / name for name in self.extractors)):
            remove_drafts(folder)
        return manifest

    def _require_same_data(self) -> None:
        """A store may hold the only copy of its captions, and those are about to be replaced."""
        if not (self.folder / CAPTIONS).is_file():
            return
        before = pq.read_table(self.folder / CAPTIONS, columns=["video"])["video"]
        old, new = (
            pc.unique(pc.replace_substring_regex(paths, "^.*/", "")) for paths in (before, self.catalogue.paths)
        )
        staying = pc.is_in(old, value_set=new).true_count
        if staying == 0:
            raise StorageError(f"The store {self.folder} holds other videos. Choose another folder, or delete it.")
        if staying < len(old):
            warn(f"{len(old) - staying:,} video(s) are no longer listed, and leave the data of {self.folder}.")

    def _fill(self, name: str, extractor: Extractor, manifest: Manifest, skipped: Skipped) -> dict[str, Any]:
        of_videos = extractor.subject == "video"
        keys = self.catalogue.paths if of_videos else pc.unique(self.catalogue.captions)
        # The writer decides for all, before any of them adds a shard.
        outstanding = self._outstanding(name, keys, of_videos, manifest) if self.team.is_writer else ([], [])
        todo, stamps = self.team.gather(outstanding)[0]
        mine, stamp_by_number = todo[self.team.rank :: self.team.size], dict(zip(todo, stamps))
        items = _Items(keys, extractor.loader(), self.catalogue if of_videos else None, extractor.context.files)
        loading = load_batches(items, mine, self.batch_size * (1 if of_videos else 8), self.workers if of_videos else 0)
        written, rejected = 0, {}
        table, bar = shards.ShardWriter(self.folder / name), Bar(name, len(mine))
        with loading as batches, deferred_signals() as stop, closing(table), bar:
            for batch in batches:
                good: dict[int, Any] = {}
                for number, item in batch:
                    if isinstance(item, MediaError):
                        rejected[keys[number].as_py()] = item.reason
                        if of_videos:
                            skipped.add(number, item)
                    else:
                        good[number] = item
                for number, row in zip(good, extractor.extract(list(good.values())) if good else []):
                    _require_finite(name, keys[number].as_py(), row)
                    table.add(keys[number].as_py(), stamp_by_number[number], row)
                    written += 1
                bar.advance(len(batch))
                stop.honour()
        stop.honour()  # One may have come while the last shard was written.
        shares = self.team.gather((written, rejected))
        return {
            "kept": len(keys) - len(todo),
            "read": len(todo),
            "written": sum(count for count, _ in shares),
            "rejected": [
                {"path": k, "reason": why} for k, why in sorted(i for _, part in shares for i in part.items())
            ],
        }

    def _outstanding(
        self, name: str, keys: pa.Array, of_videos: bool, manifest: Manifest
    ) -> tuple[list[int], list[str]]:
        """The numbers and stamps of the keys that lack a row, once the rows of changed files are gone."""

        damaged: list[Path] = []
        held = dict(shards.stamps_in(self.folder / name, damaged.append))
        todo: list[Any] = []
        stamps: list[Any] = []
        changes: dict[str, str | None] = {}  # Rows to drop, or to give another key.
        for number, key in enumerate(texts_of(keys)):
            stamp, before = stamp_of(key) if of_videos else "", held.pop(key, None)
            # A row outlives its file: the originals may be on a disk that is not mounted.
            if before is not None and stamp and stamp != before:
                changes[key] = None
            if before is None or key in changes:
                todo.append(number)
                stamps.append(stamp)
        # What is still held is not listed. One with a new file's name and stamp, whose own file is gone, has moved.
        gone = {key: stamp for key, stamp in held.items() if stamp and not stamp_of(key)}
        unlisted = {(Path(key).name, stamp): key for key, stamp in gone.items()}
        if gone and len(unlisted) == len(gone):  # Else names and stamps do not tell them apart.
            found = [unlisted.pop((Path(keys[n].as_py()).name, stamp), None) for n, stamp in zip(todo, stamps)]
            changes.update({old: keys[n].as_py() for n, old in zip(todo, found) if old})
            todo, stamps = ([item for item, old in zip(items, found) if not old] for items in (todo, stamps))
        # Rows that are only added leave a finished store usable as it was, whatever becomes of this run.
        if changes or damaged or not manifest.complete:
            manifest.complete = False
            manifest.write(self.folder)
        for path in damaged:
            warn(f"{path} is damaged, so its rows are made again.")
            path.unlink()
        for path in shards.shards_in(self.folder / name) if changes else []:
            shards.rekey(path, changes)
        return todo, stamps

    def _finish(self, manifest: Manifest, reports: Mapping[str, Mapping[str, Any]]) -> None:
        catalogue = self.catalogue
        for name, report in reports.items() if self.team.size > 1 else []:
            if len(shards.ShardReader(self.folder / name)) < report["kept"] + report["written"]:
                raise StorageError(
                    f"Some processes wrote to another {self.folder}. All machines must share that folder."
                )
        columns = {"video": catalogue.paths.take(catalogue.video_of_caption), "caption": catalogue.captions}
        if self.set_of_caption is not None:
            columns["data_set"] = self.set_of_caption
        write_parquet(self.folder / CAPTIONS, pa.table(columns))
        manifest.rejected = {
            name: {r["path"]: r["reason"] for r in report["rejected"]} for name, report in reports.items()
        }
        manifest.data, manifest.complete = catalogue.name, True
        manifest.write(self.folder)


def _require_finite(name: str, key: str, row: Mapping[str, Any]) -> None:
    if any(isinstance(value, np.ndarray) and not np.isfinite(value).all() for value in row.values()):
        raise ModelError(f"The {name} extractor gives values that are not finite for {key}. Try eval.precision=fp32.")
