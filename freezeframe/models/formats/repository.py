"""A model in the Hugging Face layout, on the hub or in a folder."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from freezeframe.core.errors import ModelError, first_line
from freezeframe.core.files import expand
from freezeframe.models.formats.tensors import read_tensors
from freezeframe.models.tokenizer import siglip_tokenizer

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = expand(name) if expand(name).is_dir() else None
        # A mistyped path must not fetch a stranger's model of that name.
        local = name.endswith(_FILE_SUFFIXES) or Path(name.partition("/")[0]).exists()
        if self._folder is None and (local or not _HUB_NAME.fullmatch(name)):
            raise ModelError(f"{name} does not exist. Give a run or model folder, a checkpoint or a hub name.")

    def file(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except errors.LocalEntryNotFoundError as error:
            if name != "config.json":
                return None  # Offline, a file that was never fetched is most likely one that does not exist.
            raise self._unavailable(error) from None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
            raise self._unavailable(error) from None

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name)
        if path is None and required:
            raise ModelError(f"{self.name} has no {name}, so it is not a model of a kind that can be loaded.")
        try:
            return json.loads(path.read_text(encoding="utf-8")) if path else {}
        except ValueError as error:
            raise ModelError(f"{path} is damaged ({first_line(error)}).") from None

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

    def _unavailable(self, error: Exception) -> ModelError:
        return ModelError(
            f"{self.name} is not a file or folder here, and the model hub did not give it ({first_line(error)}). "
            "Check the spelling and the network, or download the model and name its folder."
        )
