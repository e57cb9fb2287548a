"""Models in the Hugging Face layout, on the hub or in a folder."""

from __future__ import annotations

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from freezeframe.core.errors import ModelError, reported_as
from freezeframe.core.paths import expand
from freezeframe.models import peft
from freezeframe.models.names import require_hub_name
from freezeframe.models.revisions import is_on_hub, is_unanswered, pin_model, split_revision, unavailable
from freezeframe.models.tensors import read_tensors
from freezeframe.models.tokenizer import TokenizerFile, siglip_tokenizer
from freezeframe.models.verifying import is_intact

# If one of these cannot be fetched, it must not be taken for absent, since defaults would then replace it.
_CONFIG_FILES = ("config.json", "tokenizer_config.json", "config_sentence_transformers.json")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_VOCABULARY_FILES = ("vocab.txt", "vocab.json", "sentencepiece.bpe.model")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
# What the names of a backbone's weights begin with, in a model that has a task's head.
_BASE_PREFIXES = {"xlm-roberta": "roberta", "camembert": "roberta"}  # For the other types it is the type itself.
EXPORTED_FRAMES = "freezeframe_frames"  # In the config.json of our exports: the number of frames of a clip.


class Repository:
    """A model's files. One that holds only a peft adapter takes what it lacks from its base model."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._folder = expand(name) if expand(name).is_dir() else None
        self._is_offline = False
        if self._folder is None:
            require_hub_name(name)

    @cached_property
    def source(self) -> str:
        """Its absolute path, or `name@commit`. All its files come from that one commit."""
        return str(self._folder.resolve()) if self._folder else pin_model(self.name)

    @property
    def location(self) -> tuple[str, str | None]:
        """The name and the revision, as other libraries take them."""
        return (self.source, None) if self._folder else split_revision(self.source)

    @cached_property
    def adapter(self) -> peft.PeftAdapter | None:
        if self._adapter_config is None:
            return None
        weights = next(filter(None, map(self._own_file, peft.WEIGHT_FILES)), None)
        if weights is None:
            raise self.no_weights(peft.WEIGHT_FILES[0])
        return peft.PeftAdapter(self.name, self._adapter_config, read_tensors(weights))

    @cached_property
    def base(self) -> Repository | None:
        """The model that its adapter was trained on, unless the weights of that are beside the adapter."""
        config = self._adapter_config
        if config is None or any(
            self._own_file(f"{name}{end}") for name in _WEIGHT_FILES for end in ("", ".index.json")
        ):
            return None
        name = str(config.get("base_model_name_or_path") or "")
        if name and self._folder and not expand(name).is_dir() and (self._folder.absolute().parent / name).is_dir():
            name = str(self._folder.absolute().parent / name)  # It is relative to wherever the adapter was trained.
        if config.get("revision") and is_on_hub(name):
            name = f"{name}@{config['revision']}"
        try:
            base = Repository(name) if name else None
            if base is not None and base._own_file("config.json") and base._adapter_config is None:
                return base
            reason = "That is not a whole model without an adapter."
        except ModelError as error:
            reason = str(error)
        raise ModelError(
            f"{self.name} is a peft adapter for '{name}'. {reason} "
            f"Set base_model_name_or_path in its {peft.CONFIG_FILE} to where the base model is."
        )

    @cached_property
    def _adapter_config(self) -> dict[str, Any] | None:
        path = self._own_file(peft.CONFIG_FILE)
        return _read_json(path) if path else None

    def with_any(self, *names: str) -> Repository:
        """Itself, or its base model if it has none of those files. Files that belong together come from one of them."""
        return self if self.base is None or any(map(self._own_file, names)) else self.base

    def file(self, name: str) -> Path | None:
        """The local path of one of its files, which is downloaded if need be; None if it has no such file."""
        return self.with_any(name)._own_file(name)

    def _own_file(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if (self._folder / name).is_file() else None
        path = self._fetch(name)
        if path is not None:
            _require_intact(path)
        return path

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        repository, commit = self.location
        known = try_to_load_from_cache(repository, name, revision=commit)
        if known is not None:
            return Path(known) if isinstance(known, str) else None  # The cache also knows what does not exist.
        try:
            return Path(hf_hub_download(repository, name, revision=commit, local_files_only=self._is_offline))
        except errors.LocalEntryNotFoundError as error:
            self._is_offline = is_unanswered(error)  # Only the first request has to wait for a timeout.
            if name in _CONFIG_FILES:
                raise unavailable(self.name, name, error) from None
            return None  # It is one of several alternatives.
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP library, and so its errors, differ between versions.
            raise unavailable(self.name, name, error) from None

    def json(self, name: str, required: bool = True) -> dict[str, Any]:
        path = self.file(name)
        if path is None and required:
            raise ModelError(f"{self.name} has no {name}, so it is not a model of a kind that can be loaded.")
        return _read_json(path) if path else {}

    def no_weights(self, file: str) -> ModelError:
        return ModelError(f"The weights of {self.name} ({file}) are absent, or could not be fetched.")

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
        source = self.with_any(*PROCESSOR_FILES)
        nested = source.json("processor_config.json", required=False).get("image_processor")
        settings = nested or source.json("preprocessor_config.json", required=False)
        if not settings:
            raise ModelError(
                f"{self.name} has no image processor settings ({' or '.join(PROCESSOR_FILES)}), or they could not be "
                "fetched, so its mean, crop and interpolation are not known. Save its processor beside it."
            )
        return settings

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """With any adapter merged."""
        adapter = self.adapter  # One that is refused should not wait for the weights.
        tensors = (self.base or self)._saved_tensors()
        if adapter is not None:
            prefix = _BASE_PREFIXES.get(self.model_type, self.model_type)
            tensors.update(adapter.changed_weights(tensors, f"{prefix}."))
        return tensors

    def _saved_tensors(self) -> dict[str, Tensor]:
        for name in _WEIGHT_FILES:
            whole = self.file(name)
            if whole is not None:
                return read_tensors(whole)
            shards = sorted(set(self.json(f"{name}.index.json", required=False).get("weight_map", {}).values()))
            paths = [path for shard in shards if (path := self.file(shard))]
            if paths:
                return {key: value for path in paths for key, value in read_tensors(path).items()}
        raise self.no_weights(_WEIGHT_FILES[0])

    def tokenizer(self) -> tuple[TokenizerFile, int]:
        """A tokenizer's definition, and its padding id."""
        config = self.json("tokenizer_config.json", required=False)
        pieces = self.file("spiece.model") if config.get("tokenizer_class") == "SiglipTokenizer" else None
        if pieces is not None:
            definition = siglip_tokenizer(pieces.read_bytes())
        else:
            ready = self.file("tokenizer.json")
            definition = ready.read_bytes().decode() if ready else self._converted_tokenizer()
        sentence = self.json("sentence_bert_config.json", required=False) if self.file("modules.json") else {}
        # SigLIP 2 says so in its config only, and has never seen a capital letter.
        lower_case = bool(config.get("do_lower_case") or sentence.get("do_lower_case"))
        with reported_as(ModelError, f"The tokenizer of {self.name} is damaged", Exception):  # It raises a bare one.
            file = TokenizerFile(definition, lower_case)
        pad = config.get("pad_token") or self.json("special_tokens_map.json", required=False).get("pad_token")
        pad = pad or (file.backend.padding or {}).get("pad_token") or ""
        return file, file.backend.token_to_id(pad["content"] if isinstance(pad, dict) else pad) or 0

    def _converted_tokenizer(self) -> str:
        # Given no vocabulary, transformers makes up a tokenizer that knows no words.
        if not any(self.file(name) for name in _VOCABULARY_FILES):
            raise ModelError(f"{self.name} has no tokenizer files. Save its tokenizer beside it.")
        from transformers import AutoTokenizer

        name, revision = self.with_any(*_VOCABULARY_FILES).location
        with reported_as(
            ModelError, f"The tokenizer of {self.name} cannot be read", OSError, ValueError, AttributeError
        ):
            converted = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
            return converted.backend_tokenizer.to_str()


def _require_intact(cached: Path) -> None:
    """The hub's cache names each large file by its SHA-256."""
    blob = cached.resolve()
    if re.fullmatch("[0-9a-f]{64}", blob.name) and not is_intact(blob, blob.name, _sha256):
        raise ModelError(f"{cached.name} is damaged in the hub's cache. Delete {blob}, and it will be fetched again.")


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def _read_json(path: Path) -> dict[str, Any]:
    with reported_as(ModelError, f"{path} is damaged", ValueError, TypeError, RecursionError):
        return {**json.loads(path.read_text(encoding="utf-8"))}
