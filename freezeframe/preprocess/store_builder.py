"""Bringing one store up to date with a catalogue."""

from __future__ import annotations

import json
import shutil
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Generator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.console import logger
from freezeframe.core.errors import MediaError, ModelError, StorageError
from freezeframe.core.files import locked, remove_drafts
from freezeframe.core.paths import unescape_name
from freezeframe.datasets.catalogue import Catalogue, file_names, texts_of
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.loader import load_batches
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.store import CAPTIONS, Store, read_captions
from freezeframe.media.reading import Reader
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.preprocess.table_builder import BuildResult, Outcome, TableBuilder
from freezeframe.store.manifest import Manifest, differences, is_store, read_listing, survey, write_listing
from freezeframe.store.parquet import write_parquet
from freezeframe.store.planning import Consent, Plan

_CAPTIONS_A_CLIP = 8  # In a batch of the same cost.


@dataclass(frozen=True)
class _Items:
    """A dataset of (number, what the extractor's loader gave, or its MediaError)."""

    keys: pa.Array
    load: Callable[[Any], Any]
    catalogue: Catalogue | None  # None for captions.
    files: Reader

    def __getitem__(self, number: int) -> tuple[int, Any]:
        try:
            if self.catalogue is None:
                return number, self.load(self.keys[number].as_py())
            frames = self.catalogue.source(number) or self.files
            return number, self.load(Clip(self.catalogue.path(number), frames, self.files))
        except MediaError as error:
            return number, error

    def collate(self, samples: list[Any]) -> Any:
        return samples


@dataclass(frozen=True)
class FilledStore:
    store: Store
    # For each extractor: how many were `kept` from before, `read` now, and of those `written` and `rejected`.
    tables: dict[str, dict[str, Any]]


