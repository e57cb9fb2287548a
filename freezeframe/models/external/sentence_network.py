"""A model of sentence-transformers. That library also makes an embedder of a generative vision-language model."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from freezeframe.batch import Processed
from freezeframe.core.errors import ModelError, some_of
from freezeframe.core.plugins import require
from freezeframe.models.external.network import ExternalNetwork, ExternalSource, Modality
from freezeframe.models.external.processor import Processor
from freezeframe.models.hub import EXPORTED_FRAMES, Repository

# The last token of a generative model's input predicts its answer. With this prompt that must hold the gist, for
# captions and clips alike (E5-V; Jiang et al., 2024).
_ONE_WORD = "Say in one word what the user shows or describes."
_TASKS = {"text": "query", "video": "document"}


class SentenceTransformersProcessor(Processor):
    """Captions get the model's prompt for queries, and clips that for documents."""

    def __init__(self, model: Any, config: Any, is_our_export: bool) -> None:
        # Only the model itself knows how to preprocess. `deepcopy` takes whatever its memo lists as already copied.
        self._model = copy.deepcopy(model, {id(weight): nn.Parameter() for weight in model.parameters()})
        self.tokenizer = self._model.tokenizer
        self.has_video_input = model.supports("video")
        self.takes_video = self.has_video_input or is_our_export
        if self.has_video_input:
            vision = getattr(config, "vision_config", None)
            self.fixed_frames = getattr(vision, "num_frames", None)
            self.fewest_frames = getattr(vision, "temporal_patch_size", 1)

    def text_inputs(self, texts: list[str]) -> dict[str, Any]:
        # A bare string that looks like a picture's path or URL would be opened.
        return self._inputs("text", [{"text": text} for text in texts])

    def video_inputs(self, clips: list[Tensor]) -> dict[str, Any]:
        if not self.has_video_input:
            pictures = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for clip in clips for frame in clip]
            return self._inputs("video", pictures)
        videos = [{"video": clip} for clip in clips]
        return self._inputs("video", videos, processing_kwargs={"video": {"input_data_format": "channels_first"}})

    def _inputs(self, modality: str, samples: list[Any], **options: Any) -> dict[str, Any]:
        task, prompts = _TASKS[modality], self._model.prompts
        names = [task] if modality == "text" else [task, "passage", "corpus"]
        prompt = next((prompts[name] for name in names if name in prompts), None)
        return dict(self._model.preprocess(samples, prompt=prompt, task=task, **options))


class SentenceTransformersNetwork(ExternalNetwork):
    processor: SentenceTransformersProcessor

    def __init__(self, repository: Repository, source: ExternalSource, bundle: Path | None) -> None:
        if repository.adapter is not None:  # The library applies it, through peft.
            require("peft", f"The adapter in {repository.name}", extra="models")
        model = _load(repository) if repository.file("modules.json") else _with_last_token_pooling(repository)
        _require_all_weights(model.transformers_model, repository)
        if not (model.supports("text") and (model.supports("video") or model.supports("image"))):
            raise ModelError(f"{repository.name} must take text and pictures or video, and takes {model.modalities}.")
        # These are kept in the model, so that its library gives the same vectors after it is saved.
        for task, prompt in (("query", source.text_prompt), ("document", source.video_prompt)):
            if prompt is not None:
                model.prompts[task] = prompt
        for module in model.modules():
            if sampler := getattr(getattr(module, "processor", None), "video_processor", None):
                sampler.do_sample_frames, sampler.num_frames, sampler.fps = False, None, None  # They come sampled.
        config = getattr(model.transformers_model, "config", None)
        frames = getattr(config, EXPORTED_FRAMES, None)
        super().__init__(model, SentenceTransformersProcessor(model, config, frames is not None), source, bundle)
        self.default_frames = frames

    def embed(self, modality: Modality, inputs: dict[str, Any]) -> Tensor:
        # Its modules add their outputs to the dict that they are given.
        vectors = self.module(dict(inputs), task=_TASKS[modality])["sentence_embedding"]
        return vectors.flatten(1)[:, : self.module.truncate_dim]

    def encode(self, modality: Modality, batch: Processed) -> Tensor:
        vectors = super().encode(modality, batch)
        # Our own exports expect the mean of the frames' vectors as they are, without normalising each.
        return vectors.mean(dim=1, keepdim=True) if self.processor.takes_video else vectors

    def _save(self, folder: Path) -> None:
        self.module.save(str(folder), create_model_card=False)


def _require_all_weights(network: nn.Module | None, repository: Repository) -> None:
    """transformers fills a missing tensor with random values, and through this library only logs it.

    It marks those that it read. A test fails if it ever stops doing so.
    """
    parameters = network.named_parameters() if network else ()
    was_read = {name: "_is_hf_initialized" in vars(value) for name, value in parameters}
    missing = [name for name, is_marked in was_read.items() if not is_marked]
    if missing and any(was_read.values()) and repository.adapter is None:
        raise ModelError(f"{repository.name} lacks the weights {some_of(missing)}.")


def _load(repository: Repository) -> Any:
    from sentence_transformers import SentenceTransformer

    name, revision = repository.location
    options = {"device": "cpu", "trust_remote_code": False, "model_kwargs": {"dtype": torch.float32}}
    return SentenceTransformer(name, revision=revision, **options).float()


def _with_last_token_pooling(repository: Repository) -> Any:
    """A generative model as an embedder: its last hidden state where its answer would begin."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    name, revision = repository.location
    hub = {"revision": revision, "trust_remote_code": False}
    transformer = modules.Transformer(
        name,
        model_kwargs={**hub, "dtype": torch.float32},
        processor_kwargs=dict(hub),
        config_kwargs=dict(hub),
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    if not transformer.modality_config.get("message"):
        raise ModelError(f"{repository.name} is a generative model without a chat template, so it cannot be prompted.")
    pooling = modules.Pooling(transformer.get_embedding_dimension(), "lasttoken")
    prompts = dict.fromkeys(_TASKS.values(), _ONE_WORD)
    return SentenceTransformer(modules=[transformer, pooling, modules.Normalize()], prompts=prompts, device="cpu")
