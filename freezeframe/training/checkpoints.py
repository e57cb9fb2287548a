"""Checkpoints, which are model folders that also hold the optimizer and the `TrainState`, and resuming from them."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from torch import Tensor

from freezeframe.backends.weights import Weights
from freezeframe.core.console import logger
from freezeframe.core.errors import (
    ConfigError,
    MediaError,
    MediaErrorKind,
    NewerFormatError,
    StorageError,
    TrainingError,
)
from freezeframe.core.files import remove_own, replacing
from freezeframe.core.fingerprints import checksum, file_state
from freezeframe.core.records import matches_checksum, read_versioned, with_checksum
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.splits import Splits
from freezeframe.inference.commits import Commits
from freezeframe.models.building import load_saved
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.folder import ModelSaver
from freezeframe.models.names import find_model
from freezeframe.models.tensors import read_tensors, write_tensors
from freezeframe.runs.folder import CHECKPOINT_FILES, PATH_SETTINGS, RunFolder
from freezeframe.runs.settings import TrainConfig
from freezeframe.training.schedule import BatchLayout

FORMAT_VERSION = 3
# These change where, how fast or for how long a run goes, but not what its steps are.
_FREE_ON_RESUME = (
    *("output", "imports", "backend", "threads", "tf32", "products", "log"),
    *("train.precision", "train.compile", "train.recompute", "train.fsdp", "ipu.layout", "ipu.profile"),
    "train.frozen_cache_gb",
    *("eval.batch_size", "eval.time_order", "train.bank_size", "train.zero_shot", "index", "model.accept_edits"),
    *("train.epochs", "train.max_steps", "train.max_minutes", "train.patience", "train.validate_every"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.self_check", "ipu.loss_scaling", "ipu.snapshot_every"),
    *("ipu.ipus", "ipu.placement", "ipu.memory_proportion", "ipu.recompute", "ipu.loader", "ipu.executable_cache"),
    *("ipu.inference_iterations", "ipu.floating_point_exceptions", "ipu.version", "ipu.optimizer_state"),
    *("eval.rescore", "eval.rescore_temperature", "eval.bank", "eval.max_skipped", "eval.runtime"),
    # The data are compared by their fingerprints, so that they may move.
    *("data.train", "data.val", "data.test", "data.videos", "data.metadata", "data.kind", "data.uncaptioned"),
    *("data.workers", "data.deadline", "data.strict", "data.max_skipped", "data.allow_urls", "ipu.replicas"),
)
# These may change as long as the global batch does not, which `resumed_layout` sees to.
_BATCH_SETTINGS = ("train.batch_size", "train.accumulation", "train.cache_embeddings")


@dataclass
class TrainState:
    """Where a run stands. Checkpoints store its fields by these names."""

    step: int = 0
    validated_at: int | None = None
    best_step: int | None = None
    best_score: float | None = None  # Negated for a rank, so that more is always better.
    best_on_schedule: float | None = None  # The best of the validations that count for early stopping.
    without_gain: int = 0  # Such validations since that one.
    skipped: dict[str, str] = field(default_factory=dict)  # Why each unreadable training video is so, by its index.
    skipped_kinds: dict[str, str] = field(default_factory=dict)

    def record_validation(self, value: float, monitor: str, scheduled: bool) -> bool:
        """Returns whether this step is now the best. A tie goes to the later step, but is no gain.

        A validation outside the schedule does not count for early stopping, since an unbroken run would not have it.
        """
        score = -value if monitor.endswith(("MedR", "MeanR")) else value
        self.validated_at = self.step
        if scheduled and (self.best_on_schedule is None or score > self.best_on_schedule):
            self.best_on_schedule = score
            self.without_gain = 0
        elif scheduled:
            self.without_gain += 1
        if self.best_score is None or score >= self.best_score:
            self.best_step = self.step
            self.best_score = score
        return self.best_step == self.step

    def record_skipped(self, errors: Mapping[int, MediaError]) -> None:
        self.skipped = {str(video): error.reason for video, error in errors.items()}
        self.skipped_kinds = {str(video): error.kind.value for video, error in errors.items()}

    def still_skipped(self, catalogue: Catalogue) -> dict[int, MediaError]:
        """The recorded errors, except for files that were missing and are back."""
        errors = {}
        for video, reason in self.skipped.items():
            path = catalogue.path(int(video))
            # Version 1 recorded no kinds. A file that is there and still bad is found again when it is drawn.
            kind = MediaErrorKind(self.skipped_kinds.get(video, MediaErrorKind.MISSING))
            file = catalogue.clip(int(video)).path
            if not (
                kind is MediaErrorKind.MISSING and (file_state(file) if is_url(file) else os.access(file, os.R_OK))
            ):
                errors[int(video)] = MediaError(path, reason, kind)
        return errors


class RunIdentity(NamedTuple):
    """What must stay the same for a run to be resumed, beside its settings."""

    training_data: str
    validation_data: str | None
    optimizer_format: str
    batch_size: list[int]  # Of a step, and of a call.
    split_version: int
    hard_negatives: str | None
    samples_per_loss: int
    extras: Mapping[str, int] = {}  # A checksum of each input that the loss `needs`.

    @classmethod
    def of(cls, splits: Splits, optimizer_format: str, layout: BatchLayout, split_version: int) -> RunIdentity:
        train, val = splits.train, splits.val
        negatives = None if train.negatives is None else replace(train, captions=train.negatives).fingerprint()
        batch_size = [layout.samples_per_step, layout.samples_per_call]
        val_fingerprint = val.fingerprint() if val else None
        data = train.fingerprint(), val_fingerprint
        return cls(*data, optimizer_format, batch_size, split_version, negatives, layout.samples_per_loss)


# The keys under which checkpoints store those fields.
_IDENTITY_KEYS = {
    "training_data": "training data",
    "validation_data": "validation data",
    "optimizer_format": "kind of optimizer (torch or PopTorch)",
    "batch_size": "number of rows in a step and in a call",
    "split_version": "version of the split rules",
    "hard_negatives": "hard negatives",
    "samples_per_loss": "number of rows in a loss",
    "extras": "extras",
}


@dataclass(frozen=True)
class Checkpoint:
    model: ModelBundle
    learner_state: dict[str, Tensor]
    state: TrainState
    identity: dict[str, Any]  # As stored. An older checkpoint may lack a key.
    settings: dict[str, Any]

    @property
    def split_version(self) -> int:
        """The rules by which the run's videos were held out and subsampled."""
        return self.identity.get(_IDENTITY_KEYS["split_version"], 1)

    @property
    def samples_per_step(self) -> int:
        return self.identity[_IDENTITY_KEYS["batch_size"]][0]

    @property
    def samples_per_loss(self) -> int:
        """An older checkpoint has only the settings that decided it."""
        settings = self.settings
        if _IDENTITY_KEYS["samples_per_loss"] in self.identity:
            return self.identity[_IDENTITY_KEYS["samples_per_loss"]]
        if settings["train.cache_embeddings"]:
            return self.samples_per_step
        is_by_replica = "ipu.replicas" in settings
        return (
            settings["train.batch_size"] if is_by_replica else self.samples_per_step // settings["train.accumulation"]
        )

    def has_data(self, splits: Splits) -> bool:
        stored = [self.identity[_IDENTITY_KEYS[name]] for name in ("training_data", "validation_data")]
        return stored == [splits.train.fingerprint(), splits.val.fingerprint() if splits.val else None]

    def completed(self, config: TrainConfig) -> TrainConfig:
        """The config, with the run's own values for what it leaves open."""
        names = [value for key, value in self.settings.items() if key.startswith("model.") and isinstance(value, str)]
        model = config.model.pinned(Commits(names).as_it_began)
        augment = config.data.augment
        if self.split_version < 3:  # Clips were then flipped by default, and recipes cut captions.
            model = model.model_copy(update={"max_tokens": model.max_tokens or self.settings["model.max_tokens"]})
            if "flip" not in augment.model_fields_set:
                augment = augment.model_copy(update={"flip": self.settings["data.augment.flip"]})
        data = config.data.model_copy(update={"augment": augment})
        if config.data.cached_frames == "auto":  # A run that recorded none decoded in every epoch.
            data = data.model_copy(update={"cached_frames": self.settings.get("data.cached_frames")})
        train = config.train.model_copy(update=self._implied_freezing)
        return config.model_copy(update={"model": model, "data": data, "train": train})

    @property
    def _implied_freezing(self) -> dict[str, str]:
        """Before version 3, a shared network stayed frozen whatever the settings said."""
        was_frozen = self.split_version < 3 and self.model.network.shared.library is not None
        return dict.fromkeys(("freeze_video", "freeze_text"), "all") if was_frozen else {}

    def changed_settings(self, config: TrainConfig) -> list[str]:
        before = {**self.settings, **{f"train.{key}": value for key, value in self._implied_freezing.items()}}
        return [
            f"{key} was {before[key]} and is now {value}"
            for key, value in _fixed_settings(self.completed(config)).items()
            # A key that is absent came with a later release, and its default keeps the old behaviour.
            if key not in _BATCH_SETTINGS and _comparable(key, before.get(key, value)) != _comparable(key, value)
        ]

    def require_identity(self, identity: RunIdentity, folder: RunFolder, layout: BatchLayout) -> None:
        for name, value in identity._asdict().items():
            before: Any = self.identity.get(_IDENTITY_KEYS[name], value)
            if before == value:
                continue
            change = f"its {name.replace('_', ' ')} changed since the checkpoint"
            if name == "batch_size":
                change = f"ipu.device_iterations was {before[1] // before[0]} and is now {layout.steps_per_call}"
            elif name == "extras":
                differing, _ = min(before.items() ^ identity.extras.items())
                change = f"the loss's {differing!r} changed since the checkpoint"
            raise TrainingError(
                f"Cannot resume {folder.name}: {change}. "
                f"Put that back, or set model.init={folder.name} and another output."
            )


