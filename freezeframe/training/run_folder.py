"""The run folder: one writer at a time, and nothing overwritten unasked."""

from __future__ import annotations

import errno
import fcntl
import shutil
from contextlib import contextmanager
from typing import Any, Iterator, Mapping

import yaml

from freezeframe.core.errors import ConfigError, StorageError, TrainingError
from freezeframe.core.files import expand, remove_drafts, settled, write_text
from freezeframe.training.settings import Job

_CONTENTS = (
    "config.yaml",
    "metrics.jsonl",
    "results.json",
    "report.html",
    "model",
    "checkpoints",
    "tensorboard",
)
# These change where, how fast or for how long a run goes, but not what its steps are.
_FREE_ON_RESUME = (
    *("output", "backend", "threads", "log", "eval.batch_size", "eval.time_order", "train.precision"),
    *("train.epochs", "train.max_steps", "train.max_minutes", "train.patience", "train.validate_every"),
    *("train.checkpoint_every", "train.keep_checkpoints"),
    # The data are compared by their fingerprints, so that they may move.
    *("data.train", "data.val", "data.test", "data.videos", "data.metadata"),
    *("data.workers", "data.deadline", "data.strict", "data.max_skipped"),
)


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = expand(output)
        self.config, self.metrics = self.path / "config.yaml", self.path / "metrics.jsonl"
        self.results, self.report = self.path / "results.json", self.path / "report.html"
        self.model, self.checkpoints = self.path / "model", self.path / "checkpoints"

    @contextmanager
    def claim(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Holds the folder against other runs. Nothing in it changes until `begin`."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("w")
        except OSError as error:
            raise StorageError(f"Cannot use {self.path} as the run folder: {error.strerror}. Set output.") from None
        with lock:
            try:
                # Unlike flock, this is not inherited by workers, which outlive a killed run for a moment.
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):  # Else the file system has no locks.
                    raise TrainingError(f"Another run is writing to {self.path}. Set another output.") from None
            self._require_permission(resume, overwrite)
            yield

    def _require_permission(self, resume: bool, overwrite: bool) -> None:
        found = [name for name in _CONTENTS if (self.path / name).exists()]
        if found and not self._is_a_run():
            raise TrainingError(f"{self.path} holds a {found[0]} that no run wrote. Set another output.")
        if found and not (resume or overwrite):
            raise TrainingError(
                f"{self.path} already holds a run. Pass --resume to carry it on or --overwrite to replace it, "
                "or set another output."
            )
        if resume and not overwrite and self.model.exists() and not self.checkpoints.exists():
            raise TrainingError(
                f"{self.path} has a model but no checkpoints to resume from. "
                "Start from the model with model.init, into another output."
            )

    def _is_a_run(self) -> bool:
        return self.config.is_file() and self.config.read_bytes().startswith(_HEADER.encode())

    def require_same_run(self, job: Job) -> None:
        before = _flat(yaml.safe_load(self.config.read_text(encoding="utf-8")))
        changes = [
            f"{key} was {before[key]} and is now {value}"
            for key, value in _flat(job.model_dump(mode="json")).items()
            # A key that is absent came with a later release, and its default keeps the old behaviour.
            if before.get(key, value) != value and not f"{key}.".startswith(tuple(f"{k}." for k in _FREE_ON_RESUME))
        ]
        if changes:
            raise ConfigError(
                f"Cannot resume {self.path} with other settings: {'; '.join(changes)}. "
                f"Resume with {self.config} as the config, or start a new run with model.init={self.path}."
            )

    def begin(self, job: Job, afresh: bool) -> None:
        if settled(self.model) != self.model:
            settled(self.model).rename(self.model)
        for path in [self.path / name for name in _CONTENTS[1:]] if afresh else [self.results, self.report]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.checkpoints.mkdir(exist_ok=True)
        remove_drafts(self.path)
        remove_drafts(self.checkpoints)
        write_text(self.config, _HEADER + yaml.safe_dump(job.model_dump(mode="json"), sort_keys=False))


_HEADER = "# Every setting of this freezeframe run.\n"


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value})
    return flat
