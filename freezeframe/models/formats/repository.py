"""A model in the Hugging Face layout, on the hub or in a folder."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from freezeframe.core.console import warn_once
from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.paths import expand
from freezeframe.models.formats.locating import require_hub_name
from freezeframe.models.formats.tensors import read_tensors
from freezeframe.models.tokenizer import lower_cased, siglip_tokenizer

# Taking one of these for absent would put defaults in its place.
_DESCRIPTIONS = ("config.json", "preprocessor_config.json", "tokenizer_config.json")


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._revision: str | None = None
        self._folder = expand(name) if expand(name).is_dir() else None
        if self._folder is None:
            require_hub_name(name)

    def file(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        try:
            known = try_to_load_from_cache(self.name, name, revision=self._revision) if self._revision else None
            if known is not None:
                return Path(known) if isinstance(known, str) else None  # The cache also knows what does not exist.
            path = Path(hf_hub_download(self.name, name, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:  # There is no network.
            if name in _DESCRIPTIONS and try_to_load_from_cache(self.name, name) is None:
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

    def image_processor(self) -> dict[str, Any]:
        """How the model's pictures are prepared. transformers 5 saves that inside the settings of the processor."""
        nested = self.json("processor_config.json", required=False).get("image_processor")
        settings = nested or self.json("preprocessor_config.json", required=False)
        if not settings:
            warn_once(
                f"{self.name} has no image processor settings (preprocessor_config.json or processor_config.json), "
                "so the usual mean, crop and interpolation of its kind are taken. Save its processor beside it."
            )
        return settings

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
