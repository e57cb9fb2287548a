"""The settings that a config leaves as `auto`. A run decides them once, and its `config.yaml` has the values."""

from __future__ import annotations

import math
from typing import Any, Mapping

import yaml

from freezeframe.core.errors import StorageError, reported_as
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.store import Store
from freezeframe.models.dual_encoder import DualEncoder, ModelBundle
from freezeframe.runs.folder import RunFolder
from freezeframe.runs.settings import PreprocessSettings, TrainConfig
from freezeframe.training.precomputing import extractor_choice

# Both grow with the square root of the number of clips.
_BATCH_PER_ROOT, _STEPS_PER_ROOT = 4, 12
_LARGEST_BATCH = 512
_UNTRAINED = {"lr": 0.0, "epochs": 1, "centre_heads": 0.0}  # With these, a run saves its start.
_ADDED_PARTS = ("focus", "query_scoring")


def changed(config: TrainConfig, **sections: Mapping[str, Any]) -> TrainConfig:
    """The config with new values in those sections. They are not checked again."""
    return config.model_copy(
        update={name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    )


def with_sizes(config: TrainConfig, clips: int, replicas: int) -> TrainConfig:
    """With a batch size and a number of epochs that suit so many training clips, where they are `auto`."""
    train, sizes = config.train, {}
    micro_batches = train.accumulation * replicas
    per_epoch = min(clips, train.samples_per_epoch or clips)
    if "batch_size" in train.auto:
        per_step = min(8 * math.ceil(_BATCH_PER_ROOT * math.sqrt(clips) / 8), _LARGEST_BATCH, per_epoch)
        sizes["batch_size"] = max(2, per_step // micro_batches)
    if "epochs" in train.auto:
        steps_per_epoch = max(1, per_epoch // (sizes.get("batch_size", train.batch_size) * micro_batches))
        sizes["epochs"] = math.ceil(_STEPS_PER_ROOT * math.sqrt(clips) / steps_per_epoch)
    return changed(config, train=sizes)


def without_impossible_focus(config: TrainConfig, train: Catalogue) -> TrainConfig:
    """`model.focus=auto` is off unless the run trains and scores on stored features of whole clips."""
    if config.model.focus != "auto":
        return config
    stores = [source for source in train.sources if isinstance(source, Store)]
    if len(stores) == len(train.sources):
        is_stored = all(store.signatures.get("vision", {}).get("focus") for store in stores)
    else:
        is_stored = config.data.store is not None and "vision" in (config.preprocess.extractors or ["vision"])
    scoring, count = config.eval, config.preprocess.extractors.get("vision", {}).get("count")
    cached = config.data.cached_frames if isinstance(config.data.cached_frames, int) else None
    has_own_frames = {scoring.unswept_frames, count, cached} <= {None, config.model.num_frames} and scoring.offsets == 1
    is_plain = not (scoring.is_sweep or config.train.curriculum or config.train.drop_patches or config.train.mixup)
    is_frozen = config.train.freeze_video == config.train.freeze_text == "all"
    is_possible = is_stored and has_own_frames and is_plain and is_frozen
    return config if is_possible else changed(config, model={"focus": False})


def with_choice(config: TrainConfig, model: ModelBundle, lr: float, focus: bool, keeps_start: bool) -> TrainConfig:
    """Takes from the model what was not chosen, and returns the config that would build and train the rest."""
    network = model.network
    if "focus" in model.added and not focus:
        network.set_focus(False)
        config = _with_focus_in_store(config, network)
    if keeps_start and "query_scoring" in model.added:
        network.set_query_scoring(False)
    parts = {"focus": network.video.focuses, "query_scoring": network.architecture.query_scoring}
    return changed(config, model=parts, train=_UNTRAINED if keeps_start else {"lr": lr})


def _with_focus_in_store(config: TrainConfig, network: DualEncoder) -> TrainConfig:
    """The store was filled with focus, and the run must find the same one when it resumes."""
    extractors = extractor_choice(config, lambda: network)
    with_focus = {**extractors, "vision": {**extractors.get("vision", {}), "focus": True}}
    return config.model_copy(update={"preprocess": PreprocessSettings(extractors=with_focus)})


def has_auto(config: TrainConfig) -> bool:
    return bool(config.train.auto) or any(getattr(config.model, part) == "auto" for part in _ADDED_PARTS)


def as_decided_in(run: RunFolder, config: TrainConfig) -> TrainConfig:
    """The config with that run's values wherever it has `auto`; and if the run kept its start, with all of that."""
    if not has_auto(config):
        return config
    with reported_as(StorageError, f"{run.config} is missing or damaged", OSError, yaml.YAMLError, KeyError, TypeError):
        decided = yaml.safe_load(run.config.read_bytes())
        kept_start = "lr" in config.train.auto and decided["train"]["lr"] == 0
        parts = [part for part in _ADDED_PARTS if kept_start or getattr(config.model, part) == "auto"]
        return changed(
            config,
            train={key: decided["train"][key] for key in {*config.train.auto, *(_UNTRAINED if kept_start else ())}},
            model={part: decided["model"].get(part, False) for part in parts},
            preprocess=decided["preprocess"] if "focus" in parts else {},
        )
