"""Runs and models in a bucket. A run writes to a local mirror, and publishes that after each checkpoint.

A bucket can neither rename a folder nor lock it. So a folder counts only once its marker is there, which is uploaded
last and deleted first, and a job that finds another's name in `.writer` stops.
"""

from __future__ import annotations

import os
import re
import uuid
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any, Collection, Iterator, Sequence

from freezeframe.core.errors import ModelError, TrainingError
from freezeframe.core.files import locked, write_text
from freezeframe.core.remote import objects
from freezeframe.core.remote.mirror import Mirror
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.models.files import MODEL_FILES
from freezeframe.runs.folder import CHECKPOINT_FILES, RECORDS, RunFolder
from freezeframe.runs.settings import TrainConfig

_MODEL, _BACKUP = "model/", ".model.previous/"  # The second is where `settled` looks for a model.
_MODEL_MARKER, _CHECKPOINT_MARKER = "model.json", "state.json"
_UNSAVED = "checkpoints/.none-yet"
_LOOSE_FILES = ("config.yaml", *RECORDS, ".wandb-id", "checkpoints/.launch", "tensorboard/events.out.tfevents.*")
_CHECKPOINT = re.compile(r"checkpoints/step-\d{8}/")
_CHECKPOINTS_PULLED = 2  # The newest, and one to fall back on.

_urls_of_copies: dict[str, str] = {}


def run_folder(output: str) -> RunFolder:
    """The folder that a run writes to."""
    path = user_path(output)
    return RemoteRunFolder(str(path)) if is_url(path) else RunFolder(output)


class RemoteRunFolder(RunFolder):
    def __init__(self, url: str) -> None:
        self._mirror = Mirror(url, "runs")
        super().__init__(str(self._mirror.folder))
        self.name = url
        self._remote = RunFolder(url)
        self._writer = self._remote.path / ".writer"
        self._token = uuid.uuid4().hex
        self._must_be_empty = False
        self._keep = 1
        self._fetched: list[str] | None = None  # The checkpoints that there were when it was last fetched.

    def was_begun_by(self, launch: str | None) -> bool:
        return self._remote.was_begun_by(launch)

    def require_permission(self, resume: bool, overwrite: bool) -> None:
        objects.forget_about(self.name)
        self._mirror.remote_keys()  # One listing answers all that follows.
        self._remote.require_permission(resume, overwrite)

    @contextmanager
    def claim(self, resume: bool, overwrite: bool) -> Iterator[None]:
        with locked(self.path, TrainingError(f"Another run is writing to {self.name}. Set another output.")):
            self.require_permission(resume, overwrite)
            self._must_be_empty = not (resume or overwrite)
            trial = self._remote.path / f".trial-{self._token}"  # A refusal must not wait for the first checkpoint.
            write_text(trial, "")
            trial.unlink()
            if resume:
                self.fetch()
            else:
                self._mirror.pull([])
            yield

    def join_main(self) -> None:
        self.fetch()

    def fetch(self) -> None:
        keys = self._mirror.remote_keys()
        self._fetched = whole = _whole_checkpoints(keys)
        checkpoints = [key for folder in whole[:_CHECKPOINTS_PULLED] for key in _in(folder, CHECKPOINT_FILES, keys)]
        self._mirror.pull([*_matching(keys, [_UNSAVED, *_LOOSE_FILES]), *_whole_model(keys), *checkpoints])

    def begin(self, config: TrainConfig, afresh: bool, launch: str | None, bases: Sequence[str] = ()) -> None:
        if self._must_be_empty:  # Preparing may have taken hours.
            self.require_permission(resume=False, overwrite=False)
        if self._fetched is not None and self._fetched != _whole_checkpoints(self._mirror.remote_keys()):
            raise TrainingError(f"Another job is still writing to {self.name}. Stop it, or set another output.")
        super().begin(config, afresh, launch, bases)
        self._keep = config.train.keep_checkpoints
        write_text(self._writer, self._token)
        if afresh:  # In the order of a local run, so that no checkpoint outlasts its model or its config.
            self._mirror.push([_UNSAVED])
            keys = self._mirror.remote_keys()
            for folder in _checkpoints_in(keys):
                self._delete(folder, CHECKPOINT_FILES, keys)
            for folder in (_BACKUP, _MODEL):
                self._delete(folder, MODEL_FILES, keys)

    def publish(self) -> None:
        mirror = self._mirror
        remote, local = mirror.remote_keys(), mirror.local_keys()
        if not self._writer.is_file() or self._writer.read_text() != self._token:
            raise TrainingError(f"Another job has taken over {self.name}, so this one stops and uploads nothing more.")
        mirror.push(_matching(local, [_UNSAVED]))
        mirror.push(_matching(local, _LOOSE_FILES))
        self._publish_model(local, remote)
        own = _checkpoints_in(local)
        for folder in own:
            self._push(folder, CHECKPOINT_FILES, local, remote)
        # Those that resuming passed over go too: later ones, and any that lack their marker.
        earlier = [folder for folder in _whole_checkpoints(remote) if own and folder < own[-1]]
        for folder in set(_checkpoints_in(remote)).difference([*own, *earlier][: self._keep]):
            self._delete(folder, CHECKPOINT_FILES, remote)
        mirror.delete(set(_matching(remote, [_UNSAVED, *_LOOSE_FILES])) - local)

    def _publish_model(self, local: Collection[str], remote: Collection[str]) -> None:
        """The best model so far stays whole somewhere, while a better one takes its place."""
        if _MODEL + _MODEL_MARKER not in local:
            return
        backup = _in(_BACKUP, MODEL_FILES, remote)
        if _MODEL + _MODEL_MARKER in remote and self._mirror.unequal([_MODEL + _MODEL_MARKER]):
            self._mirror.delete(backup)
            backup = [_BACKUP + key[len(_MODEL) :] for key in _in(_MODEL, MODEL_FILES, remote)]
            for key in reversed(backup):
                self._mirror.copy(_MODEL + key[len(_BACKUP) :], key)
        self._push(_MODEL, MODEL_FILES, local, remote)
        self._mirror.delete(backup)

    def _push(self, folder: str, own: Sequence[str], local: Collection[str], remote: Collection[str]) -> None:
        marker, *others = _in(folder, own, local)
        if self._mirror.unequal([marker]):
            self._mirror.delete(key for key in _in(folder, own, remote) if key == marker or key not in local)
        self._mirror.push(others)
        self._mirror.push([marker])

    def _delete(self, folder: str, own: Sequence[str], remote: Collection[str]) -> None:
        self._mirror.delete(_in(folder, own, remote))


