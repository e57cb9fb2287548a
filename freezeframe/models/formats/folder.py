"""The model folder: `model.json`, `model.safetensors` and `tokenizer.json`. It loads offline."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from freezeframe import __version__
from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.files import read_versioned, settled
from freezeframe.models.architecture import Architecture
from freezeframe.models.assembly import Draft
from freezeframe.models.dual_encoder import Model
from freezeframe.models.formats.tensors import read_tensors, write_tensors
from freezeframe.models.tokenizer import Tokenizer

FORMAT_VERSION = 1


def find_model(path: Path) -> Path | None:
    """The model folder that `path` is, or that a run at `path` holds."""
    return next((f for f in (settled(path), settled(path / "model")) if (f / "model.json").is_file()), None)


def write_model(folder: Path, model: Model, weights: Mapping[str, Tensor], notes: Mapping[str, Any]) -> None:
    """Fills a new folder, which the caller then moves into place. `notes` are for people."""
    tokenizer = model.tokenizer
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": f"freezeframe {__version__}",
        "architecture": model.architecture.model_dump(mode="json"),
        "tokenizer": {key: getattr(tokenizer, key) for key in ("pad_id", "max_tokens", "always_pad")},
        "notes": dict(notes),
    }
    folder.mkdir()
    write_tensors(folder / "model.safetensors", weights)
    (folder / "tokenizer.json").write_text(tokenizer.definition, encoding="utf-8")
    (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def read_model(folder: Path) -> tuple[Draft, Tokenizer]:
    description = read_versioned(folder / "model.json", FORMAT_VERSION)
    weights = read_tensors(folder / "model.safetensors")
    try:
        architecture = Architecture.model_validate(description["architecture"])
        definition = (folder / "tokenizer.json").read_text(encoding="utf-8")
        tokenizer = Tokenizer(definition, **description["tokenizer"])
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ModelError(f"The model in {folder} is damaged ({first_line(error)}).") from None
    return Draft(str(folder), architecture, weights), tokenizer
