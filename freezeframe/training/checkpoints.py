"""Checkpoints: model folders that also hold the optimizer and the run's position."""

from __future__ import annotations

import json
import shutil
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from freezeframe.core.console import warn
from freezeframe.core.errors import NewerFormatError, StorageError, TrainingError, some_of
from freezeframe.core.files import read_versioned, replacing
from freezeframe.models.assembly import assemble
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.folder import read_model, write_model
from freezeframe.models.formats.tensors import read_tensors, write_tensors
from freezeframe.training.progress import Progress

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    learner_state: dict[str, Tensor]
    progress: Progress
    # What must be the same for the run to go on: fingerprints of its data, and the like.
    identity: dict[str, Any]


def finite_weights(model: Model, step: int) -> dict[str, Tensor]:
    weights = model.network.state_dict()
    # A sum is non-finite if any term is, and needs no tensor of flags.
    broken = [name for name, value in weights.items() if not value.float().sum().isfinite()]
    if broken:
        raise TrainingError(
            f"After step {step}, {some_of(broken, 3)} are not finite, so nothing was saved. "
            "Lower train.lr, or set train.precision=fp32."
        )
    return weights


def save_model(folder: Path, model: Model, step: int, notes: Mapping[str, Any]) -> None:
    weights = finite_weights(model, step)
    with replacing(folder) as draft:
        write_model(draft, model, weights, {"step": step, **notes})


def save_checkpoint(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    step = checkpoint.progress.step
    weights = finite_weights(checkpoint.model, step)
    target = folder / f"step-{step:08d}"
    with replacing(target) as draft:
        write_model(draft, checkpoint.model, weights, {"step": step})
        write_tensors(draft / "optimizer.safetensors", checkpoint.learner_state)
        state = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(checkpoint.progress),
            "identity": checkpoint.identity,
            "new_parameters": sorted(checkpoint.model.new),
            "crc32": {path.name: _checksum(path) for path in sorted(draft.iterdir())},
        }
        (draft / "state.json").write_text(json.dumps(state, indent=2) + "\n")
    # Any with a later step is a damaged one that resuming passed over.
    earlier = [path for path in _newest_first(folder) if path.name <= target.name]
    for path in set(_newest_first(folder)) - set(earlier[:keep]):
        shutil.rmtree(path, ignore_errors=True)


def load_newest(folder: Path) -> Checkpoint | None:
    """The newest whole checkpoint; None if the run never wrote one."""
    paths = _newest_first(folder)
    for path in paths:
        try:
            return _load(path)
        except NewerFormatError:
            raise
        except StorageError as error:
            warn(f"passing over a checkpoint: {error}")
    if paths:
        raise StorageError(
            f"Every checkpoint in {folder} is damaged. Start from its model with model.init and another output."
        )
    return None


def _load(path: Path) -> Checkpoint:
    state = read_versioned(path / "state.json", FORMAT_VERSION)
    try:
        for name, checksum in state["crc32"].items():
            if not (path / name).is_file() or _checksum(path / name) != checksum:
                raise StorageError(f"{path / name} is missing or damaged.")
        progress, identity, new = Progress(**state["progress"]), state["identity"], state["new_parameters"]
    except (KeyError, TypeError):
        raise StorageError(f"{path / 'state.json'} is damaged.") from None
    draft, tokenizer = read_model(path)
    model = Model(assemble(draft)[0], tokenizer, frozenset(new))
    return Checkpoint(model, read_tensors(path / "optimizer.safetensors"), progress, identity)


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8), reverse=True)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
