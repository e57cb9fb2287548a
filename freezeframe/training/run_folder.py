"""The run folder: one writer at a time, and nothing overwritten unasked."""

from __future__ import annotations

import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

import yaml

from freezeframe.core.errors import TrainingError
from freezeframe.core.files import is_locked, locked, remove_drafts, settled, write_text
from freezeframe.core.paths import expand
from freezeframe.datasets.registry import built_in_names
from freezeframe.store.manifest import SPLITS
from freezeframe.training.settings import Job

_SECONDS_TO_WAIT_FOR_MAIN = 120.0
_RESULTS = ("metrics.jsonl", "results.json", "report.html", "model", "tensorboard", "splits.parquet", "neighbours.npy")
_CONTENTS = ("config.yaml", "checkpoints", *_RESULTS)
_HEADER = "# Every setting of this freezeframe run.\n"
# A config may be copied anywhere, so a folder is a run only if it also holds one of these.
_SIGNS_OF_A_RUN = (
    "checkpoints/.none-yet",
    "checkpoints/step-*/state.json",
    "model/model.json",
    ".model.previous",
    "splits.parquet",
)
# The settings, beside those of data sets, that may name a local file or folder.
PATH_SETTINGS = (
    *("model.init", "model.video", "model.text", "model.tokenizer", "model.audio.model"),
    *("preprocess.extractors.audio.model", "eval.bank", "data.store", "ipu.executable_cache"),
)


def is_run_config(path: Path) -> bool:
    if (
        path.name != "config.yaml"
        or not path.is_file()
        or not any(any(path.parent.glob(sign)) for sign in _SIGNS_OF_A_RUN)
    ):
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = expand(output)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.neighbours = self.path / "neighbours.npy"
        self.report = self.path / "report.html"
        self.contents = [self.path / name for name in _CONTENTS]
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        # Tells a run that was killed before its first checkpoint from one whose checkpoints were deleted.
        self.unsaved = self.checkpoints / ".none-yet"
        self._launch = self.checkpoints / ".launch"

    @contextmanager
    def claim(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Holds the folder against other runs. Nothing in it changes until `begin`."""
        is_new = not self.path.exists()
        with locked(self.path, TrainingError(f"Another run is writing to {self.path}. Set another output.")):
            self._require_permission(resume, overwrite)
            try:
                yield
            finally:
                if is_new and [path.name for path in self.path.glob("*")] == [".lock"]:
                    shutil.rmtree(self.path, ignore_errors=True)

    def with_own_store(self, job: Job) -> Job:
        """Version 1 recorded `data.store` as it was typed, relative to a folder that most likely holds the run."""
        store = job.data.store
        if store is None or store == "auto" or expand(store).exists():
            return job
        for folder in self.path.absolute().parents:
            if (folder / expand(store) / SPLITS).is_file():
                data = job.data.model_copy(update={"store": str(folder / expand(store))})
                return job.model_copy(update={"data": data})
        return job

    def was_begun_by(self, launch: str | None) -> bool:
        return launch is not None and self._launch.is_file() and self._launch.read_text() == launch

    def require_shared_with_main(self) -> None:
        """To resume, another process must see the main one's very folder, and so its lock.

        From a copy it could start at another step, and the two sets of gradients would be averaged unnoticed.
        """
        deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_MAIN
        while not is_locked(self.path):
            if time.monotonic() > deadline:
                raise TrainingError(
                    f"The first process does not hold {self.path} as this one sees it. "
                    "To resume, every host needs that same folder, on a shared file system with locks."
                )
            time.sleep(0.1)

    def _require_permission(self, resume: bool, overwrite: bool) -> None:
        found = [name for name in _CONTENTS if (self.path / name).exists()]
        only_marked = self.checkpoints.is_dir() and all(self.unsaved.name in p.name for p in self.checkpoints.iterdir())
        if found == ["checkpoints"] and only_marked:  # The run was killed before it wrote anything else.
            return
        if found and not is_run_config(self.config):
            raise TrainingError(f"{self.path} holds a {found[0]} that no run wrote. Set another output.")
        if found and not (resume or overwrite):
            raise TrainingError(
                f"{self.path} already holds a run. Pass --resume to carry it on or --overwrite to replace it, "
                "or set another output."
            )
        if resume and self.model.exists() and not (self.unsaved.exists() or any(self.checkpoints.glob("step-*"))):
            raise TrainingError(
                f"{self.path} has a model but no checkpoints to resume from. "
                "Start from the model with model.init, into another output."
            )

    def begin(self, job: Job, afresh: bool, launch: str | None) -> None:
        source = expand(job.model.init).resolve() if job.model.init else None
        replaced = [self.path.resolve() / name for name in _CONTENTS]
        if afresh and source and (source == self.path.resolve() or {source, *source.parents} & set(replaced)):
            raise TrainingError(f"Starting this run would delete {job.model.init}, its model.init. Set another output.")
        if settled(self.model) != self.model:
            settled(self.model).rename(self.model)
        # In this order, a kill at any point leaves a folder that is known for a run, and no checkpoint in it that
        # lacks its model or is another config's.
        outdated = [self.results, self.report]
        if afresh:
            write_text(self.unsaved, "")
            outdated = [path for path in self.checkpoints.iterdir() if path != self.unsaved]
            outdated += [self.path / name for name in _RESULTS]
        for path in outdated:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        remove_drafts(self.path)
        remove_drafts(self.checkpoints)
        settings = job.model_dump(mode="json", exclude={"output"})  # A run can be moved.
        _make_paths_absolute(settings)
        write_text(self.config, _HEADER + yaml.safe_dump(settings, sort_keys=False))
        if launch is not None:
            write_text(self._launch, launch)


def _make_paths_absolute(settings: dict[str, Any]) -> None:
    """So that the run resumes from any folder. Names of hub models and of built-in data sets stay as they are."""
    data = settings["data"]
    sources = filter(None, [data, *data["train"], data["val"], data["test"]])
    places = [(source, key) for source in sources for key in ("path", "videos", "metadata")]
    for setting in PATH_SETTINGS:
        *sections, key = setting.split(".")
        holder = settings
        for section in sections:
            holder = holder.get(section) or {}
        places.append((holder, key))
    for holder, key in places:
        value = holder.get(key)
        if isinstance(value, str) and value not in ("auto", *built_in_names()) and expand(value).exists():
            holder[key] = str(expand(value).absolute())


def run_of(model: Path) -> Path | None:
    """The run that a path names, itself or by its model or one of its checkpoints."""
    return next((run for run in (model, *list(model.parents)[:2]) if is_run_config(run / "config.yaml")), None)


def recipe_of(model: Path) -> str | None:
    """What runs that repeat one experiment share: all settings but the seed, and any checkpoint's step."""
    run = run_of(model)
    if run is None:
        return None
    try:
        settings = dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        return None
    checkpoint = model.name if model.parent.name == "checkpoints" else None
    return repr({**settings, "seed": None, "output": None, "checkpoint": checkpoint})
