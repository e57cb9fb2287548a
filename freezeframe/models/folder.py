"""The model folder: `model.json`, `model.safetensors`, and the files that docs/models.md lists."""

from __future__ import annotations

import json
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping, Tuple

import torch
from torch import Tensor, nn

from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import ModelError, TrainingError, reported_as, some_of
from freezeframe.core.files import link_or_copy, replacing
from freezeframe.core.fingerprints import checksum, fingerprint_text
from freezeframe.core.plugins import import_name
from freezeframe.core.records import read_versioned
from freezeframe.core.version import __version__
from freezeframe.models.architecture import Architecture, Base
from freezeframe.models.backbones import text_backbones, video_backbones
from freezeframe.models.dual_encoder import DualEncoder, ModelBundle
from freezeframe.models.files import MODEL_FILES
from freezeframe.models.lora import merge_lora, plain_weights
from freezeframe.models.names import find_model
from freezeframe.models.shared import SHARED
from freezeframe.models.tensors import fingerprint_tensors, read_tensors, write_tensors
from freezeframe.models.tokenizer import USUAL_TOKENS, TextProcessor, Tokenizer, lower_cased
from freezeframe.models.verifying import is_intact
from freezeframe.models.weights import LoadedWeights

FORMAT_VERSION = 3
# A folder may also hold frozen weights in a file of their own, a speech model, and a query bank.
_FROZEN = "frozen.safetensors"
_SPEECH = "speech"
_BANK = "bank.safetensors"
_WORTH_SHARING = 100_000_000  # So many frozen parameters get that file even if they are the minority.
# The fields of `Architecture` that have another key in `model.json`.
_STORED_KEYS = {"preprocess": "pixels", "audio": "sound"}
OpenBase = Callable[[Base], Tuple[LoadedWeights, TextProcessor]]


def has_audio(path: Path) -> bool:
    """Whether `path` is a run or a model folder whose model fuses audio features."""
    folder = find_model(path)
    return folder is not None and (folder / _SPEECH).is_dir()


class ModelSaver:
    """Saves a model again and again. What never changes is written once, to `scratch`, and each folder links to it.

    With `only_trained`, folders name the model's base in place of holding what is unchanged from that.
    """

    def __init__(self, model: ModelBundle, scratch: Path, only_trained: bool = False) -> None:
        self._model = model
        self._scratch = scratch
        self._only_trained = only_trained
        weights, fixed = plain_weights(model.network), _fixed_weights(model.network)
        # A shared network's own files hold its frozen weights in either form.
        self._inherited = {name for name in fixed.keys() & model.inherited if only_trained or name.startswith(SHARED)}
        self._base = None
        if only_trained and model.base is not None:
            fingerprint = _base_fingerprint({name: fixed[name] for name in self._inherited}, model.tokenizer)
            self._base = {"settings": model.base.model_dump(exclude_defaults=True), "fingerprint": fingerprint}
        own = {
            name: value for name, value in weights.items() if not (name in self._inherited or name.startswith(SHARED))
        }
        frozen = {name: value for name, value in own.items() if name in fixed}
        frozen_count, count = (sum(value.numel() for value in part.values()) for part in (frozen, own))
        self._frozen = set(frozen) if frozen_count > min(count / 2, _WORTH_SHARING) else set()
        with replacing(scratch) as draft:
            (draft / _SPEECH).mkdir(parents=True)
            if self._frozen:
                write_tensors(draft / _FROZEN, frozen)
            for path in model.speech_files:
                if path.suffix == ".bin":  # A model folder holds no pickle.
                    write_tensors(draft / _SPEECH / "model.safetensors", read_tensors(path))
                else:
                    shutil.copyfile(path, draft / _SPEECH / path.name)
            self._shared_files = model.network.shared.bundled_files()
            for name, path in self._shared_files.items():
                link_or_copy(path, draft / name)
        self._linked = _checksums(scratch)

    def save(self, folder: Path, step: int, notes: Mapping[str, Any]) -> None:
        with replacing(folder, MODEL_FILES) as draft:
            self.write(draft, step, notes, merged=not self._only_trained)

    def write(self, folder: Path, step: int, notes: Mapping[str, Any], merged: bool = False) -> dict[str, int]:
        """Fills a new folder, and returns the checksum of each file but `model.json`. `notes` are for people.

        `merged` puts any LoRA adapters into their layers' weights, which then replace those of the frozen file.
        A shared network that has changed is then written in its own library's files.
        """
        model, linked = self._model, self._linked
        weights = self._changing_weights(step, merged)
        architecture = model.architecture.model_dump(mode="json", exclude={"lora"} if merged else None)
        folder.mkdir()
        if merged and any(name.startswith(SHARED) for name in weights):
            weights = {name: value for name, value in weights.items() if not name.startswith(SHARED)}
            linked = {name: value for name, value in linked.items() if name not in self._shared_files}
            options = model.network.shared.bundle(folder)
            for backbone in ("text", "video"):
                architecture[backbone]["options"].update(options)
        write_tensors(folder / "model.safetensors", weights)
        for name, text in ({} if self._base else model.tokenizer.files()).items():
            (folder / name).write_text(text, encoding="utf-8")
        checksums = {**_checksums(folder), **linked}
        description = {
            "format_version": FORMAT_VERSION,
            "written_by": f"freezeframe {__version__}",
            "architecture": {_STORED_KEYS.get(key, key): value for key, value in architecture.items()},
            "tokenizer": model.tokenizer.settings,
            **({"base": self._base} if self._base else {}),
            "imports": {tower: import_name(type(getattr(model.network, tower))) for tower in ("video", "text")},
            "notes": {"step": step, **notes},
            "crc32": dict(sorted(checksums.items())),
        }
        (folder / "model.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        for name in linked:
            link_or_copy(self._scratch / name, folder / name)
        return checksums

    def _changing_weights(self, step: int, merged: bool) -> dict[str, Tensor]:
        """Those that neither the base nor the frozen file has."""
        lora = self._model.architecture.lora if merged else None
        adapted = {f"{layer}.weight" for layer in (lora.layers if lora else ()) if not layer.startswith(SHARED)}
        unchanged = (self._frozen | self._inherited) - adapted
        all_weights = plain_weights(self._model.network)
        weights = {name: value for name, value in all_weights.items() if name not in unchanged}
        # A sum is non-finite if any term is, and needs no tensor of flags.
        if broken := [name for name, value in weights.items() if not value.detach().float().sum().isfinite()]:
            raise TrainingError(
                f"After step {step}, {some_of(broken, 3)} are not finite, so nothing was saved. "
                "Lower train.lr, or train in 32 bits (train.precision, ipu.weights)."
            )
        return merge_lora(weights, lora)

    def close(self) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)


