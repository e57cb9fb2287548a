"""Models in the Hugging Face layout, on the hub or in a folder, and renaming their weights to ours.

Weights are read by name, because the names in transformers' files are stable while its classes change between versions.
"""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any, Iterable, Mapping

import tokenizers
import torch
from torch import Tensor

from freezeframe.core.console import warn_once
from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.paths import expand
from freezeframe.models.settings import require_hub_name
from freezeframe.models.tensors import read_tensors
from freezeframe.models.tokenizer import lower_cased, siglip_tokenizer

# If one of these cannot be fetched, it must not be taken for absent, since defaults would then replace it.
_CONFIG_FILES = ("config.json", "preprocessor_config.json", "tokenizer_config.json")
EXPORTED_FRAMES = "freezeframe_frames"  # In the config.json of our exports: the number of frames of a clip.
_ACTIVATIONS = {
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), "gelu_tanh"),
    **{name: name for name in ("gelu", "quick_gelu", "relu")},
}


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._revision: str | None = None
        self._folder = expand(name) if expand(name).is_dir() else None
        if self._folder is None:
            require_hub_name(name)

    def file(self, name: str) -> Path | None:
        """The local path of one of its files, which is downloaded if need be; None if it has no such file."""
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            known = try_to_load_from_cache(self.name, name, revision=self._revision) if self._revision else None
            if known is not None:
                return Path(known) if isinstance(known, str) else None  # The cache also knows what does not exist.
            path = Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:  # There is no network.
            if name in _CONFIG_FILES and try_to_load_from_cache(self.name, name) is None:
                raise self._unavailable(name, error) from None
            return None  # It is known to be absent, or is one of several alternatives.
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
            raise self._unavailable(name, error) from None
        # All files then come from one commit, and without a network only the first has to wait for a timeout.
        self._revision = self._revision or path.parent.name
        return path

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name)
        if path is None and required:
            raise ModelError(f"{self.name} has no {name}, so it is not a model of a kind that can be loaded.")
        try:
            return {**json.loads(path.read_text(encoding="utf-8"))} if path else {}
        except (ValueError, TypeError, RecursionError) as error:
            raise ModelError(f"{path} is damaged ({first_line(error)}).") from None

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.json("config.json")

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    def require_depth(self, found: int, stated: int | None) -> None:
        if stated not in (None, found):
            raise ModelError(f"{self.name} has the weights of {found} blocks, but its config says {stated}.")

    def image_processor(self) -> dict[str, Any]:
        """The settings of the model's image processor. transformers 5 nests them in those of the processor."""
        nested = self.json("processor_config.json", required=False).get("image_processor")
        settings = nested or self.json("preprocessor_config.json", required=False)
        if not settings:
            warn_once(
                f"{self.name} has no image processor settings (preprocessor_config.json or processor_config.json), "
                "so the usual mean, crop and interpolation of its kind are taken. Save its processor beside it."
            )
        return settings

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        for name in ("model.safetensors", "pytorch_model.bin"):
            whole = self.file(name)
            if whole is not None:
                return read_tensors(whole)
            shards = sorted(set(self.json(f"{name}.index.json", required=False).get("weight_map", {}).values()))
            paths = [path for shard in shards if (path := self.file(shard))]
            if paths:
                return {key: value for path in paths for key, value in read_tensors(path).items()}
        raise ModelError(f"The weights of {self.name} (model.safetensors) are absent, or could not be fetched.")

    def tokenizer(self) -> tuple[str, int]:
        """A tokenizer's definition, and its padding id."""
        config = self.json("tokenizer_config.json", required=False)
        pieces = self.file("spiece.model") if config.get("tokenizer_class") == "SiglipTokenizer" else None
        if pieces is not None:
            definition = siglip_tokenizer(pieces.read_bytes())
        else:
            ready = self.file("tokenizer.json")
            definition = ready.read_text(encoding="utf-8") if ready else self._converted_tokenizer()
        pad = config.get("pad_token") or ""
        try:
            backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # The library raises a bare Exception.
            raise ModelError(f"The tokenizer of {self.name} is damaged ({first_line(error)}).") from None
        if config.get("do_lower_case"):  # SigLIP 2 says so here only, and has never seen a capital letter.
            definition = lower_cased(definition)
        return definition, backend.token_to_id(pad["content"] if isinstance(pad, dict) else pad) or 0

    def _converted_tokenizer(self) -> str:
        # Given no vocabulary, transformers makes up a tokenizer that knows no words.
        if not any(self.file(name) for name in ("vocab.txt", "vocab.json", "sentencepiece.bpe.model")):
            raise ModelError(f"{self.name} has no tokenizer files. Save its tokenizer beside it.")
        from transformers import AutoTokenizer

        try:
            source = str(self._folder or self.name)
            return AutoTokenizer.from_pretrained(source, trust_remote_code=False).backend_tokenizer.to_str()
        except (OSError, ValueError, AttributeError) as error:
            raise ModelError(f"The tokenizer of {self.name} cannot be read ({first_line(error)}).") from None

    def _unavailable(self, name: str, error: Exception) -> ModelError:
        cause = "no answer" if type(error).__name__ == "LocalEntryNotFoundError" else first_line(error).rstrip(".")
        return ModelError(
            f"{self.name} is not a file or folder here, and neither the model hub ({cause}) nor its cache gave its "
            f"{name}. Check the spelling and the network, or name the model's folder."
        )


