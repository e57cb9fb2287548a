"""Checkpoints, which are model folders that also hold the optimizer and the `TrainState`, and resuming from them."""

from __future__ import annotations

import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Mapping, NamedTuple

from torch import Tensor

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.console import logger
from freezeframe.core.errors import (
    ConfigError,
    MediaError,
    MediaErrorKind,
    NewerFormatError,
    StorageError,
    TrainingError,
)
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import checksum
from freezeframe.core.serialization import is_sealed, read_versioned, sealed
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.models.dual_encoder import Model
from freezeframe.models.folder import ModelSaver, read_model
from freezeframe.models.settings import find_model
from freezeframe.models.tensors import read_tensors, write_tensors
from freezeframe.training.run_folder import PATH_SETTINGS, RunFolder
from freezeframe.training.settings import Job

FORMAT_VERSION = 2
# These change where, how fast or for how long a run goes, but not what its steps are.
_FREE_ON_RESUME = (
    *("output", "backend", "threads", "tf32", "products", "log"),
    *("train.precision", "train.compile", "train.recompute", "ipu.layout", "ipu.profile"),
    *("eval.batch_size", "eval.time_order", "train.bank_size", "index"),
    *("train.epochs", "train.max_steps", "train.max_minutes", "train.patience", "train.validate_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
    *("ipu.ipus", "ipu.placement", "ipu.memory_proportion", "ipu.recompute", "ipu.loader", "ipu.executable_cache"),
    *("ipu.inference_iterations", "ipu.floating_point_exceptions", "ipu.version", "ipu.optimizer_state"),
    *("eval.rescore", "eval.rescore_temperature", "eval.bank"),
    # The data are compared by their fingerprints, so that they may move.
    *("data.train", "data.val", "data.test", "data.videos", "data.metadata", "data.kind"),
    *("data.workers", "data.deadline", "data.strict", "data.max_skipped"),
)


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
            if not (kind is MediaErrorKind.MISSING and os.access(catalogue.clip(int(video)).path, os.R_OK)):
                errors[int(video)] = MediaError(path, reason, kind)
        return errors


class RunIdentity(NamedTuple):
    """What must stay the same for a run to be resumed, beside its settings."""

    training_data: str
    validation_data: str | None
    optimizer_format: str
    batch_size: list[int]  # Of a step, and of a call.
    split_version: int


# The keys under which checkpoints store those fields.
_IDENTITY_KEYS = {
    "training_data": "training data",
    "validation_data": "validation data",
    "optimizer_format": "kind of optimizer (torch or PopTorch)",
    "batch_size": "number of rows in a step and in a call",
    "split_version": "version of the split rules",
}


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    learner_state: dict[str, Tensor]
    state: TrainState
    identity: dict[str, Any]  # As stored. An older checkpoint may lack a key.
    settings: dict[str, Any]

    @property
    def split_version(self) -> int:
        """The rules by which the run's videos were held out and subsampled."""
        return self.identity.get(_IDENTITY_KEYS["split_version"], 1)

    def require_identity(self, identity: RunIdentity, folder: RunFolder) -> None:
        for name, value in identity._asdict().items():
            if self.identity.get(_IDENTITY_KEYS[name], value) != value:
                raise TrainingError(
                    f"Cannot resume {folder.path}: its {name.replace('_', ' ')} changed since the checkpoint. "
                    f"Put that back, or set model.init={folder.path} and another output."
                )


class Checkpointer:
    """Saves a run's checkpoints and its best model. Every process calls it, and only the main one writes."""

    def __init__(
        self, job: Job, folder: RunFolder, model: Model, identity: RunIdentity, distributed: DistributedContext
    ) -> None:
        self._folder = folder
        self._keep = job.train.keep_checkpoints
        self._saver = ModelSaver(model, folder.checkpoints / ".unchanging") if distributed.is_main else None
        self._description = {
            "format_version": FORMAT_VERSION,
            "identity": {_IDENTITY_KEYS[name]: value for name, value in identity._asdict().items()},
            "settings": _fixed_settings(job),
            "new_parameters": sorted(model.new_parameters),
        }

    def save_best(self, step: int, notes: Mapping[str, float]) -> None:
        if self._saver is not None:
            self._saver.save(self._folder.model, step, notes)

    def save(self, state: TrainState, learner_state: dict[str, Tensor]) -> Path:
        target = self._folder.checkpoints / f"step-{state.step:08d}"
        if self._saver is not None:
            self._write(target, state, learner_state)
        return target

    def _write(self, target: Path, state: TrainState, learner_state: dict[str, Tensor]) -> None:
        assert self._saver is not None
        with replacing(target) as draft:
            checksums = self._saver.write(draft, state.step, {})
            write_tensors(draft / "optimizer.safetensors", learner_state)
            checksums.update({name: checksum(draft / name) for name in ("model.json", "optimizer.safetensors")})
            description = {**self._description, "progress": asdict(state), "crc32": checksums}
            (draft / "state.json").write_text(json.dumps(sealed(description), indent=2) + "\n")
        # Any with a later step is a damaged one that resuming passed over.
        paths = _newest_first(self._folder)
        kept = [path for path in paths if path.name <= target.name][: self._keep]
        for path in set(paths) - set(kept):
            shutil.rmtree(path, ignore_errors=True)
        self._folder.unsaved.unlink(missing_ok=True)

    def close(self) -> None:
        if self._saver is not None:
            self._saver.close()


def checkpoint_to_resume(job: Job, folder: RunFolder) -> Checkpoint | None:
    """The run's newest, if its settings are still those of `job`."""
    saved = load_newest(folder)
    if saved is None:
        logger.info(f"{folder.path} has no checkpoint yet, so the run starts from its beginning.")
        return None
    changes = [
        f"{key} was {saved.settings[key]} and is now {value}"
        for key, value in _fixed_settings(job).items()
        # A key that is absent came with a later release, and its default keeps the old behaviour.
        if _comparable(key, saved.settings.get(key, value)) != _comparable(key, value)
    ]
    if changes:
        raise ConfigError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changes)}. "
            f"Put those back, or set model.init={folder.path} and another output."
        )
    state = saved.state
    if state.best_step is not None and find_model(folder.model) is None:
        logger.warning(f"{folder.model} is gone, so the best model is chosen from step {state.step} on.")
        state.best_step = state.best_score = state.validated_at = None
    return saved