def _fixed_weights(network: DualEncoder) -> dict[str, Tensor]:
    """Those that training leaves alone. Buffers, such as running statistics, move unless both backbones are frozen."""
    has_fixed_buffers = network.text.is_frozen() and network.video.is_frozen()
    return {
        name: value
        for name, value in plain_weights(network).items()
        if not value.requires_grad and (has_fixed_buffers or isinstance(value, nn.Parameter))
    }


def _checksums(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in folder.rglob("*") if path.is_file()}


def _base_fingerprint(inherited: Mapping[str, Tensor], tokenizer: TextProcessor) -> str:
    return fingerprint_text([fingerprint_tensors(dict(sorted(inherited.items()))), json.dumps(tokenizer.signature)])


def read_model(
    folder: Path, open_base: OpenBase, verify: bool = True, accept_edits: bool = False
) -> tuple[LoadedWeights, TextProcessor]:
    """`verify` compares the files with their checksums, which a caller may have done already.

    A file that differs is refused, unless `accept_edits`. The query bank of the former weights is then left out.
    """
    description = read_versioned(folder / "model.json", FORMAT_VERSION)
    tensors = read_tensors(folder / "model.safetensors")
    if (folder / _FROZEN).is_file():
        tensors = {**read_tensors(folder / _FROZEN), **tensors}
    with reported_as(ModelError, f"The model in {folder} is damaged", Exception):
        field_of = {key: field for field, key in _STORED_KEYS.items()}
        stored = {field_of.get(key, key): value for key, value in description["architecture"].items()}
        architecture = Architecture.model_validate(stored)
        checksums, imports = dict(description["crc32"]), dict(description.get("imports", {}))
        base = Base(**description["base"]["settings"]) if "base" in description else None
    video_backbone = video_backbones.find(architecture.video.family, imports.get("video"))
    text_backbone = text_backbones.find(architecture.text.family, imports.get("text"))
    speech = sorted((folder / _SPEECH).glob("*"))
    if architecture.audio and not speech:
        raise ModelError(f"The model in {folder} is damaged: its {_SPEECH} folder is missing.")
    changed = _changed_files(folder, checksums) if verify else []
    if changed and not accept_edits:
        raise ModelError(
            f"{changed[0]} is {'not as it was saved' if changed[0].exists() else 'missing'}, so the model is damaged. "
            "Copy it again from its source. If you changed it on purpose, set model.accept_edits=true."
        )
    bank = None if changed else _read_bank(folder, architecture.embed_dim)
    weights = LoadedWeights(str(folder), architecture, tensors, speech_files=speech, bank=bank, base=base)
    if base is not None:
        return weights, _inherit_from_base(weights, base, open_base, description)
    if (shared := video_backbone.open_shared(architecture, folder)) is not None:
        weights.share(shared)
    with reported_as(ModelError, f"The model in {folder} is damaged", Exception):
        tokenizer = text_backbone.open_processor(folder, description["tokenizer"], shared)
    is_first_siglip = description["format_version"] == 1 and architecture.text.family == "siglip"
    if is_first_siglip and isinstance(tokenizer, Tokenizer) and tokenizer.is_cased:
        warn_once(
            f"{folder} was saved without SigLIP's lower-casing of text, which is now applied. If its training "
            "captions had capital letters, its weights and query bank learned from garbled text: train it again."
        )
        tokenizer = Tokenizer(lower_cased(tokenizer.definition), **description["tokenizer"])
    return weights, tokenizer


