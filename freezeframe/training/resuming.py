"""Whether a run may go on from its newest checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.datasets.catalogue import SPLIT_VERSION
from freezeframe.models.formats.locating import find_model
from freezeframe.training.checkpoints import Checkpoint, load_newest
from freezeframe.training.run_folder import PATH_SETTINGS, RunFolder
from freezeframe.training.settings import Job

# These change where, how fast or for how long a run goes, but not what its steps are.
_FREE_ON_RESUME = (
    *("output", "backend", "threads", "products", "log", "train.precision", "train.compile", "train.recompute"),
    *("eval.batch_size", "eval.time_order", "train.bank_size", "index"),
    *("train.epochs", "train.max_steps", "train.max_minutes", "train.patience", "train.validate_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
    *("ipu.ipus", "ipu.placement", "ipu.memory_proportion", "ipu.recompute", "ipu.loader", "ipu.executable_cache"),
    *("ipu.inference_iterations", "ipu.floating_point_exceptions", "ipu.version", "ipu.optimizer_state"),
    *("eval.rescore", "eval.rescore_temperature", "eval.bank"),
    # The data are compared by their fingerprints, so that they may move.
    *("data.train", "data.val", "data.test", "data.videos", "data.metadata"),
    *("data.workers", "data.deadline", "data.strict", "data.max_skipped"),
)
SPLIT_RULES = "version of the split rules"  # A key of a checkpoint's identity.


def fixed_settings(job: Job) -> dict[str, Any]:
    """By dotted key, those that shape the steps. A checkpoint keeps them, since `config.yaml` may be edited."""
    free = tuple(f"{key}." for key in _FREE_ON_RESUME)
    return {key: value for key, value in _flat(job.model_dump(mode="json")).items() if not f"{key}.".startswith(free)}


def checkpoint_to_resume(job: Job, folder: RunFolder) -> Checkpoint | None:
    """The run's newest, if its settings are still those of `job`."""
    saved = load_newest(folder.checkpoints)
    if saved is None:
        logger.info(f"{folder.path} has no checkpoint yet, so the run starts from its beginning.")
        return None
    changes = [
        f"{key} was {saved.settings[key]} and is now {value}"
        for key, value in fixed_settings(job).items()
        # A key that is absent came with a later release, and its default keeps the old behaviour.
        if _essence(key, saved.settings.get(key, value)) != _essence(key, value)
    ]
    if changes:
        raise ConfigError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changes)}. "
            f"Put those back, or set model.init={folder.path} and another output."
        )
    progress = saved.progress
    if progress.best_step is not None and find_model(folder.model) is None:
        logger.warning(f"{folder.model} is gone, so the best model is chosen from step {progress.step} on.")
        progress.best_step = progress.best_score = progress.validated_at = None
    return saved


def split_version(saved: Checkpoint | None) -> int:
    """The rules by which the run's videos were held out and subsampled."""
    return SPLIT_VERSION if saved is None else saved.identity.get(SPLIT_RULES, 1)


def require_same_identity(saved: Checkpoint, identity: Mapping[str, Any], folder: RunFolder) -> None:
    for name, value in identity.items():
        if saved.identity.get(name, value) != value:
            raise TrainingError(
                f"Cannot resume {folder.path}: its {name} changed since the checkpoint. "
                f"Put that back, or set model.init={folder.path} and another output."
            )


def _essence(key: str, value: Any) -> Any:
    """What must stay of a setting. Files may move, and a path may be spelled from another folder."""
    if key == "data.store":
        return value is not None
    return Path(value).name if key in PATH_SETTINGS and isinstance(value, str) else value


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {})
        if key != "ipu":  # A rehearsal may gain or lose that section; the batch arithmetic is compared instead.
            flat[f"{prefix}{key}"] = "a section" if isinstance(value, dict) else value
    return flat
