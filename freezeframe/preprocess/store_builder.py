"""Feature extraction into a store: brings the table of each extractor up to date with a catalogue."""

from __future__ import annotations

import json
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Collection, Generator, Mapping, NamedTuple, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.console import logger
from freezeframe.core.errors import MediaError, ModelError, StorageError
from freezeframe.core.files import locked, remove_drafts
from freezeframe.core.paths import unescape_name
from freezeframe.core.probes import UNKNOWN
from freezeframe.datasets.catalogue import Catalogue, file_names, strings, texts_of
from freezeframe.datasets.content import file_probes
from freezeframe.datasets.errors import SkippedClips
from freezeframe.datasets.inputs import fetch_frames
from freezeframe.datasets.loader import load_batches
from freezeframe.datasets.settings import DataSettings
from freezeframe.datasets.store import CAPTIONS, Store, read_captions
from freezeframe.media.reading import Reader
from freezeframe.preprocess.extractors import Clip, Extractor
from freezeframe.preprocess.former_captions import keep_former_captions
from freezeframe.preprocess.table_builder import BuildResult, Outcome, Plan, TableBuilder, UpdatePolicy
from freezeframe.storage.listing import read_listing, update_listing, write_listing
from freezeframe.storage.manifest import Manifest, differences, is_store
from freezeframe.storage.parquet import write_parquet
from freezeframe.storage.shards import clear_table

_CAPTIONS_PER_CLIP = 8  # About this many captions cost as much to encode as one clip.


class _Loaded(NamedTuple):
    errors: dict[int, MediaError]
    indices: list[int]  # Of the others.
    items: Any  # What the extractor's collator made of those.


@dataclass(frozen=True)
class _ExtractorInputs:
    """A dataset of pairs: an index, and the output of the extractor's loader or the MediaError that it raised."""

    load: Callable[[Any], Any]
    collate_items: Callable[[list[Any]], Any]
    items: Catalogue | list[str]  # Videos or captions.
    files: Reader

    def __getitem__(self, index: int) -> tuple[int, Any]:
        try:
            if isinstance(self.items, list):
                return index, self.load(self.items[index])
            frames = self.items.source(index) or self.files
            return index, self.load(Clip(self.items.path(index), frames, self.files))
        except MediaError as error:
            return index, error

    @property
    def is_remote(self) -> bool:
        return isinstance(self.items, Catalogue) and self.items.is_remote

    def fetch(self, index: int) -> None:
        assert isinstance(self.items, Catalogue)
        fetch_frames(self.items, index)

    def collate(self, samples: list[Any]) -> _Loaded:
        errors = {index: item for index, item in samples if isinstance(item, MediaError)}
        loaded = {index: item for index, item in samples if index not in errors}
        return _Loaded(errors, list(loaded), self.collate_items(list(loaded.values())) if loaded else None)


@dataclass(frozen=True)
class BuiltStore:
    store: Store
    # By extractor: the keys `kept` from before and `read` now, and of the latter, those `written` and `rejected`.
    tables: dict[str, dict[str, Any]]


