"""The run folder: one writer at a time, and nothing overwritten unasked."""

from __future__ import annotations

import json
import os
import shutil
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Sequence

import yaml

from freezeframe.core.errors import TrainingError
from freezeframe.core.files import is_locked, locked, remove_drafts, remove_own, settled, write_text
from freezeframe.core.fingerprints import checksum
from freezeframe.core.paths import expand
from freezeframe.core.remote.paths import as_path, user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.record import training_content
from freezeframe.datasets.registry import built_in_names
from freezeframe.models.files import MODEL_FILES
from freezeframe.runs.settings import TrainConfig
from freezeframe.storage.manifest import SPLITS

_SECONDS_TO_WAIT_FOR_MAIN = 120.0
RECORDS = (
    *("metrics.jsonl", "results.json", "report.html", "splits.parquet", "neighbours.npy"),
    *("partition.npz", "inherited.parquet", "start.json", "teacher.npz"),
)
_CONTENTS = ("config.yaml", "checkpoints", "model", "tensorboard", *RECORDS)
# The file that makes a folder a checkpoint goes first, so that a kill leaves no checkpoint that looks whole.
CHECKPOINT_FILES = ("state.json", "optimizer.safetensors", *MODEL_FILES)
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
    *("data.uncaptioned", "loss.distill.teacher"),
)


def is_run_config(path: Path) -> bool:
    is_config = path.name == "config.yaml" and path.is_file()
    if not (is_config and any(any(path.parent.glob(sign)) for sign in _SIGNS_OF_A_RUN)):
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER.encode()


