"""Checkpoints: model folders that also hold the optimizer and the run's position."""

from __future__ import annotations

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from freezeframe.core.console import logger
from freezeframe.core.errors import NewerFormatError, StorageError
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import checksum
from freezeframe.core.serialization import is_sealed, read_versioned, sealed
from freezeframe.models.assembly import assemble
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.folder import read_model
from freezeframe.models.formats.tensors import read_tensors, write_tensors
from freezeframe.training.progress import Progress
from freezeframe.training.saving import ModelSaver

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    model: Model
    learner_state: dict[str, Tensor]
    progress: Progress
    # What must be the same for the run to go on: fingerprints of its data, and the like.
    identity: dict[str, Any]
    settings: dict[str, Any]


def save_checkpoint(folder: Path, checkpoint: Checkpoint, saver: ModelSaver, keep: int) -> None:
    step = checkpoint.progress.step
    target = folder / f"step-{step:08d}"
    with replacing(target) as draft:
        checksums = saver.write(draft, step, {})
        write_tensors(draft / "optimizer.safetensors", checkpoint.learner_state)
        state = {
            "format_version": FORMAT_VERSION,
            "progress": asdict(checkpoint.progress),
            "identity": checkpoint.identity,
            "settings": checkpoint.settings,
            "new_parameters": sorted(checkpoint.model.new),
            "crc32": {
                **checksums,
                **{name: checksum(draft / name) for name in ("model.json", "optimizer.safetensors")},
            },
        }
        (draft / "state.json").write_text(json.dumps(sealed(state), indent=2) + "\n")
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
            logger.warning(f"passing over a checkpoint: {error}")
    if paths:
        raise StorageError(
            f"Every checkpoint in {folder} is damaged. Start from its model with model.init and another output."
        )
    return None


def _load(path: Path) -> Checkpoint:
    state = read_versioned(path / "state.json", FORMAT_VERSION)
    if not is_sealed(state):
        raise StorageError(f"{path / 'state.json'} is damaged.")
    for name, expected in state["crc32"].items():
        if not (path / name).is_file() or checksum(path / name) != expected:
            raise StorageError(f"{path / name} is missing or damaged.")
    progress, identity, new = Progress(**state["progress"]), state["identity"], state["new_parameters"]
    draft, tokenizer = read_model(path, verify=False)
    model = Model(assemble(draft)[0], tokenizer, frozenset(new), tuple(draft.speech_files))
    return Checkpoint(model, read_tensors(path / "optimizer.safetensors"), progress, identity, state["settings"])


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8), reverse=True)