def activation_of(name: str, origin: str) -> Any:
    """Our name for one of transformers' activations."""
    if name not in _ACTIVATIONS:
        raise ModelError(f"{origin} uses the activation '{name}', which is not supported.")
    return _ACTIVATIONS[name]


def pixel_statistics(processor: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`mean` and `std` of a `PreprocessConfig`, from an image processor's settings or else its family's `defaults`."""
    if not processor.get("do_normalize", True):
        return {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    statistics = {}
    for name in ("mean", "std"):
        value = processor.get(f"image_{name}") or defaults.get(f"image_{name}", 0.5)
        statistics[name] = (value,) * 3 if isinstance(value, (int, float)) else tuple(value)
    return statistics


class Renamer:
    """Moves tensors from another library's names to ours; a missing one is an error that names it."""

    def __init__(self, origin: str, tensors: Mapping[str, Tensor], prefixes: Iterable[str] = ()) -> None:
        self.origin = origin
        self.renamed: dict[str, Tensor] = {}
        self.theirs: dict[str, Tensor] = {}
        self.used: set[str] = set()
        wrappers = tuple(prefixes)
        for name, value in tensors.items():
            while name.startswith(wrappers):
                name = name.partition(".")[2]
            # BERT's first checkpoints name a norm's weights as TensorFlow did.
            self.theirs[name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")] = value

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.theirs:
            raise ModelError(f"{self.origin} lacks the tensor {name}.")
        self.used.add(name)
        return self.theirs[name]

    def layer(self, ours: str, *theirs: str, parts: Iterable[str] = ("weight", "bias")) -> None:
        """A layer's weight and bias. Several of `theirs` are stacked, as q, k and v are."""
        for part in parts:
            values = [self[f"{name}.{part}"] for name in theirs]
            self.renamed[f"{ours}.{part}"] = torch.cat(values) if len(values) > 1 else values[0]

    def blocks(self, ours: str, theirs: str, layers: Mapping[str, Any]) -> int:
        """Every numbered block under `theirs`, by a map from our layers to one or several of theirs."""
        numbers = [int(name[len(theirs) + 1 :].split(".")[0]) for name in self.theirs if name.startswith(f"{theirs}.")]
        depth = max(numbers, default=0) + 1
        for number in range(depth):
            for layer, sources in layers.items():
                names = [sources] if isinstance(sources, str) else sources
                self.layer(f"{ours}.{number}.{layer}", *(f"{theirs}.{number}.{name}" for name in names))
        return depth