class Checkpointer:
    """Saves a run's checkpoints and its best model. Every process calls it, and only the main one writes."""

    def __init__(
        self, config: TrainConfig, folder: RunFolder, model: ModelBundle, identity: RunIdentity, weights: Weights
    ) -> None:
        self._folder = folder
        self._weights = weights
        self._keep = config.train.keep_checkpoints
        scratch, only_trained = folder.checkpoints / ".unchanging", config.train.save == "trained"
        with weights.whole_in_main() as is_main:
            self._saver = ModelSaver(model, scratch, only_trained) if is_main else None
        self._description = {
            "format_version": FORMAT_VERSION,
            "identity": {_IDENTITY_KEYS[name]: value for name, value in identity._asdict().items()},
            "settings": _fixed_settings(config),
            "new_parameters": sorted(model.new_parameters),
        }

    def save_best(self, step: int, notes: Mapping[str, float]) -> None:
        with self._weights.whole_in_main():
            if self._saver is not None:
                self._saver.save(self._folder.model, step, notes)

    def save(self, state: TrainState, learner_state: dict[str, Tensor]) -> Path:
        target = self._folder.checkpoints / f"step-{state.step:08d}"
        with self._weights.whole_in_main():
            if self._saver is not None:
                self._write(target, state, learner_state)
        if self._saver is not None:
            self._folder.publish()
        return target

    def _write(self, target: Path, state: TrainState, learner_state: dict[str, Tensor]) -> None:
        assert self._saver is not None
        with replacing(target, CHECKPOINT_FILES) as draft:
            checksums = self._saver.write(draft, state.step, {})
            write_tensors(draft / "optimizer.safetensors", learner_state)
            checksums.update({name: checksum(draft / name) for name in ("model.json", "optimizer.safetensors")})
            description = {**self._description, "progress": asdict(state), "crc32": checksums}
            (draft / "state.json").write_text(json.dumps(with_checksum(description), indent=2) + "\n")
        # Any with a later step is a damaged one that resuming passed over.
        paths = self._folder.steps()
        kept = [path for path in paths if path.name <= target.name][: self._keep]
        for path in set(paths) - set(kept):
            remove_own(path, CHECKPOINT_FILES)
        self._folder.unsaved.unlink(missing_ok=True)

    def close(self) -> None:
        if self._saver is not None:
            self._saver.close()