@dataclass
class StoreBuilder:
    folder: Path
    catalogue: Catalogue
    set_of_caption: np.ndarray | None  # (captions,): each one's training set, if the catalogue joins several.
    extractors: Mapping[str, Extractor]
    distributed: DistributedContext
    workers: int
    batch_size: int
    data: DataSettings

    def run(self, is_cache: bool, policy: UpdatePolicy, others: Sequence[Path]) -> BuiltStore:
        """A cache store may be updated with any data. `others` are stores that rows may be copied from."""
        builders = {name: TableBuilder(self.folder / name, self.distributed) for name in self.extractors}
        skipped = SkippedClips(self.catalogue, self.data.strict, self.data.max_skipped)
        with locked(self.folder) if self.distributed.is_main else nullcontext():
            manifest = self._prepare(builders, is_cache, policy, others) if self.distributed.is_main else None
            results = {
                name: builder.build(partial(self._extract, name), partial(self._skip, name, skipped), name)
                for name, builder in builders.items()
            }
            if manifest is not None:
                self._finish(manifest, results)
            # Between these barriers, every process opens the store while the lock keeps other runs from changing it.
            self.distributed.all_gather_object(None)
            store = Store(self.folder)
            self.distributed.all_gather_object(None)
        return BuiltStore(store, {name: self._report(name, builders[name].plan, results[name]) for name in builders})

    def _takes_videos(self, name: str) -> bool:
        return self.extractors[name].subject == "video"

    @cached_property
    def _videos(self) -> dict[str, int]:
        """Each video's index in the catalogue, by key."""
        return {key: index for index, key in enumerate(texts_of(self.catalogue.paths))}

    @cached_property
    def _captions(self) -> Collection[str]:
        return dict.fromkeys(texts_of(self.catalogue.distinct_texts()))

    @cached_property
    def _caption_columns(self) -> dict[str, Any]:
        catalogue = self.catalogue
        return {"video": catalogue.paths.take(catalogue.video_of_caption), "caption": catalogue.captions}

    def _keys(self, name: str) -> Collection[str]:
        return self._videos if self._takes_videos(name) else self._captions

    def _prepare(
        self, builders: Mapping[str, TableBuilder], is_cache: bool, policy: UpdatePolicy, others: Sequence[Path]
    ) -> Manifest:
        """Plans every table, and marks the store as incomplete if it will be unusable during the update."""
        signatures = {name: json.loads(json.dumps(one.signature())) for name, one in self.extractors.items()}
        manifest = self._read_manifest(signatures)
        video_tables = [name for name in builders if self._takes_videos(name)]
        before = read_listing(self.folder) or {}
        paths = {key: unescape_name(key) for key in self._videos} if video_tables else {}
        listing = update_listing(paths, before, forget=policy.prune)

        def plan(name: str) -> Plan:
            donors = [other / name for other in others if _signature_in(other, name) == signatures[name]]
            files = listing if name in video_tables else None
            return builders[name].prepare(self._keys(name), files, policy, donors)

        video_plans = [plan(name) for name in video_tables]
        if not is_cache:
            self._require_same_data(video_plans[0] if video_plans else Plan(), paths)
            keep_former_captions(self.folder, self._caption_columns, before, listing, policy.prune)
        remove_drafts(self.folder)
        for name in builders.keys() - video_tables:
            if _is_retokenized(manifest.signatures.get(name), signatures[name]):
                logger.info(f"The captions of {self.folder} were tokenized differently, so they are encoded again.")
                manifest.complete = False
                manifest.write(self.folder)
                clear_table(self.folder / name)
            plan(name)
        adds_table = signatures.keys() != manifest.signatures.keys()
        manifest.signatures = signatures
        manifest.models = sorted({name for one in self.extractors.values() for name in one.context.commits.used})
        if not manifest.complete or adds_table or any(builder.takes_rows_away for builder in builders.values()):
            manifest.complete = False
            manifest.write(self.folder)
        if listing != before:
            write_listing(self.folder, listing)
        return manifest

    def _read_manifest(self, signatures: Mapping[str, dict[str, Any]]) -> Manifest:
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
            if found and (self._takes_videos(name) or not _is_retokenized(stored, signatures[name])):
                raise StorageError(
                    f"The '{name}' rows of the store {self.folder} were made with {found}. Choose another folder."
                )
        return manifest

    def _require_same_data(self, plan: Plan, paths: Mapping[str, str]) -> None:
        """Refuses to update a store with other videos, since it may hold the only copy of its frames and captions."""
        refusal = StorageError(f"The store {self.folder} holds other videos. Choose another folder, or delete it.")
        if paths.keys().isdisjoint(plan.recognised | plan.unrecognised) and plan.is_other_collection():
            raise refusal
        if not (self.folder / CAPTIONS).is_file():
            return
        old, caption_counts = pc.value_counts(read_captions(self.folder)["video"]).flatten()
        most_before, most_now = pc.max(caption_counts).as_py(), np.bincount(self.catalogue.video_of_caption).max()
        if most_now == self.data.captions_per_clip and most_before > most_now:
            raise StorageError(
                f"data.captions_per_clip={most_now} would take captions out of the store {self.folder}. "
                "Choose another folder, or set it to null."
            )
        # Some captions may belong to videos without rows, which can be compared only by file name.
        name_matches = pc.is_in(file_names(old), value_set=file_names(self.catalogue.paths)).to_pylist()
        if not any(name_matches) and plan.recognised.isdisjoint(texts_of(old)):
            raise refusal

    def _extract(self, name: str, wanted: list[str]) -> Generator[Outcome, None, None]:
        extractor = self.extractors[name]
        if self._takes_videos(name):
            inputs = _ExtractorInputs(extractor.loader(), extractor.collator(), self.catalogue, extractor.context.files)
            key_of = {self._videos[key]: key for key in wanted}
            loader = load_batches(inputs, list(key_of), self.batch_size, self.workers)
        else:
            inputs = _ExtractorInputs(extractor.loader(), extractor.collator(), wanted, extractor.context.files)
            key_of = dict(enumerate(wanted))
            loader = load_batches(inputs, list(key_of), self.batch_size * _CAPTIONS_PER_CLIP, 0)
        with loader as batches:
            for batch in batches:
                for index, error in batch.errors.items():
                    yield Outcome(key_of[index], error=error)
                keys = [key_of[index] for index in batch.indices]
                for key, row in zip(keys, extractor.extract(batch.items) if keys else ()):
                    _require_finite(name, key, row)
                    yield Outcome(key, [row])

    def _skip(self, name: str, skipped: SkippedClips, key: str, error: MediaError) -> None:
        if self._takes_videos(name):
            skipped.add(self._videos[key], error)

    def _finish(self, manifest: Manifest, results: Mapping[str, BuildResult]) -> None:
        catalogue = self.catalogue
        columns = {**self._caption_columns, **catalogue.optional}
        columns["probe"] = self._probes(columns["video"])
        if self.set_of_caption is not None:
            columns["data_set"] = self.set_of_caption
        write_parquet(self.folder / CAPTIONS, pa.table(columns))
        # Every run retries these, even permanent errors, since an extractor may have its own reasons to reject.
        manifest.rejected = {
            name: {key: error.reason for key, error in sorted(result.errors.items())}
            for name, result in results.items()
        }
        away = {key for key in manifest.animations if not Path(unescape_name(key)).exists()}
        manifest.animations = sorted(away.union(catalogue.paths.filter(pa.array(catalogue.is_animation)).to_pylist()))
        manifest.data, manifest.complete = catalogue.name, True
        manifest.queries = catalogue.queries
        manifest.lost = [(part.path, part.reason) for part in catalogue.lost]
        manifest.standard_size = list(catalogue.standard_size) if catalogue.standard_size else None
        manifest.write(self.folder)

    def _probes(self, videos: pa.Array) -> np.ndarray:
        """(captions,): with these, a store gives the hold-out that its files would. A missing file keeps its own."""
        catalogue = self.catalogue
        probes = file_probes(catalogue)[catalogue.files[1][catalogue.video_of_caption]]
        if (probes == UNKNOWN).any() and (self.folder / CAPTIONS).is_file():
            stored = read_captions(self.folder)
            if "probe" in stored.column_names:
                rows = pc.index_in(videos, value_set=strings(stored["video"]))
                probes = np.where(probes == UNKNOWN, stored["probe"].take(rows).fill_null(UNKNOWN).to_numpy(), probes)
        return probes

    def _report(self, name: str, plan: Plan, result: BuildResult) -> dict[str, Any]:
        read = result.written + len(result.errors)
        errors = sorted(result.errors.items())
        return {
            "kept": len(self._keys(name)) - read,
            "read": read,
            "written": result.written,
            "rejected": [{"path": unescape_name(key), "reason": error.reason} for key, error in errors],
            "unlisted": len(plan.away),
            "replaced": plan.replaced,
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
