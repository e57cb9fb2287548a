"""What the networks of all other libraries have in common: tuning them, and saving them as their library does."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Literal, Mapping, Sequence

import torch
from torch import Tensor, nn

from freezeframe.batch import Processed, map_tensors
from freezeframe.core.errors import ConfigError, first_line
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.plugins import require
from freezeframe.core.settings import Settings
from freezeframe.models.architecture import LoraConfig
from freezeframe.models.external.processor import Processor
from freezeframe.models.external.tracing import Stage, trace_stages
from freezeframe.models.layers import Linear, freeze_batch_norms, lazy_normal_
from freezeframe.models.lora import merge_lora, plain_weights
from freezeframe.models.shared import SharedNetwork
from freezeframe.models.tensors import fingerprint_tensors

Library = Literal["transformers", "sentence-transformers"]
Modality = Literal["text", "video"]
BUNDLE = "backbone"  # The folder in a saved model that holds a tuned network, and the `source` of that.
_POSITIONS_AND_TOKENS = re.compile(r"pos(ition)?_embed|temporal_embed|cls_token|class_embed|probe")


class ExternalSource(Settings):
    library: Library
    source: str  # `name@commit`, an absolute path, or `BUNDLE`.
    # Without one of these, its library chooses the prompt.
    text_prompt: str | None = None
    video_prompt: str | None = None


class ExternalNetwork(SharedNetwork, ABC):
    """One network for both towers. A dual encoder has two halves, and a language model runs on both sides."""

    temperature = 0.01
    default_frames: int | None = None
    dim = 0  # `probe` finds it.

    def __init__(self, module: Any, processor: Processor, source: ExternalSource, bundle: Path | None) -> None:
        super().__init__()
        self.module = module
        self.processor = processor
        self.source = source
        self.library = source.library
        self.origin = None if bundle else source.source
        self._bundle = bundle
        self._lora: LoraConfig | None = None
        self._stages: dict[Modality, list[Stage]] = {}
        _merge_loaded_adapters(module)
        for layer in module.modules():
            if type(layer) is nn.Linear:  # Ours is the same layer, with the back end's matmuls and int8.
                layer.__class__ = Linear

    @abstractmethod
    def embed(self, modality: Modality, inputs: dict[str, Any]) -> Tensor:
        """(N, E) from the processor's output. An image model gives a row for each frame of each clip."""

    @abstractmethod
    def _save(self, folder: Path) -> None:
        """Writes its module, and its processor."""

    def encode(self, modality: Modality, batch: Processed) -> Tensor:
        """(B, 1, E), or (B, T, E) from an image model."""
        return batch.outputs(lambda inputs, size: self.embed(modality, inputs).reshape(size, -1, self.dim))

    def probe(self) -> None:
        """Embeds captions and clips, so that a model that cannot fails at once."""
        text = self.embed("text", self.processor.example("text"))
        video = self.embed("video", self.processor.example("video"))
        if text.ndim != 2 or video.shape[1:] != text.shape[1:]:
            raise ValueError(f"it gives {tuple(text.shape)} for two texts and {tuple(video.shape)} for a clip")
        self.dim = text.shape[1]

    def stages(self, modality: Modality) -> list[Stage]:
        """What that side passes through, in order. Whatever both pass through belongs to the text."""
        if not self._stages:
            text = self._trace("text", excluded=[])
            self._stages = {"text": text, "video": self._trace("video", excluded=text)}
        return self._stages[modality]

    def _trace(self, modality: Modality, excluded: Sequence[Stage]) -> list[Stage]:
        device = next(self.parameters()).device
        inputs = map_tensors(lambda tensor: tensor.to(device), self.processor.example(modality))
        return trace_stages(self.module, lambda: self.embed(modality, inputs), excluded)

    def forget_parameters(self) -> None:
        self._stages = {}

    def is_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self.parameters())

    def train(self, mode: bool = True) -> Any:
        super().train(mode and not self.is_frozen())
        freeze_batch_norms(self)
        return self

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if _POSITIONS_AND_TOKENS.search(name)}

    def attach_lora(self, config: LoraConfig) -> None:
        require("peft", "model.lora with this model", extra="models")
        import peft

        settings = peft.LoraConfig(r=config.rank, lora_alpha=config.scale * config.rank, target_modules=config.layers)
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        with torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(settings, self)
        for parameter in trained:  # peft freezes them all, and that is for the run to decide.
            parameter.requires_grad_(True)
        for name in config.layers:
            down = self.get_parameter(f"{name}.lora_A.default.weight")
            lazy_normal_(down, (3 * down.shape[1]) ** -0.5)
        self._lora = config
        self._stages = {}

    def enable_recompute(self) -> None:
        from transformers import PreTrainedModel

        model = next((module for module in self.modules() if isinstance(module, PreTrainedModel)), None)
        try:
            if model is None:
                raise ValueError("it holds no transformers model")
            model.gradient_checkpointing_enable({"use_reentrant": False})
        except ValueError as error:
            raise ConfigError(f"Set train.recompute=false for this model: {first_line(error)}") from None
        # Only reentrant checkpointing needs these, and they would send gradients through frozen blocks.
        model.disable_input_require_grads()

    def weights_fingerprint(self) -> str:
        return fingerprint_tensors({name.partition(".")[2]: value for name, value in self._merged_weights().items()})

    def fingerprint(self) -> str:
        """Stores and indexes hold this, so it must never change."""
        source = self.source
        prompts = "".join(f"{key}={prompt}" for key, prompt in source if key.endswith("_prompt") and prompt is not None)
        return fingerprint_text([source.library, self.weights_fingerprint(), prompts])

    def bundled_files(self) -> Mapping[str, Path]:
        if self._bundle is None:
            return {}
        files = filter(Path.is_file, self._bundle.rglob("*"))
        return {file.relative_to(self._bundle.parent).as_posix(): file for file in files}

    def bundle(self, folder: Path) -> dict[str, Any]:
        self.save(folder / BUNDLE)
        return {"source": BUNDLE}

    def save(self, folder: Path) -> None:
        """As its own library would, with any adapters merged."""
        weights = self._merged_weights()
        adapted: dict[str, Any] = {name: self.get_submodule(name) for name in (self._lora.layers if self._lora else ())}
        try:  # The merged layers stand in for a moment, since a sharded network cannot be copied.
            for name, layer in adapted.items():
                merged = Linear(layer.in_features, layer.out_features, device="meta")
                merged.weight, merged.bias = nn.Parameter(weights[f"{name}.weight"]), layer.base_layer.bias
                self.set_submodule(name, merged)
            self._save(folder)
        finally:
            for name, layer in adapted.items():
                self.set_submodule(name, layer)
        for file in folder.rglob("*.safetensors"):  # They are written as private files, unlike all the others.
            file.chmod(folder.stat().st_mode & 0o666)

    def _merged_weights(self) -> dict[str, Tensor]:
        return merge_lora(plain_weights(self), self._lora)


def _merge_loaded_adapters(module: nn.Module) -> None:
    """Where peft is installed, the libraries attach an adapter that was saved with a model."""
    for name, layer in list(module.named_modules()):
        if hasattr(layer, "base_layer") and hasattr(layer, "merge"):
            layer.merge()
            module.set_submodule(name, layer.get_base_layer())
        elif hasattr(layer, "modules_to_save") and hasattr(layer, "original_module"):
            module.set_submodule(name, layer.modules_to_save[layer.active_adapters[0]])
        if vars(layer).pop("peft_config", None):
            layer._hf_peft_config_loaded = False  # Otherwise it would save only its adapter.
    module.requires_grad_(True)
