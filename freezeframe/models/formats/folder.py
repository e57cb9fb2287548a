"""The model folder: `model.json`, `model.safetensors` and `tokenizer.json`. It loads offline."""

from __future__ import annotations

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping

import torch
from torch import Tensor

from freezeframe import __version__
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.files import replacing
from freezeframe.core.fingerprints import checksum
from freezeframe.core.serialization import read_versioned
from freezeframe.models.architecture import Architecture
from freezeframe.models.assembly import Draft
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.locating import find_model
from freezeframe.models.formats.tensors import read_tensors, write_tensors
from freezeframe.models.tokenizer import Tokenizer, lower_cased

FORMAT_VERSION = 2
# Beside those, it may have frozen weights in a file of their own, a speech model, and a query bank.
FROZEN, SPEECH, _BANK = "frozen.safetensors", "speech", "bank.safetensors"


def has_audio(path: Path) -> bool:
    """Whether `path` is a run or a model folder whose model fuses audio features."""
    folder = find_model(path)
    return folder is not None and (folder / SPEECH).is_dir()


def write_model(
    folder: Path, model: Model, weights: Mapping[str, Tensor], notes: Mapping[str, Any], others: Mapping[str, int]
) -> dict[str, int]:
    """Fills a new folder, and gives the checksum of each file but `model.json`.

    `notes` are for people. `others` are the checksums of files that the caller will add.
    """
    tokenizer = model.tokenizer
    folder.mkdir()
    write_tensors(folder / "model.safetensors", weights)
    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    checksums = {**others, **{name: checksum(folder / name) for name in ("model.safetensors", "tokenizer.json")}}
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"freezeframe {__version__}",
        "architecture": model.architecture.model_dump(mode="json"),
        "tokenizer": {key: getattr(tokenizer, key) for key in ("pad_id", "max_tokens", "always_pad")},
        "notes": dict(notes),
        "crc32": dict(sorted(checksums.items())),
    }
    (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
    return checksums


def read_model(folder: Path, verify: bool = True) -> tuple[Draft, Tokenizer]:
    """`verify` compares the files with their checksums, which a caller may have done already."""
    description = read_versioned(folder / "model.json", FORMAT_VERSION)
    weights = read_tensors(folder / "model.safetensors")
    if (folder / FROZEN).is_file():
        weights.update(read_tensors(folder / FROZEN))
    try:
        architecture = Architecture.model_validate(description["architecture"])
        definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer = Tokenizer(definition, **description["tokenizer"])
        checksums = dict(description["crc32"])
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ModelError(f"The model in {folder} is damaged ({first_line(error)}).") from None
    speech = sorted((folder / SPEECH).glob("*"))
    if architecture.sound and not speech:
        raise ModelError(f"The model in {folder} is damaged: its {SPEECH} folder is missing.")
    if verify:
        _verify(folder, checksums)
    if description["format_version"] == 1 and architecture.text.family == "siglip" and tokenizer.is_cased:
        warn_once(
            f"{folder} was saved without SigLIP's lower-casing of text, which is now applied. If its training "
            "captions had capital letters, its weights and query bank learned from garbled text: train it again."
        )
        tokenizer = Tokenizer(lower_cased(definition), **description["tokenizer"])
    return Draft(str(folder), architecture, weights, speech_files=speech, bank=_read_bank(folder)), tokenizer


def _verify(folder: Path, checksums: Mapping[str, int]) -> None:
    for name, expected in checksums.items():
        path = folder / name
        # Not an error, since people do average or prune weights in place.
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
