"""The stores of a config's data: `freezeframe preprocess`, and `data.store` within a run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable, Mapping

from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.ipu.instances import Instances
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError, DataError, StorageError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.host import cores
from freezeframe.core.paths import cache_folder, expand
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.splits import DataSets, Splits, open_data_sets
from freezeframe.datasets.store import Store
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.folder import has_audio
from freezeframe.preprocess.extractors import Context, Extractor, ModelAudioExtractor, extractor_options
from freezeframe.preprocess.extractors import extractors as registry
from freezeframe.preprocess.store_builder import BuiltStore, StoreBuilder
from freezeframe.preprocess.table_builder import UpdatePolicy
from freezeframe.store.manifest import is_store, read_splits, write_splits
from freezeframe.training.settings import Job


def preprocess(job: Job, root: Path, distributed: DistributedContext, policy: UpdatePolicy) -> dict[str, Any]:
    """Fills stores under `root`, and reports what was kept, read, written and rejected."""
    filled = _fill_stores(job, open_data_sets(job.data, job.split_seed), root, distributed, policy)
    stores = {split: {"path": str(one.store.folder), "tables": one.tables} for split, one in filled.items()}
    tables = [table for one in filled.values() for table in one.tables.values()]
    totals = {key: sum(table[key] for table in tables) for key in ("kept", "read", "written")}
    return {**totals, "rejected": sum(len(table["rejected"]) for table in tables), "stores": stores}


def open_run_splits(
    job: Job, distributed: DistributedContext, version: int, require_videos: Callable[[int], object]
) -> Splits:
    """A run's data; with `data.store`, over stores that are first brought up to date.

    The videos, captions and splits are always the run's own, since other runs may fill the same store with theirs.
    `require_videos` may refuse the number of training videos before any is encoded.
    """
    data = job.data
    sets = open_data_sets(data, job.split_seed, version)
    if data.store is None:
        return sets.split(data.holdout, job.split_seed, version)
    if all(kind_of(data.complete(source)) == "store" for source in data.train):
        logger.warning("train does not read data.store, because data.train names a store already.")
        return sets.split(data.holdout, job.split_seed, version)
    # Version 1 split a store's videos as one set, and its runs must find the same ones when they resume.
    to_split = sets.merged() if version == 1 else sets
    with quiet(warnings=True):
        require_videos(len(to_split.split(data.holdout, job.split_seed, version).train))
    filled = _fill_stores(job, sets, None if data.store == "auto" else expand(data.store), distributed, UpdatePolicy())
    stored = to_split.map(lambda split, catalogue: catalogue.reading_from(filled[split].store))
    return stored.split(data.holdout, job.split_seed, version)


def _fill_stores(
    job: Job, sets: DataSets, root: Path | None, distributed: DistributedContext, policy: UpdatePolicy
) -> dict[str, BuiltStore]:
    """Fills `train`, and `val` and `test` if the data has them, under `root` or else in the cache.

    Nothing is held out, so that one store serves every seed.
    """
    if isinstance(distributed, Instances) and distributed.world_size > 1:
        raise ConfigError("poprun's instances cannot share this work. Run `freezeframe preprocess` first.")
    if root is not None and is_store(root):
        raise StorageError(f"{root} is a store itself. Name the folder that holds it.")
    splits = sets.whole()
    context = Context(job, job.model, job.eval, Reader(job.data.reader, job.data.deadline))
    extractors = _extractors(job, context)
    _require_enough_frames(splits, extractors)
    workers = max(1, min(cores(), 16) // distributed.world_size) if job.data.workers is None else job.data.workers
    names = [split for split, _ in splits.items()]
    filled: dict[str, BuiltStore] = {}
    with quiet(not distributed.is_main), context.backend.session():
        if root is not None and distributed.is_main and not read_splits(root):
            write_splits(root, names)  # So that a first run that is killed is known for an unfinished one.
        for split, catalogue in splits.items():
            folder = root / split if root else _cached_folder(job, split, extractors)
            logger.info(f"Store: {folder}, for {catalogue.name}")
            builder = StoreBuilder(
                folder,
                catalogue,
                sets.set_of_caption(split),
                extractors,
                distributed,
                workers,
                context.batch_size,
                job.data,
            )
            # A video may have moved to another split, and a cached table's name changes with its folder.
            others = [other for other in sorted(folder.parent.glob("*")) if other != folder and is_store(other)]
            filled[split] = builder.run(root is None, policy, others)
        if root is not None and distributed.is_main:
            write_splits(root, names)
    return filled


def extractor_choice(job: Job, network: Callable[[], DualEncoder]) -> dict[str, Any]:
    """The options of each extractor that a config's stores use. It asks for the network only if that decides."""
    chosen: dict[str, Any] = dict(job.preprocess.extractors)
    if not chosen and job.train.freeze_video == "all":
        chosen = {"vision": {"patches": network().needs_video_tokens}}
        if job.train.freeze_text == "all":
            chosen["text"] = {"tokens": network().needs_text_tokens}
    chosen = chosen or {"frames": {}}
    if job.model.audio is not None:
        chosen.setdefault("audio", job.model.audio.model_dump())
    return chosen


def _extractors(job: Job, context: Context) -> dict[str, Extractor]:
    chosen = extractor_choice(job, lambda: context.model.network)
    made = {name: registry[name](extractor_options(name, options), context) for name, options in chosen.items()}
    if "audio" not in made and job.model.init and has_audio(expand(job.model.init)):
        made["audio"] = ModelAudioExtractor(None, context)
    return made


def _cached_folder(job: Job, split: str, extractors: Mapping[str, Extractor]) -> Path:
    """By the data and by what is made of it, so that any run over the same finds it."""
    own = {"val": job.data.val, "test": job.data.test}.get(split)
    sources = [str(expand(source.path).resolve()) for source in ([own] if own else job.data.train)]
    signatures = {name: extractor.signature() for name, extractor in extractors.items()}
    key = json.dumps([sources, "" if own else split, signatures], sort_keys=True)
    return cache_folder() / "stores" / fingerprint_text([key])


def _require_enough_frames(splits: Splits, extractors: Mapping[str, Extractor]) -> None:
    """Storing a store's frames again cannot add any, nor sharpen them."""
    stores = [source for _, part in splits.items() for source in part.sources if isinstance(source, Store)]
    for store in stores:
        held = store.signatures.get("frames")
        if held is None:
            continue
        for name in extractors.keys() & {"frames", "vision"}:
            wanted = extractors[name].signature()
            if any(wanted[key] > held[key] for key in ("count", "short_side")):
                raise DataError(f"The store {store.folder} has too few or too small frames for {name}. Use the files.")