def load_newest(folder: RunFolder) -> Checkpoint | None:
    """The newest checkpoint that is not damaged; None if the run never wrote one."""
    paths = _newest_first(folder)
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
    if not is_sealed(stored):
        raise StorageError(f"{path / 'state.json'} is damaged.")
    for name, expected in stored["crc32"].items():
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise StorageError(f"{path / name} is missing or damaged.")
    weights, tokenizer = read_model(path, verify=False)
    network, _ = weights.build_network()
    model = Model(network, tokenizer, frozenset(stored["new_parameters"]), tuple(weights.speech_files))
    learner_state = read_tensors(path / "optimizer.safetensors")
    return Checkpoint(model, learner_state, TrainState(**stored["progress"]), stored["identity"], stored["settings"])


def _newest_first(folder: RunFolder) -> list[Path]:
    return sorted(folder.checkpoints.glob("step-" + "[0-9]" * 8), reverse=True)


def _fixed_settings(job: Job) -> dict[str, Any]:
    """By dotted key, those that shape the steps. A checkpoint keeps them, since `config.yaml` may be edited."""
    free = tuple(f"{key}." for key in _FREE_ON_RESUME)
    settings = _flattened(job.model_dump(mode="json"))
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
    if key == "data.store":
        return value is not None
    return Path(value).name if key in PATH_SETTINGS and isinstance(value, str) else value
