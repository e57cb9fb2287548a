"""The stores of a config's data: `freezeframe preprocess`, and `data.store` within a run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Callable

from freezeframe.backends.team import Team
from freezeframe.core.console import quiet, say
from freezeframe.core.errors import DataError, StorageError
from freezeframe.core.files import cache_folder, expand
from freezeframe.core.machine import cores
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import DataSettings, Source, SourceOptions
from freezeframe.datasets.splits import Splits, held_out_count, open_splits
from freezeframe.datasets.stored import Store
from freezeframe.media.reading import Reader
from freezeframe.models.fingerprint import fingerprint_text
from freezeframe.preprocess.extractor import Context, Extractor
from freezeframe.preprocess.filling import Filling
from freezeframe.preprocess.registry import checked_config, extractor_kind
from freezeframe.store.manifest import is_store, read_splits, write_splits
from freezeframe.training.settings import Job


def _extractors(job: Job) -> dict[str, Extractor]:
    context = Context(job, job.model, job.eval, Reader(job.data.reader, job.data.deadline))
    chosen: dict[str, Any] = dict(job.preprocess.extractors)
    if not chosen and job.train.freeze_video == "all":
        architecture = context.model.architecture
        chosen = {"vision": {"patches": architecture.reranks_patches}}
        if job.train.freeze_text == "all":
            chosen["text"] = {"tokens": architecture.reranks_tokens}
    chosen = chosen or {"frames": {}}
    if job.model.audio is not None:
        chosen.setdefault("audio", job.model.audio.model_dump())
    return {name: extractor_kind(name)(checked_config(name, options), context) for name, options in chosen.items()}


def _cached_folder(job: Job, split: str, extractors: dict[str, Extractor]) -> Path:
    """By the data and by what is made of it, so that any run over the same finds it."""
    own = {"val": job.data.val, "test": job.data.test}.get(split)
    sources = [str(expand(source.path).resolve()) for source in ([own] if own else job.data.train)]
    signatures = {name: extractor.signature() for name, extractor in extractors.items()}
    key = json.dumps([sources, "" if own else split, signatures], sort_keys=True)
    return cache_folder() / "stores" / fingerprint_text([key])


def _require_as_good(splits: Splits, extractors: dict[str, Extractor]) -> None:
    """Storing a store's frames again cannot add any, nor sharpen them."""
    parts = filter(None, (splits.train, splits.val, splits.test))
    for store in (source for part in parts for source in part.sources if isinstance(source, Store)):
        held = store.signatures.get("frames", {})
        for name in extractors.keys() & {"frames", "vision"} if held else []:
            wanted = extractors[name].signature()
            if any(wanted[key] > held[key] for key in ("count", "short_side")):
                raise DataError(f"The store {store.folder} has too few or too small frames for {name}. Use the files.")


def fill_stores(
    job: Job, root: Path | None, team: Team, vet: Callable[[Splits], object] | None = None
) -> dict[str, Any]:
    """Fills `train`, and `val` and `test` if the data has them, under `root` or else in the cache.

    Nothing is held out, so that one store serves every seed. `vet` may refuse the data before any work is done.
    """
    if root is not None and is_store(root):
        raise StorageError(f"{root} is a store itself. Name the folder that holds it.")
    splits = open_splits(job.data.model_copy(update={"holdout": 0}), job.seed)
    if vet is not None:
        vet(splits)
    extractors = _extractors(job)
    _require_as_good(splits, extractors)
    workers = max(1, min(cores(), 16) // team.size) if job.data.workers is None else job.data.workers
    names = [split for split in ("train", "val", "test") if getattr(splits, split)]
    stores: dict[str, Any] = {}
    with quiet(not team.is_writer), next(iter(extractors.values())).context.backend.session():
        if root is not None and team.is_writer and not read_splits(root):
            write_splits(root, names)  # So that a first run that is killed is known for an unfinished one.
        for split in names:
            catalogue, folder = getattr(splits, split), root / split if root else _cached_folder(job, split, extractors)
            say(f"Store: {folder}, for {catalogue.name}")
            filling = Filling(folder, catalogue, extractors, team, workers, job.eval.batch_size, job.data)
            stores[split] = {"path": str(folder), "tables": filling.run(is_cache=root is None)}
        if root is not None and team.is_writer:
            write_splits(root, names)
    tables = [table for store in stores.values() for table in store["tables"].values()]
    totals = {key: sum(table[key] for table in tables) for key in ("kept", "read", "written")}
    return {**totals, "rejected": sum(len(table["rejected"]) for table in tables), "stores": stores}


def through_stores(job: Job, team: Team, require_videos: Callable[[int], object]) -> DataSettings:
    """The job's data; with `data.store`, read from stores that are first brought up to date."""
    data = job.data
    if data.store is None or (data.train and all(kind_of(data.complete(source)) == "store" for source in data.train)):
        return data

    def vet(splits: Splits) -> None:
        require_videos(len(splits.train) - (0 if splits.val else held_out_count(len(splits.train), data.holdout)))

    stores = fill_stores(job, None if data.store == "auto" else expand(data.store), team, vet)["stores"]
    sources = {split: Source(path=store["path"]) for split, store in stores.items()}
    replaced = {"train": [sources["train"]], "val": sources.get("val"), "test": sources.get("test")}
    return data.model_copy(update={**dict.fromkeys(SourceOptions.model_fields), **replaced})
