"""The stores of a config's data: `freezeframe preprocess`, and `data.store` within a run."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from freezeframe.backends.team import Team
from freezeframe.core.console import quiet, say
from freezeframe.core.files import cache_folder, expand
from freezeframe.core.machine import cores
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.settings import DataSettings, Source, SourceOptions
from freezeframe.datasets.splits import open_splits
from freezeframe.media.reading import Reader
from freezeframe.models.fingerprint import fingerprint_text
from freezeframe.preprocess.extractor import Context, Extractor
from freezeframe.preprocess.filling import Filling
from freezeframe.preprocess.registry import checked_config, extractor_kind
from freezeframe.training.settings import Job


def _extractors(job: Job) -> dict[str, Extractor]:
    chosen: dict[str, Any] = dict(job.preprocess.extractors)
    if not chosen and job.train.freeze_video == "all":
        chosen = {"vision": {}, **({"text": {}} if job.train.freeze_text == "all" else {})}
    chosen = chosen or {"frames": {}}
    if job.model.audio is not None:
        chosen.setdefault("audio", job.model.audio.model_dump())
    context = Context(job, job.model, job.eval, Reader(job.data.reader, job.data.deadline))
    return {name: extractor_kind(name)(checked_config(name, options), context) for name, options in chosen.items()}


def fill_stores(job: Job, root: Path | None, team: Team) -> dict[str, Any]:
    """Fills `train`, and `val` and `test` if the data has them, under `root` or else in the cache.

    Nothing is held out, so that one store serves every seed.
    """
    splits = open_splits(job.data.model_copy(update={"holdout": 0}), job.seed)
    extractors = _extractors(job)
    if root is None:
        sources = [str(expand(source.path).resolve()) for source in job.data.train]
        signatures = {name: extractor.signature() for name, extractor in extractors.items()}
        root = cache_folder() / "stores" / fingerprint_text([json.dumps([sources, signatures], sort_keys=True)])
    workers = max(1, min(cores(), 16) // team.size) if job.data.workers is None else job.data.workers
    stores: dict[str, Any] = {}
    with quiet(not team.is_writer), next(iter(extractors.values())).context.backend.session():
        for split in ("train", "val", "test"):
            if catalogue := getattr(splits, split):
                say(f"Store: {root / split}, for {catalogue.name}")
                filling = Filling(
                    root / split, catalogue, extractors, team, workers, job.eval.batch_size, job.data.strict
                )
                stores[split] = {"path": str(root / split), "tables": filling.run()}
    tables = [table for store in stores.values() for table in store["tables"].values()]
    totals = {key: sum(table[key] for table in tables) for key in ("kept", "read", "written")}
    return {**totals, "rejected": sum(len(table["rejected"]) for table in tables), "stores": stores}


def through_stores(job: Job, team: Team) -> DataSettings:
    """The job's data; with `data.store`, read from stores that are first brought up to date."""
    data = job.data
    if data.store is None or (data.train and all(kind_of(data.complete(source)) == "store" for source in data.train)):
        return data
    stores = fill_stores(job, None if data.store == "auto" else expand(data.store), team)["stores"]
    sources = {split: Source(path=store["path"]) for split, store in stores.items()}
    replaced = {"train": [sources["train"]], "val": sources.get("val"), "test": sources.get("test")}
    return data.model_copy(update={**dict.fromkeys(SourceOptions.model_fields), **replaced})
