"""Models that another library runs, with their own processors: those of transformers and of sentence-transformers."""

from __future__ import annotations

import inspect
import math
import re
from abc import ABC, abstractmethod
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from freezeframe.core.errors import ModelError, first_line, some_of
from freezeframe.core.fingerprints import file_state
from freezeframe.core.paths import expand
from freezeframe.core.plugins import require
from freezeframe.models.hub import EXPORTED_FRAMES, Repository
from freezeframe.models.tensors import fingerprint_tensors

Library = Literal["transformers", "sentence-transformers"]
_DEFAULT_TEMPERATURE = 0.01
_PROBE_FRAME = np.full((64, 64, 3), 128, np.uint8)


class ExternalModel(ABC):
    module: Any  # An `nn.Module`, frozen and in evaluation mode.
    takes_video: bool  # Otherwise it embeds each frame alone.
    fixed_frames: int | None = None
    default_frames: int | None = None
    temperature = _DEFAULT_TEMPERATURE
    dim = 0  # `probe` finds it.

    @abstractmethod
    def encode_text(self, texts: list[str]) -> Tensor:
        """(N, E)"""

    @abstractmethod
    def encode_frames(self, frames: np.ndarray) -> Tensor:
        """uint8 (T, H, W, 3) -> (T, E), or (1, E) if it takes video."""

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_tensors(self.module.state_dict())

    @property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    def probe(self) -> None:
        """Embeds captions and a clip, so that a model that cannot fails at once."""
        text = self.encode_text(["a", "a dog runs"])
        video = self.encode_frames(np.stack([_PROBE_FRAME] * (self.fixed_frames or 2)))
        if text.ndim != 2 or video.shape[1:] != text.shape[1:]:
            raise ValueError(f"it gives {tuple(text.shape)} for two texts and {tuple(video.shape)} for a clip")
        self.dim = text.shape[1]


class TransformersModel(ExternalModel):
    def __init__(self, source: str) -> None:
        import transformers

        options: dict[str, Any] = {"trust_remote_code": False}
        transformers.AutoConfig.from_pretrained(source, **options)  # Its error is the one that names hub code.
        self._processor = transformers.AutoProcessor.from_pretrained(source, **options)
        self.module, loading = transformers.AutoModel.from_pretrained(
            source, dtype=torch.float32, output_loading_info=True, **options
        )
        if loading["missing_keys"]:  # transformers would fill them with random values.
            raise ModelError(f"{source} lacks the weights {some_of(sorted(loading['missing_keys']))}.")
        inputs = inspect.signature(self.module.forward).parameters
        self.takes_video = hasattr(self.module, "get_video_features") or "pixel_values_videos" in inputs
        if self.takes_video:
            self.fixed_frames = getattr(getattr(self.module.config, "vision_config", None), "num_frames", None)
        if isinstance(scale := getattr(self.module, "logit_scale", None), nn.Parameter):
            self.temperature = math.exp(-scale.item())

    @cached_property
    def _padding(self) -> dict[str, bool]:
        """A processor that pads by itself does so to the length that its model was trained with."""
        short, long = self._processor(text=["a", "a dog runs on the grass"])["input_ids"]
        return {} if len(short) == len(long) else {"padding": True}

    def _text_inputs(self, texts: list[str]) -> dict[str, Tensor]:
        inputs = self._processor(text=texts, truncation=True, return_tensors="pt", **self._padding)
        return dict(inputs.to(self.device))

    def _visual_inputs(self, frames: np.ndarray) -> dict[str, Tensor]:
        pictures = [Image.fromarray(frame) for frame in frames]
        if not self.takes_video:
            return dict(self._processor(images=pictures, return_tensors="pt").to(self.device))
        processor = self._processor.video_processor
        if hasattr(processor, "sample_frames"):  # The frames are sampled already.
            return dict(self._processor(videos=[pictures], do_sample_frames=False, return_tensors="pt").to(self.device))
        pixels = processor(pictures, return_tensors="pt")["pixel_values"]  # X-CLIP has only an image processor.
        return {"pixel_values": pixels.reshape(1, *pixels.shape[-4:]).to(self.device)}

    def encode_text(self, texts: list[str]) -> Tensor:
        inputs = self._text_inputs(texts)
        if hasattr(self.module, "get_text_features"):
            return _pooled(self.module.get_text_features(**inputs))
        # PE Video offers only `forward`, which needs both sides.
        output = self.module(**inputs, **self._visual_inputs(_PROBE_FRAME[None]))
        return next(value for name, value in output.items() if name.startswith("text") and name.endswith("_embeds"))

    def encode_frames(self, frames: np.ndarray) -> Tensor:
        inputs, kind = self._visual_inputs(frames), "video" if self.takes_video else "image"
        if hasattr(self.module, f"get_{kind}_features"):
            return _pooled(getattr(self.module, f"get_{kind}_features")(**inputs))
        return self.module(**inputs, **self._text_inputs(["a"]))[f"{kind}_embeds"]


