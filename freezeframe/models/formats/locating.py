"""What a model's name refers to. It imports no torch, so that a mistyped path is refused at once."""

from __future__ import annotations

import re
from pathlib import Path

from freezeframe.core.errors import ModelError
from freezeframe.core.files import settled
from freezeframe.core.paths import expand

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or that a run at `path` holds."""
    return next((f for f in (settled(path), settled(path / "model")) if (f / "model.json").is_file()), None)


def require_hub_name(name: str) -> None:
    """For a name that is not found here. A mistyped path must not fetch a stranger's model of that name."""
    if name.endswith(_FILE_SUFFIXES) or Path(name.partition("/")[0]).exists() or not _HUB_NAME.fullmatch(name):
        raise ModelError(f"{name} does not exist. Give a run or model folder, a checkpoint or a hub name.")


def require_model(name: str) -> None:
    """Refuses what is neither here nor could be on the hub."""
    if not settled(expand(name)).exists():
        require_hub_name(name)