def migrated(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's stored settings, as this release names them."""
    if "openblas" not in str(settings.get("products")):  # A matmul library of earlier releases.
        return settings
    return {**settings, "products": [name.replace("openblas", "torch") for name in settings["products"]]}


class RunFolder:
    def __init__(self, output: str) -> None:
        self.path = user_path(output)
        self.name = str(self.path)  # As users know it.
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.results = self.path / "results.json"
        self.neighbours = self.path / "neighbours.npy"
        self.splits = self.path / "splits.parquet"
        self.partition = self.path / "partition.npz"
        self.inherited = self.path / "inherited.parquet"
        self.start = self.path / "start.json"
        self.teacher = self.path / "teacher.npz"
        self.report = self.path / "report.html"
        self.contents = [self.path / name for name in _CONTENTS]
        self.model = self.path / "model"
        self.checkpoints = self.path / "checkpoints"
        # Tells a run that was killed before its first checkpoint from one whose checkpoints were deleted.
        self.unsaved = self.checkpoints / ".none-yet"
        self.launch = self.checkpoints / ".launch"

    @contextmanager
    def claim(self, resume: bool, overwrite: bool) -> Iterator[None]:
        """Holds the folder against other runs. Nothing in it changes until `begin`."""
        is_new = not self.path.exists()
        with locked(self.path, TrainingError(f"Another run is writing to {self.path}. Set another output.")):
            self.require_permission(resume, overwrite)
            try:
                yield
            finally:
                if is_new and [path.name for path in self.path.glob("*")] == [".lock"]:
                    shutil.rmtree(self.path, ignore_errors=True)

    def steps(self) -> list[Path]:
        """Its checkpoints, newest first. A folder that has only the user's files left in it is none."""
        folders = sorted(self.checkpoints.glob("step-" + "[0-9]" * 8), reverse=True)
        return [folder for folder in folders if any(any(folder.glob(name)) for name in CHECKPOINT_FILES)]

    def seeds(self) -> list[Path]:
        """The runs inside it, if it is the output of a list of seeds."""
        return [] if self.config.exists() else sorted(path.parent for path in self.path.glob("seed-*/config.yaml"))

    def starting_model(self) -> str | None:
        """Its `model.init`, if its config can be read."""
        with suppress(OSError, yaml.YAMLError, TypeError, KeyError):
            return yaml.safe_load(self.config.read_bytes())["model"]["init"]
        return None

    def read_metrics(self) -> list[dict[str, Any]]:
        """The rows of its `metrics.jsonl`, except for any that a crash or a full disk left broken."""
        rows = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.is_file() else []:
            with suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and "step" in row]

    def with_own_store(self, config: TrainConfig) -> TrainConfig:
        """Version 1 recorded `data.store` as it was typed, relative to a folder that most likely holds the run."""
        store = config.data.store
        if store is None or store == "auto" or expand(store).exists():
            return config
        for folder in self.path.absolute().parents:
            if (folder / expand(store) / SPLITS).is_file():
                data = config.data.model_copy(update={"store": str(folder / expand(store))})
                return config.model_copy(update={"data": data})
        return config

    def was_begun_by(self, launch: str | None) -> bool:
        return launch is not None and self.launch.is_file() and self.launch.read_text() == launch

    def name_of(self, path: Path) -> str:
        return str(as_path(self.name) / path.relative_to(self.path))

    def publish(self) -> None:
        """The main process calls it whenever the folder is in a state that a run could resume from."""

    def fetch(self) -> None:
        """Another process calls it before it reads what the main one has published."""

    def join_main(self) -> None:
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

    def require_permission(self, resume: bool, overwrite: bool) -> None:
        found = [name for name in _CONTENTS if (self.path / name).exists()]
        only_marked = self.checkpoints.is_dir() and all(self.unsaved.name in p.name for p in self.checkpoints.iterdir())
        if found == ["checkpoints"] and only_marked:  # The run was killed before it wrote anything else.
            return
        if found and not is_run_config(self.config):
            raise TrainingError(f"{self.path} holds {found[0]}, which no run wrote. Set another output.")
        if found and not (resume or overwrite):
            raise TrainingError(
                f"{self.path} already holds a run. Pass --resume to carry it on or --overwrite to replace it, "
                "or set another output."
            )
        if resume and self.model.exists() and not (self.unsaved.exists() or self.steps()):
            raise TrainingError(
                f"{self.path} has a model but no checkpoints to resume from. "
                "Start from the model with model.init, into another output."
            )

    def begin(self, config: TrainConfig, afresh: bool, launch: str | None, bases: Sequence[str] = ()) -> None:
        """`bases` are the models that the starting one takes weights from."""
        replaced = [as_path(self.name).resolve() / name for name in _CONTENTS]
        for name in filter(None, [config.model.init, *bases] if afresh else []):
            source = user_path(name).resolve()
            if source == self.path.resolve() or {source, *source.parents} & set(replaced):
                role = "its model.init" if name == config.model.init else "which its model.init needs"
                raise TrainingError(f"Starting this run would delete {name}, {role}. Set another output.")
        for data in filter(None, (*config.data.train, config.data.val, config.data.test)):
            if user_path(data.path).resolve() in replaced:
                raise TrainingError(f"Starting this run would replace {data.path}, its data. Set another output.")
        if settled(self.model) != self.model:
            settled(self.model).rename(self.model)
        # In this order, a kill at any point leaves a folder that is known for a run, and no checkpoint in it that
        # lacks its model or is another config's.
        if afresh:
            write_text(self.unsaved, "")
            self._remove_earlier_run()
        self.results.unlink(missing_ok=True)
        self.report.unlink(missing_ok=True)
        remove_drafts(self.path)
        remove_drafts(self.checkpoints)
        settings = config.model_dump(mode="json", exclude={"output"})  # A run can be moved.
        _make_paths_absolute(settings)
        write_text(self.config, _HEADER + yaml.safe_dump(settings, sort_keys=False))
        if launch is not None:
            write_text(self.launch, launch)

    def _remove_earlier_run(self) -> None:
        """Only what a run writes goes. The user's own files stay, also inside `model/` and `checkpoints/`."""
        for checkpoint in self.steps():
            remove_own(checkpoint, CHECKPOINT_FILES)
        self.launch.unlink(missing_ok=True)
        remove_own(self.model, MODEL_FILES)
        remove_own(self.path / "tensorboard", ["events.out.tfevents.*"])
        for name in RECORDS:
            (self.path / name).unlink(missing_ok=True)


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
        if isinstance(value, str) and value not in ("auto", *built_in_names()):
            path = user_path(value)
            holder[key] = str(path.absolute()) if is_url(path) or path.exists() else value


def run_of(model: Path) -> Path | None:
    """The run that a path or a link names, itself or by its model or one of its checkpoints."""
    paths = (model, Path(os.path.realpath(model)))
    folders = (folder for path in paths for folder in (path, *list(path.parents)[:2]))
    return next((run for run in folders if is_run_config(run / "config.yaml")), None)


def recipe_of(model: Path) -> str | None:
    """What runs that repeat one experiment share: their data, all settings but the seed, and any checkpoint's step."""
    run = run_of(model)
    if run is None:
        return None
    try:
        settings = dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        return None
    checkpoint = model.name if model.parent.name == "checkpoints" else None
    folder = RunFolder(str(run))
    inherited = checksum(folder.inherited) if folder.inherited.is_file() else None
    content = {"data": training_content(folder.splits), "inherited": inherited}
    return repr({**settings, "seed": None, "output": None, "checkpoint": checkpoint, "content": content})
