"""The stores of a config's data: `freezeframe preprocess`, and `data.store` within a run."""

from __future__ import annotations

import copy
import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Mapping

from freezeframe.backends.base import Backend
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.ipu.instances import Instances
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError, StorageError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.paths import cache_folder, expand
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.loader import own_cores
from freezeframe.datasets.registry import kind_of
from freezeframe.datasets.splits import DataSets, Splits, TrainingSet, open_data_sets
from freezeframe.datasets.store import Store
from freezeframe.inference.commits import Commits
from freezeframe.inference.inputs import require_frames
from freezeframe.media.reading import Reader
from freezeframe.models.building import require_no_backbone_names
from freezeframe.models.dual_encoder import DualEncoder, ModelBundle
from freezeframe.models.folder import has_audio
from freezeframe.preprocess.extractors import Context, Extractor, ModelAudioExtractor, extractor_options
from freezeframe.preprocess.extractors import extractors as registry
from freezeframe.preprocess.store_builder import BuiltStore, StoreBuilder
from freezeframe.preprocess.table_builder import UpdatePolicy
from freezeframe.runs.settings import TrainConfig
from freezeframe.storage.manifest import is_store, read_splits, write_splits
from freezeframe.training.splitting import RunData
from freezeframe.training.task import Task


def preprocess(
    config: TrainConfig, root: Path, distributed: DistributedContext, policy: UpdatePolicy
) -> dict[str, Any]:
    """Fills stores under `root`, and reports what was kept, read, written and rejected.

    Nothing is held out, so that one store serves every seed.
    """
    sets = open_data_sets(config.data, config.split_seed)
    filled = _fill_stores(config, _context(config, root), sets, root, distributed, policy)
    stores = {split: {"path": str(one.store.folder), "tables": one.tables} for split, one in filled.items()}
    tables = [table for one in filled.values() for table in one.tables.values()]
    totals = {key: sum(table[key] for table in tables) for key in ("kept", "read", "written")}
    return {**totals, "rejected": sum(len(table["rejected"]) for table in tables), "stores": stores}


def with_commits(config: TrainConfig) -> TrainConfig:
    """The config with a commit on each hub name: that with which its stores were filled, or else the hub's own."""
    if not config.data.train:  # The run is about to be refused, which must not wait for the hub.
        return config
    if not config.model.init:
        require_no_backbone_names(config.model)
    stores = [source.path for source in config.data.train] + ([config.data.store] if config.data.store else [])
    commits = Commits.of_stores(map(user_path, stores))
    return config.model_copy(update={"model": config.model.pinned(commits.pin)})


def from_stores(task: Task, data: RunData, distributed: DistributedContext, is_resumed: bool = False) -> RunData:
    """With `data.store`, a run's data over stores that are first brought up to date.

    The videos, captions and splits stay the run's own, since other runs may fill the same store with theirs.
    """
    config = task.config
    store = "auto" if data.is_from_record and config.data.store else config.data.store
    if store is None:
        return data
    is_stored = all(kind_of(config.data.complete(source)) == "store" for source in config.data.train)
    if is_stored and not config.data.uncaptioned:
        logger.warning("train does not read data.store, because data.train names a store already.")
        return data
    network = task.model.network
    is_start = not (is_resumed or config.train.fsdp) and network.video.is_frozen() and network.text.is_frozen()
    root = None if store == "auto" else expand(store)
    context = _context(config, root, task.model if is_start else None)
    if config.data.store == "auto" and isinstance(config.data.cached_frames, int):
        # Fewer frames of the training clips are encoded than are scored, so the hold-out has a store of its own.
        sets = DataSets([TrainingSet(data.splits.train, None)], data.splits.val, data.splits.test)
        frames = max(config.data.cached_frames, task.most_frames)
        filled = _fill_stores(config, context, sets, None, distributed, UpdatePolicy(), frames)
        return replace(data, splits=sets.map(lambda split, clips: clips.reading_from(filled[split].store)).whole)
    filled = _fill_stores(config, context, data.sets, root, distributed, UpdatePolicy())
    return data.reading(lambda split, catalogue: catalogue.reading_from(filled[split].store))


def _context(config: TrainConfig, root: Path | None, model: ModelBundle | None = None) -> Context:
    """A run's own `model` spares loading it again."""
    reader = Reader(config.data.reader, config.data.deadline)
    return Context(config, config.model, config.eval, reader, Commits.of_stores([root] if root else []), model)


