"""Writing a run's model again and again, without writing what never changes more than once."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any, Mapping

from freezeframe.core.errors import TrainingError, some_of
from freezeframe.core.files import link_or_copy, replacing
from freezeframe.core.fingerprints import checksum
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.folder import FROZEN, SPEECH, write_model
from freezeframe.models.formats.tensors import read_tensors, write_tensors


class ModelSaver:
    """Frozen weights and the speech model are written to `scratch`, and each saved folder links to them."""

    def __init__(self, model: Model, scratch: Path) -> None:
        self._model, self._scratch = model, scratch
        parameters = dict(model.network.named_parameters())
        frozen = {name: value for name, value in parameters.items() if not value.requires_grad}
        mostly = 2 * sum(value.numel() for value in frozen.values()) > sum(p.numel() for p in parameters.values())
        self._frozen = frozen.keys() if mostly else set()
        with replacing(scratch) as draft:
            (draft / SPEECH).mkdir(parents=True)
            if mostly:
                write_tensors(draft / FROZEN, frozen)
            for path in model.speech_files:
                if path.suffix == ".bin":  # A model folder holds no pickle.
                    write_tensors(draft / SPEECH / "model.safetensors", read_tensors(path))
                else:
                    shutil.copyfile(path, draft / SPEECH / path.name)
        self._checksums = {path.relative_to(scratch).as_posix(): checksum(path) for path in scratch.rglob("*.*")}

    def write(self, folder: Path, step: int, notes: Mapping[str, Any]) -> dict[str, int]:
        """Fills a new folder, which the caller then moves into place, and gives its files' checksums."""
        weights = {name: value for name, value in self._model.network.state_dict().items() if name not in self._frozen}
        # A sum is non-finite if any term is, and needs no tensor of flags.
        if broken := [name for name, value in weights.items() if not value.float().sum().isfinite()]:
            raise TrainingError(
                f"After step {step}, {some_of(broken, 3)} are not finite, so nothing was saved. "
                "Lower train.lr, or train in 32 bits (train.precision, ipu.weights)."
            )
        checksums = write_model(folder, self._model, weights, {"step": step, **notes}, self._checksums)
        for name in self._checksums:
            link_or_copy(self._scratch / name, folder / name)
        return checksums

    def save(self, folder: Path, step: int, notes: Mapping[str, Any]) -> None:
        with replacing(folder) as draft:
            self.write(draft, step, notes)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