def _matching(keys: Collection[str], patterns: Sequence[str]) -> list[str]:
    """In the order of the patterns, each of which may also name a folder."""
    return [key for one in patterns for key in sorted(keys) if fnmatchcase(key, one) or key.startswith(f"{one}/")]


def _in(folder: str, own: Sequence[str], keys: Collection[str]) -> list[str]:
    """The files of a model or a checkpoint, its marker first. Whatever else is in that folder is the user's."""
    return _matching(keys, [folder + name for name in own])


def _checkpoints_in(keys: Collection[str]) -> list[str]:
    """Their folders, newest first."""
    return sorted({found[0] for key in keys if (found := _CHECKPOINT.match(key))}, reverse=True)


def _whole_checkpoints(keys: Collection[str]) -> list[str]:
    return [folder for folder in _checkpoints_in(keys) if folder + _CHECKPOINT_MARKER in keys]


def _whole_model(keys: Collection[str]) -> list[str]:
    whole = [folder for folder in (_MODEL, _BACKUP) if folder + _MODEL_MARKER in keys]
    return _in(whole[0], MODEL_FILES, keys) if whole else []


def local_model(model: Any) -> Any:
    """For a MODEL that is the URL of a run, a model or a pretrained model, the path of a copy; else the same."""
    if not (isinstance(model, (str, os.PathLike)) and is_url(os.path.expandvars(str(model)))):
        return model
    url = str(user_path(str(model)))
    if not is_url(url):
        return url
    objects.forget()
    mirror = Mirror(url, "models")
    keys: Collection[str] = ()
    with suppress(FileNotFoundError):
        keys = mirror.remote_keys()
    if _MODEL_MARKER in keys:
        mirror.pull(_in("", MODEL_FILES, keys))
    elif _whole_model(keys):
        mirror.pull([*_matching(keys, ["config.yaml", *RECORDS]), *_whole_model(keys)])
    elif "config.json" in keys:
        mirror.pull(keys)
    else:
        raise ModelError(f"{url} holds no model. Give the URL of one run or model's folder, without wildcards.")
    _urls_of_copies[str(mirror.folder)] = url
    return str(mirror.folder)


def shown_name(model: str) -> str:
    """The URL, for a path that `local_model` gave."""
    return _urls_of_copies.get(model, model)