def _pooled(output: Any) -> Tensor:
    """(N, E). VideoPrism keeps an axis for its one pooled token."""
    pooled = getattr(output, "pooler_output", output)
    return pooled.squeeze(1) if pooled.ndim == 3 else pooled


class SentenceTransformersModel(ExternalModel):
    """Captions get the model's prompt for queries, and clips that for documents, if it has such prompts."""

    def __init__(self, source: str) -> None:
        from sentence_transformers import SentenceTransformer

        self.module = SentenceTransformer(source, device="cpu", trust_remote_code=False).float()
        self.takes_video = self._has_video_input = self.module.supports("video")
        if not (self.module.supports("text") and (self.takes_video or self.module.supports("image"))):
            raise ModelError(f"{source} must take both text and pictures or video, and takes {self.module.modalities}.")
        config = getattr(getattr(self.module, "transformers_model", None), "config", None)
        if self.takes_video:
            self.fixed_frames = getattr(getattr(config, "vision_config", None), "num_frames", None)
        # Our own exports expect the mean of the frames' vectors as they are, without normalising each.
        self.default_frames = getattr(config, EXPORTED_FRAMES, None)
        self.takes_video |= self.default_frames is not None

    def encode_text(self, texts: list[str]) -> Tensor:
        # Its results are inference tensors, which a head could not be trained on.
        return self.module.encode_query(texts, convert_to_tensor=True, show_progress_bar=False).clone()

    def encode_frames(self, frames: np.ndarray) -> Tensor:
        options: dict[str, Any] = {"convert_to_tensor": True, "show_progress_bar": False}
        if not self._has_video_input:
            each = self.module.encode_document([Image.fromarray(frame) for frame in frames], **options).clone()
            return each.mean(dim=0, keepdim=True) if self.takes_video else each
        sampled = {"video": {"do_sample_frames": False}}
        return _pooled(self.module.encode_document([{"video": frames}], processing_kwargs=sampled, **options).clone())


def library_of(repository: Repository, has_own_backbones: bool) -> Library | None:
    """The library that must run a model. It is None if our own backbones can, or if this is no dual encoder."""
    modules = repository.file("modules.json")
    if modules is not None:
        kinds = set(re.findall(r'"type"\s*:\s*"[\w.]*?(\w+)"', modules.read_text(encoding="utf-8", errors="replace")))
        # Beside one of our families, its modules matter only if they change the embeddings.
        if not has_own_backbones or kinds - {"Transformer", "CLIPModel", "Normalize"}:
            return "sentence-transformers"
    if has_own_backbones:
        return None
    config = repository.config
    is_generative = any("Generation" in name or "CausalLM" in name for name in config.get("architectures") or ())
    has_both = "text_config" in config and ("vision_config" in config or "video_config" in config)
    return "transformers" if (has_both and not is_generative) or "auto_map" in config else None


def load_external(library: Library, source: str) -> ExternalModel:
    """The text and the video backbone share one, so the latest is kept."""
    files = sorted(expand(source).rglob("*.*")) if expand(source).is_dir() else []
    return _load(library, source, tuple(map(file_state, files)))


@lru_cache(maxsize=1)
def _load(library: Library, source: str, states: tuple[str, ...]) -> ExternalModel:
    import transformers

    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ModelError(
            f"{source} is run by {library}, which needs transformers 5 and a current Python and torch. The IPU's stack "
            "has only our own backbones: SigLIP, SigLIP 2, CLIP and Frozen in Time."
        )
    if library == "sentence-transformers":
        require("sentence_transformers", source, "'freezeframe[models]'")
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            model = TransformersModel(source) if library == "transformers" else SentenceTransformersModel(source)
            model.module.eval().requires_grad_(False)
            model.probe()
    except ModelError:
        raise
    except Exception as error:  # Each model's code has errors of its own.
        if "trust_remote_code" in str(error):
            raise ModelError(f"{source} needs code from the hub, which freezeframe never runs.") from None
        raise ModelError(f"{library} cannot embed text and video with {source}: {first_line(error)}") from None
    return model