def _fill_stores(
    config: TrainConfig,
    context: Context,
    sets: DataSets,
    root: Path | None,
    distributed: DistributedContext,
    policy: UpdatePolicy,
    training_frames: int | None = None,
) -> dict[str, BuiltStore]:
    """Fills `train`, and `val` and `test` if the data has them, under `root` or else in the cache.

    `training_frames` replaces the extractors' own count in `train`.
    """
    if isinstance(distributed, Instances) and distributed.world_size > 1:
        raise ConfigError("poprun's instances cannot share this work. Run `freezeframe preprocess` first.")
    if root is not None and is_store(root):
        raise StorageError(f"{root} is a store itself. Name the folder that holds it.")
    splits = sets.whole
    for_scoring = _extractors(config, context)
    for_training = _with_count(for_scoring, training_frames) if training_frames else for_scoring
    _require_enough_frames(splits, for_scoring)
    workers = _store_workers(config.data.workers, context.backend)
    names = [split for split, _ in splits.items()]
    filled: dict[str, BuiltStore] = {}
    with quiet(not distributed.is_main), context.backend.session():
        if root is not None and distributed.is_main and not read_splits(root):
            write_splits(root, names)  # So that a first run that is killed is known for an unfinished one.
        for split, catalogue in splits.items():
            extractors = for_training if split == "train" else for_scoring
            folder = root / split if root else _cached_folder(config, split, extractors)
            logger.info(f"Store: {folder}, for {catalogue.name}")
            builder = StoreBuilder(
                folder,
                catalogue,
                sets.set_of_caption(split),
                extractors,
                distributed,
                workers,
                context.batch_size,
                config.data,
            )
            # A video may have moved to another split, and a cached table's name changes with its folder.
            others = [other for other in sorted(folder.parent.glob("*")) if other != folder and is_store(other)]
            filled[split] = builder.run(root is None, policy, others)
        if root is not None and distributed.is_main:
            write_splits(root, names)
    return filled


def _store_workers(setting: int | None, backend: Backend) -> int:
    """Processes on other machines have cores of their own, so only those on this one share them."""
    if setting is None and backend.runs_on_host:
        return max(1, min(own_cores(), 16))  # They sleep once they are ahead of the model, which then has the cores.
    return backend.loader_workers(setting)


def extractor_choice(config: TrainConfig, network: Callable[[], DualEncoder]) -> dict[str, Any]:
    """The options of each extractor that a config's stores use. It asks for the network only if that decides."""
    chosen: dict[str, Any] = dict(config.preprocess.extractors)
    if not chosen and config.train.freeze_video == "all":
        chosen = {"vision": {"patches": network().needs_video_tokens}}
        if config.train.freeze_text == "all":
            chosen["text"] = {"tokens": network().needs_text_tokens}
    chosen = chosen or {"frames": {}}
    if config.model.audio is not None:
        chosen.setdefault("audio", config.model.audio.model_dump())
    return chosen


def _extractors(config: TrainConfig, context: Context) -> dict[str, Extractor]:
    chosen = extractor_choice(config, lambda: context.model.network)
    made = {name: registry[name](extractor_options(name, options), context) for name, options in chosen.items()}
    if "audio" not in made and config.model.init and has_audio(expand(config.model.init)):
        made["audio"] = ModelAudioExtractor(None, context)
    return made


def _with_count(extractors: dict[str, Extractor], frames: int) -> dict[str, Extractor]:
    """The same, for so many frames of each clip. Features that depend on a clip's other frames need them all."""
    if "vision" in extractors and extractors["vision"].context.model.network.video.mixes_frames:
        return extractors
    changed = {name: copy.copy(extractors[name]) for name in extractors.keys() & {"frames", "vision"}}
    for extractor in changed.values():
        extractor.config = extractor.config.model_copy(update={"count": frames})
    return {**extractors, **changed}


def _cached_folder(config: TrainConfig, split: str, extractors: Mapping[str, Extractor]) -> Path:
    """By the data and by what is made of it, so that any run over the same finds it."""
    own = {"val": config.data.val, "test": config.data.test}.get(split)
    sources = [str(user_path(source.path).resolve()) for source in ([own] if own else config.data.train)]
    signatures = {name: extractor.signature() for name, extractor in extractors.items()}
    key = json.dumps([sources, "" if own else split, signatures], sort_keys=True)
    return cache_folder() / "stores" / fingerprint_text([key])


def _require_enough_frames(splits: Splits, extractors: Mapping[str, Extractor]) -> None:
    """Storing a store's frames again cannot add any, nor sharpen them."""
    stores = [source for _, part in splits.items() for source in part.sources if isinstance(source, Store)]
    for name in extractors.keys() & {"frames", "vision"}:
        for store in (store for store in stores if "frames" in store.signatures):
            wanted = extractors[name].signature()
            require_frames(store, "frames", wanted["count"], wanted["short_side"])
