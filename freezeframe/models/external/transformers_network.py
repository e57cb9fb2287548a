"""A dual encoder of transformers, such as X-CLIP, VideoPrism or Perception Encoder."""

from __future__ import annotations

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from freezeframe.batch import map_tensors
from freezeframe.core.errors import ConfigError, ModelError, some_of
from freezeframe.models.external.network import ExternalNetwork, ExternalSource, Modality
from freezeframe.models.external.processor import Processor
from freezeframe.models.hub import PROCESSOR_FILES, Repository


class TransformersProcessor(Processor):
    def __init__(self, processor: Any, model: Any) -> None:
        self.processor = processor
        self.tokenizer = processor.tokenizer
        inputs = inspect.signature(model.forward).parameters
        self.takes_video = hasattr(model, "get_video_features") or "pixel_values_videos" in inputs
        if self.takes_video:
            self.fixed_frames = getattr(getattr(model.config, "vision_config", None), "num_frames", None)
        # A processor that pads by itself does so to the length that its model was trained with.
        short, long = processor(text=["a", "a dog runs on the grass"])["input_ids"]
        self._padding = {} if len(short) == len(long) else {"padding": True}

    def text_inputs(self, texts: list[str]) -> dict[str, Any]:
        return dict(self.processor(text=texts, truncation=True, return_tensors="pt", **self._padding))

    def video_inputs(self, clips: list[Tensor]) -> dict[str, Any]:
        # A frame that is 3 pixels high would otherwise be taken to have its channels last.
        options = {"return_tensors": "pt", "input_data_format": "channels_first"}
        pictures = [frame for clip in clips for frame in clip]
        if not self.takes_video:
            return dict(self.processor(images=pictures, **options))
        if hasattr(self.processor.video_processor, "sample_frames"):  # The frames are sampled already.
            return dict(self.processor(videos=clips, do_sample_frames=False, **options))
        # X-CLIP has only an image processor.
        pixels = self.processor.video_processor(pictures, **options)["pixel_values"]
        return {"pixel_values": pixels.reshape(len(clips), -1, *pixels.shape[-3:])}


class TransformersNetwork(ExternalNetwork):
    processor: TransformersProcessor

    def __init__(self, repository: Repository, source: ExternalSource, bundle: Path | None) -> None:
        import transformers

        if source.text_prompt is not None or source.video_prompt is not None:
            raise ConfigError(f"{repository.name} takes no prompts. Remove model.prompts.")
        adapter, whole = repository.adapter, repository.base or repository
        whole.file("model.safetensors")  # This refuses one that is damaged in the hub's cache.
        _from_pretrained(transformers.AutoConfig, whole)  # Its error is the one that names hub code.
        processor = _from_pretrained(transformers.AutoProcessor, repository.with_any(*PROCESSOR_FILES))
        model, loading = _from_pretrained(transformers.AutoModel, whole, dtype=torch.float32, output_loading_info=True)
        if loading["missing_keys"]:  # transformers would fill them with random values.
            raise ModelError(f"{repository.name} lacks the weights {some_of(sorted(loading['missing_keys']))}.")
        state = model.state_dict()
        # Where peft is installed, transformers has attached an adapter beside the weights. Elsewhere it ignores it.
        if adapter is not None and not any(".lora_" in name for name in state):
            model.load_state_dict(adapter.changed_weights(state), strict=False)
        super().__init__(model, TransformersProcessor(processor, model), source, bundle)
        if isinstance(scale := getattr(model, "logit_scale", None), nn.Parameter):
            self.temperature = math.exp(-scale.item())
        self._examples = {modality: self.processor.example(modality) for modality in ("text", "video")}

    def embed(self, modality: Modality, inputs: dict[str, Any]) -> Tensor:
        kind = "image" if modality == "video" and not self.processor.takes_video else modality
        if hasattr(self.module, f"get_{kind}_features"):
            output = getattr(self.module, f"get_{kind}_features")(**inputs)
            pooled = getattr(output, "pooler_output", output)
            return pooled.squeeze(1) if pooled.ndim == 3 else pooled  # VideoPrism keeps an axis for its one token.
        # PE Video offers only `forward`, which needs both sides.
        device = next(self.parameters()).device
        other = map_tensors(lambda tensor: tensor.to(device), self._examples["video" if kind == "text" else "text"])
        output = self.module(**inputs, **other)
        return next(value for name, value in output.items() if name.startswith(kind) and name.endswith("_embeds"))

    def _save(self, folder: Path) -> None:
        self.module.save_pretrained(folder)
        self.processor.processor.save_pretrained(folder)


def _from_pretrained(auto_class: Any, repository: Repository, **options: Any) -> Any:
    name, revision = repository.location
    return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
