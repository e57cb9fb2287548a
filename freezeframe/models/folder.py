"""The model folder: `model.json`, `model.safetensors` and `tokenizer.json`. It loads offline."""

from __future__ import annotations

import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from freezeframe import __version__
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ModelError, TrainingError, first_line, some_of
from freezeframe.core.files import link_or_copy, replacing
from freezeframe.core.fingerprints import checksum
from freezeframe.core.serialization import read_versioned
from freezeframe.models.architecture import Architecture
from freezeframe.models.dual_encoder import Model
from freezeframe.models.settings import find_model
from freezeframe.models.tensors import read_tensors, write_tensors
from freezeframe.models.tokenizer import Tokenizer, lower_cased
from freezeframe.models.weights import LoadedWeights

FORMAT_VERSION = 2
# A folder may also hold frozen weights in a file of their own, a speech model, and a query bank.
_FROZEN = "frozen.safetensors"
_SPEECH = "speech"
_BANK = "bank.safetensors"
_WORTH_SHARING = 100_000_000  # So many frozen parameters get that file even if they are the minority.
# The fields of `Architecture` that have another key in `model.json`.
_STORED_KEYS = {"preprocess": "pixels", "audio": "sound"}


def has_audio(path: Path) -> bool:
    """Whether `path` is a run or a model folder whose model fuses audio features."""
    folder = find_model(path)
    return folder is not None and (folder / _SPEECH).is_dir()


class ModelSaver:
    """Saves a model again and again. What never changes is written once, to `scratch`, and each folder links to it."""

    def __init__(self, model: Model, scratch: Path) -> None:
        self._model = model
        self._scratch = scratch
        parameters = dict(model.network.named_parameters())
        frozen = {name: value for name, value in parameters.items() if not value.requires_grad}
        frozen_count, count = (sum(value.numel() for value in part.values()) for part in (frozen, parameters))
        self._frozen = frozen if frozen_count > min(count / 2, _WORTH_SHARING) else {}
        with replacing(scratch) as draft:
            (draft / _SPEECH).mkdir(parents=True)
            if self._frozen:
                write_tensors(draft / _FROZEN, frozen)
            for path in model.speech_files:
                if path.suffix == ".bin":  # A model folder holds no pickle.
                    write_tensors(draft / _SPEECH / "model.safetensors", read_tensors(path))
                else:
                    shutil.copyfile(path, draft / _SPEECH / path.name)
        self._linked = {path.relative_to(scratch).as_posix(): checksum(path) for path in scratch.rglob("*.*")}

    def save(self, folder: Path, step: int, notes: Mapping[str, Any]) -> None:
        with replacing(folder) as draft:
            self.write(draft, step, notes, merged=True)

    def write(self, folder: Path, step: int, notes: Mapping[str, Any], merged: bool = False) -> dict[str, int]:
        """Fills a new folder, and returns the checksum of each file but `model.json`. `notes` are for people.

        `merged` puts any LoRA adapters into their layers' weights, which then replace those of the frozen file.
        """
        model, lora = self._model, self._model.architecture.lora
        state = model.network.merged_weights() if merged else model.network.state_dict()
        unchanged = self._frozen.keys() - {f"{layer}.weight" for layer in (lora.layers if lora and merged else ())}
        weights = {name: value for name, value in state.items() if name not in unchanged}
        # A sum is non-finite if any term is, and needs no tensor of flags.
        if broken := [name for name, value in weights.items() if not value.float().sum().isfinite()]:
            raise TrainingError(
                f"After step {step}, {some_of(broken, 3)} are not finite, so nothing was saved. "
                "Lower train.lr, or train in 32 bits (train.precision, ipu.weights)."
            )
        folder.mkdir()
        write_tensors(folder / "model.safetensors", weights)
        (folder / "tokenizer.json").write_text(model.tokenizer.definition, encoding="utf-8")
        checksums = {name: checksum(folder / name) for name in ("model.safetensors", "tokenizer.json")}
        checksums.update(self._linked)
        architecture = model.architecture.model_dump(mode="json", exclude={"lora"} if merged else None)
        description = {
            "format_version": FORMAT_VERSION,
            "written_by": f"freezeframe {__version__}",
            "architecture": {_STORED_KEYS.get(key, key): value for key, value in architecture.items()},
            "tokenizer": {key: getattr(model.tokenizer, key) for key in ("pad_id", "max_tokens", "always_pad")},
            "notes": {"step": step, **notes},
            "crc32": dict(sorted(checksums.items())),
        }
        (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        for name in self._linked:
            link_or_copy(self._scratch / name, folder / name)
        return checksums

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)


def read_model(folder: Path, verify: bool = True) -> tuple[LoadedWeights, Tokenizer]:
    """`verify` compares the files with their checksums, which a caller may have done already."""
    description = read_versioned(folder / "model.json", FORMAT_VERSION)
    weights = read_tensors(folder / "model.safetensors")
    if (folder / _FROZEN).is_file():
        weights = {**read_tensors(folder / _FROZEN), **weights}
    try:
        field_of = {key: field for field, key in _STORED_KEYS.items()}
        stored = {field_of.get(key, key): value for key, value in description["architecture"].items()}
        architecture = Architecture.model_validate(stored)
        definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer = Tokenizer(definition, **description["tokenizer"])
        checksums = dict(description["crc32"])
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ModelError(f"The model in {folder} is damaged ({first_line(error)}).") from None
    speech = sorted((folder / _SPEECH).glob("*"))
    if architecture.audio and not speech:
        raise ModelError(f"The model in {folder} is damaged: its {_SPEECH} folder is missing.")
    if verify:
        _verify(folder, checksums)
    if description["format_version"] == 1 and architecture.text.family == "siglip" and tokenizer.is_cased:
        warn_once(
            f"{folder} was saved without SigLIP's lower-casing of text, which is now applied. If its training "
            "captions had capital letters, its weights and query bank learned from garbled text: train it again."
        )
        tokenizer = Tokenizer(lower_cased(definition), **description["tokenizer"])
    return LoadedWeights(str(folder), architecture, weights, speech_files=speech, bank=_read_bank(folder)), tokenizer


def _verify(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, expected in checksums.items():
        path = folder / name
        # This is no error, since people do average or prune weights in place.
        if path.is_file() and checksum(path) != expected:
            logger.warning(
                f"{path} is not as it was saved. Unless you changed it, it is damaged and its results are wrong."
            )


def write_bank(folder: Path, captions: Tensor) -> None:
    """Adds a query bank (N, E) to a finished model folder.

    The file holds its own checksum, so that no kill can come between the two.
    """
    with replacing(folder / _BANK) as draft:
        write_tensors(draft, {"captions": captions, "checksum": _bank_checksum(captions)})


def _bank_checksum(captions: Tensor) -> Tensor:
    return torch.tensor(zlib.crc32(captions.contiguous().numpy().tobytes()))


def _read_bank(folder: Path) -> Tensor | None:
    """A model works without its bank, so a damaged one is only left out."""
    path = folder / _BANK
    if not path.is_file():
        return None
    with suppress(ModelError, KeyError):
        tensors = read_tensors(path)
        # Version 1 wrote no checksum.
        if len(tensors) == 1 or tensors["checksum"] == _bank_checksum(tensors["captions"]):
            return tensors["captions"]
    logger.warning(
        f"{path} is damaged, so the model has no query bank. Resume its run to make another, or set eval.bank."
    )
    return None