def _inherit_from_base(
    weights: LoadedWeights, base: Base, open_base: OpenBase, description: Mapping[str, Any]
) -> TextProcessor:
    """Returns the tokenizer, which is the base's too."""
    needs = f"{weights.origin} holds only what was trained, and takes the rest from {base.init}"
    try:
        pretrained, tokenizer = open_base(base)
    except ModelError as error:
        raise ModelError(f"{needs}. {error}") from None
    if isinstance(tokenizer, Tokenizer):
        tokenizer = tokenizer.with_settings(**description["tokenizer"])
    inherited = {name: value for name, value in pretrained.tensors.items() if name not in weights.tensors}
    if _base_fingerprint(inherited, tokenizer) != description["base"]["fingerprint"]:
        raise ModelError(f"{needs}, which no longer has the weights and the tokenizer that it was built on.")
    weights.inherit(inherited)
    return tokenizer


def has_former_token_limit(folder: Path, architecture: Architecture, tokenizer: TextProcessor) -> bool:
    """Before version 3, a BERT was saved with a limit of 64 tokens when nobody had asked for one."""
    if architecture.text.family != "bert" or tokenizer.max_tokens != USUAL_TOKENS:
        return False
    return read_versioned(folder / "model.json", FORMAT_VERSION)["format_version"] < 3


def _changed_files(folder: Path, checksums: Mapping[str, int]) -> list[Path]:
    paths = {folder / name: expected for name, expected in checksums.items()}
    return [path for path, expected in paths.items() if not is_intact(path, expected, checksum)]


def write_bank(folder: Path, captions: Tensor) -> None:
    """Adds a query bank (N, E) to a finished model folder.

    The file holds its own checksum, so that no kill can come between the two, and that of the model which made it.
    """
    tensors = {"captions": captions, "checksum": _bank_checksum(captions), "model": _model_checksum(folder)}
    with replacing(folder / _BANK) as draft:
        write_tensors(draft, tensors)


def _bank_checksum(captions: Tensor) -> Tensor:
    return torch.tensor(zlib.crc32(captions.contiguous().numpy().tobytes()))


def _model_checksum(folder: Path) -> Tensor:
    checksums = read_versioned(folder / "model.json", FORMAT_VERSION)["crc32"]
    return torch.tensor(zlib.crc32(json.dumps(checksums, sort_keys=True).encode()))


def _read_bank(folder: Path, embed_dim: int) -> Tensor | None:
    """A model works without its bank, so one that is damaged or another model's is only left out."""
    path = folder / _BANK
    if not path.is_file():
        return None
    problem = "is damaged"
    with suppress(ModelError, KeyError):
        tensors = read_tensors(path)
        captions = tensors["captions"]
        # Version 1 wrote neither checksum, and version 2 only the bank's own.
        if len(tensors) == 1 or tensors["checksum"] == _bank_checksum(captions):
            has_other_weights = "model" in tensors and tensors["model"] != _model_checksum(folder)
            if captions.shape[1:] == (embed_dim,) and not has_other_weights:
                return captions
            problem = "was made by other weights"
    logger.warning(
        f"{path} {problem}, so the model has no query bank. Resume its run to make another, or set eval.bank."
    )
    return None