def checkpoint_to_resume(config: TrainConfig, folder: RunFolder) -> Checkpoint | None:
    """The run's newest, if its settings are still those of `config`."""
    saved = load_newest(folder)
    if saved is None:
        logger.info(f"{folder.name} has no checkpoint yet, so the run starts from its beginning.")
        return None
    if changes := saved.changed_settings(config):
        raise ConfigError(
            f"Cannot resume {folder.name} with other settings: {'; '.join(changes)}. "
            f"Put those back, or set model.init={folder.name} and another output."
        )
    state = saved.state
    if state.best_step is not None and find_model(folder.model) is None:
        logger.warning(f"{folder.model} is gone, so the best model is chosen from step {state.step} on.")
        state.best_step = state.best_score = state.validated_at = None
    return saved


def load_newest(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint that is not damaged; None if the run never wrote one."""
    paths = folder.steps()
    for path in paths:
        try:
            return _load(path)
        except NewerFormatError:
            raise
        except StorageError as error:
            logger.warning(f"passing over a checkpoint: {error}")
    if paths:
        raise StorageError(
            f"Every checkpoint in {folder.checkpoints} is damaged. "
            "Start from its model with model.init and another output."
        )
    return None


def _load(path: Path) -> Checkpoint:
    stored = read_versioned(path / "state.json", FORMAT_VERSION)
    if not matches_checksum(stored):
        raise StorageError(f"{path / 'state.json'} is damaged.")
    for name, expected in stored["crc32"].items():
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise StorageError(f"{path / name} is missing or damaged.")
    model = replace(load_saved(path, verify=False), new_parameters=frozenset(stored["new_parameters"]))
    learner_state = read_tensors(path / "optimizer.safetensors")
    return Checkpoint(model, learner_state, TrainState(**stored["progress"]), stored["identity"], stored["settings"])


def _fixed_settings(config: TrainConfig) -> dict[str, Any]:
    """By dotted key, those that shape the steps. A checkpoint keeps them, since `config.yaml` may be edited."""
    free = tuple(f"{key}." for key in _FREE_ON_RESUME)
    settings = _flattened(config.model_dump(mode="json"))
    del settings["ipu"]  # A rehearsal may gain or lose that section, so `RunIdentity.batch_size` is compared instead.
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(free)}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        is_section = isinstance(value, dict) and key != "options"  # A plugin's options are compared as a whole.
        flat[prefix + key] = "a section" if is_section else value
        if is_section:
            flat.update(_flattened(value, f"{prefix}{key}."))
    return flat


def _comparable(key: str, value: Any) -> Any:
    """What must stay of a setting. Files may move, and a path may be spelled from another folder."""
    if key in ("data.store", "loss.distill.teacher"):  # A run keeps its teacher's embeddings.
        return value is not None
    return Path(value).name if key in PATH_SETTINGS and isinstance(value, str) else value
