"""Whether a run may go on from its newest checkpoint."""

from __future__ import annotations

from typing import Any, Mapping

from freezeframe.core.console import say, warn
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.models.formats.folder import find_model
from freezeframe.training.checkpoints import Checkpoint, load_newest
from freezeframe.training.run_folder import RunFolder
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


def fixed_settings(job: Job) -> dict[str, Any]:
    """By dotted key, those that shape the steps. A checkpoint keeps them, since `config.yaml` may be edited."""
    free = tuple(f"{key}." for key in _FREE_ON_RESUME)
    return {key: value for key, value in _flat(job.model_dump(mode="json")).items() if not f"{key}.".startswith(free)}


def resumable(job: Job, folder: RunFolder, identity: Mapping[str, Any]) -> Checkpoint | None:
    saved = load_newest(folder.checkpoints)
    if saved is None:
        say(f"{folder.path} has no checkpoint yet, so the run starts from its beginning.")
        return None
    way_out = f"set model.init={folder.path} and another output."
    changes = [
        f"{key} was {saved.settings[key]} and is now {value}"
        for key, value in fixed_settings(job).items()
        # A key that is absent came with a later release, and its default keeps the old behaviour.
        if saved.settings.get(key, value) != value
    ]
    if changes:
        raise ConfigError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changes)}. Put those back, or {way_out}"
        )
    for name, value in identity.items():
        if saved.identity.get(name, value) != value:
            raise TrainingError(
                f"Cannot resume {folder.path}: its {name} changed since the checkpoint. Put that back, or {way_out}"
            )
    progress = saved.progress
    if progress.best_step is not None and find_model(folder.model) is None:
        warn(f"{folder.model} is gone, so the best model is chosen from step {progress.step} on.")
        progress.best_step = progress.best_score = progress.validated_at = None
    say(f"Resuming after step {progress.step}.")
    return saved


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {})
        if key != "ipu":  # A rehearsal may gain or lose that section; the batch arithmetic is compared instead.
            flat[f"{prefix}{key}"] = "a section" if isinstance(value, dict) else value
    return flat