@dataclass
class StoreBuilder:
    folder: Path
    catalogue: Catalogue
    set_of_caption: np.ndarray | None  # (C,), if the catalogue joins several training sets.
    extractors: Mapping[str, Extractor]
    distributed: DistributedContext
    workers: int
    batch_size: int
    data: DataSettings

    def run(self, is_cache: bool, consent: Consent, others: Sequence[Path]) -> FilledStore:
        """A cache takes any data. `others` are stores that may already have some of the rows."""
        builders = {name: TableBuilder(self.folder / name, self.distributed) for name in self.extractors}
        skipped = SkippedClips(self.catalogue, self.data.strict, self.data.max_skipped)
        with locked(self.folder) if self.distributed.is_main else nullcontext():
            manifest = self._prepare(builders, is_cache, consent, others) if self.distributed.is_main else None
            results = {
                name: builder.build(partial(self._rows, name), partial(self._skip, name, skipped), name)
                for name, builder in builders.items()
            }
            if manifest is not None:
                self._finish(manifest, results)
            self.distributed.all_gather_object(None)
            store = Store(self.folder)  # Before another run can take the lock, and change what it lists.
            self.distributed.all_gather_object(None)
        return FilledStore(store, {name: self._report(name, builders[name].plan, results[name]) for name in builders})

    def _is_of_videos(self, name: str) -> bool:
        return self.extractors[name].subject == "video"

    @cached_property
    def _numbered_keys(self) -> dict[bool, tuple[pa.Array, dict[str, int]]]:
        """For videos and for captions, whichever have a table: the keys, and each one's number."""
        found = {}
        for of_videos in set(map(self._is_of_videos, self.extractors)):
            keys = self.catalogue.paths if of_videos else pc.unique(self.catalogue.captions)
            found[of_videos] = keys, {key: number for number, key in enumerate(texts_of(keys))}
        return found

    def _numbers(self, name: str) -> dict[str, int]:
        return self._numbered_keys[self._is_of_videos(name)][1]

    def _prepare(
        self, builders: Mapping[str, TableBuilder], is_cache: bool, consent: Consent, others: Sequence[Path]
    ) -> Manifest:
        """Plans every table, and marks the store as unfinished if it will be so for a while."""
        signatures = {name: json.loads(json.dumps(one.signature())) for name, one in self.extractors.items()}
        manifest = self._opened(signatures)
        of_videos = [name for name in builders if self._is_of_videos(name)]
        before = read_listing(self.folder) or {}
        paths = {key: unescape_name(key) for key in self._numbers(of_videos[0])} if of_videos else {}
        listing = survey(paths, before, forget=consent.prune)

        def plan(name: str) -> Plan:
            donors = [other / name for other in others if _signature_in(other, name) == signatures[name]]
            files = listing if name in of_videos else None
            return builders[name].prepare(self._numbers(name), files, lambda key: consent.prune, donors)

        video_plans = [plan(name) for name in of_videos]
        if not is_cache:
            self._require_same_data(video_plans[0] if video_plans else Plan(), paths, consent)
        remove_drafts(self.folder)
        for name in builders.keys() - of_videos:
            if _is_retokenized(manifest.signatures.get(name), signatures[name]):
                logger.warning(
                    f"the captions of {self.folder} were tokenized in another way, so they are encoded again."
                )
                manifest.complete = False
                manifest.write(self.folder)
                shutil.rmtree(self.folder / name, ignore_errors=True)
            plan(name)
        manifest.complete &= signatures.keys() == manifest.signatures.keys()
        manifest.signatures = signatures
        if not manifest.complete or any(builder.takes_rows_away for builder in builders.values()):
            manifest.complete = False
            manifest.write(self.folder)
        if listing != before:
            write_listing(self.folder, listing)
        return manifest

    def _opened(self, signatures: Mapping[str, dict[str, Any]]) -> Manifest:
        if not is_store(self.folder) and any(self.folder.glob("[!.]*")):
            raise StorageError(f"{self.folder} holds files, and is not a store. Choose another folder.")
        manifest = Manifest.read(self.folder) if is_store(self.folder) else Manifest()
        for name, stored in manifest.signatures.items():
            if name not in signatures:
                raise StorageError(
                    f"The store {self.folder} also holds '{name}', which would fall out of date. "
                    "Add that to preprocess.extractors, or choose another folder."
                )
            found = differences(stored, signatures[name])
            if found and (self._is_of_videos(name) or not _is_retokenized(stored, signatures[name])):
                raise StorageError(
                    f"The '{name}' rows of the store {self.folder} were made with {found}. Choose another folder."
                )
        return manifest

    def _require_same_data(self, plan: Plan, paths: Mapping[str, str], consent: Consent) -> None:
        """A store may hold the only copy of its frames and captions, and those are about to be replaced."""
        refusal = StorageError(f"The store {self.folder} holds other videos. Choose another folder, or delete it.")
        if paths.keys().isdisjoint(plan.recognised | plan.unrecognised) and plan.is_other_collection():
            raise refusal
        if not consent.replace and (swapped := plan.swapped_folder()) is not None:
            raise StorageError(
                f"The store {self.folder} holds other videos of the same names as those in {swapped}. Choose another "
                "folder, or if these are to replace them, run `freezeframe preprocess --replace`."
            )
        if not (self.folder / CAPTIONS).is_file():
            return
        # The captions may be of videos that have no rows, and those are known only by their names.
        old = pc.unique(read_captions(self.folder)["video"])
        namesakes = pc.is_in(file_names(old), value_set=file_names(self.catalogue.paths)).to_pylist()
        leaving = sum(not (has_one or key in plan.recognised) for key, has_one in zip(texts_of(old), namesakes))
        if leaving == len(old):
            raise refusal
        if leaving:
            logger.warning(f"{leaving:,} video(s) are no longer listed, and leave the data of {self.folder}.")

    def _rows(self, name: str, wanted: list[str]) -> Generator[Outcome, None, None]:
        extractor, of_videos = self.extractors[name], self._is_of_videos(name)
        keys, numbers = self._numbered_keys[of_videos]
        items = _Items(keys, extractor.loader(), self.catalogue if of_videos else None, extractor.context.files)
        size, workers = (self.batch_size, self.workers) if of_videos else (self.batch_size * _CAPTIONS_A_CLIP, 0)
        with load_batches(items, [numbers[key] for key in wanted], size, workers) as batches:
            for batch in batches:
                loaded = {}
                for number, item in batch:
                    if isinstance(item, MediaError):
                        yield Outcome(keys[number].as_py(), error=item)
                    else:
                        loaded[keys[number].as_py()] = item
                for key, row in zip(loaded, extractor.extract(list(loaded.values())) if loaded else []):
                    _require_finite(name, key, row)
                    yield Outcome(key, [row])

    def _skip(self, name: str, skipped: SkippedClips, key: str, error: MediaError) -> None:
        if self._is_of_videos(name):
            skipped.add(self._numbers(name)[key], error)

    def _finish(self, manifest: Manifest, results: Mapping[str, BuildResult]) -> None:
        catalogue = self.catalogue
        columns = {"video": catalogue.paths.take(catalogue.video_of_caption), "caption": catalogue.captions}
        if self.set_of_caption is not None:
            columns["data_set"] = self.set_of_caption
        write_parquet(self.folder / CAPTIONS, pa.table(columns))
        # Every run tries these again, whatever their kind, since an extractor may reject a file for reasons of its own.
        manifest.rejected = {
            name: {key: error.reason for key, error in sorted(result.errors.items())}
            for name, result in results.items()
        }
        away = {key for key in manifest.animations if not Path(unescape_name(key)).exists()}
        manifest.animations = sorted(away.union(catalogue.paths.filter(pa.array(catalogue.is_animation)).to_pylist()))
        manifest.data, manifest.complete = catalogue.name, True
        manifest.write(self.folder)

    def _report(self, name: str, plan: Plan, result: BuildResult) -> dict[str, Any]:
        read = result.written + len(result.errors)
        return {
            "kept": len(self._numbers(name)) - read,
            "read": read,
            "written": result.written,
            "rejected": [
                {"path": unescape_name(key), "reason": error.reason} for key, error in sorted(result.errors.items())
            ],
            "unlisted": len(plan.away),
            "removed": plan.pruned,
        }


def _is_retokenized(stored: Mapping[str, Any] | None, wanted: Mapping[str, Any]) -> bool:
    """Whether only the tokenizer differs, as for SigLIP 2, whose captions version 1 did not lower-case."""
    return stored is not None and stored != wanted and {**stored, "tokenizer": wanted.get("tokenizer")} == wanted


def _signature_in(store: Path, table: str) -> dict[str, Any] | None:
    with suppress(StorageError):
        return Manifest.read(store).signatures.get(table)
    return None


def _require_finite(name: str, key: str, row: Mapping[str, Any]) -> None:
    if any(isinstance(value, np.ndarray) and not np.isfinite(value).all() for value in row.values()):
        raise ModelError(f"The {name} extractor gives values that are not finite for {key}. Try eval.precision=fp32.")
