"""An external model as a pair of frozen backbones. Its weights stay in its own files, and a saved model names those."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import tokenizers
import torch
from torch import Tensor

from freezeframe.batch import Features, Text
from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.paths import expand
from freezeframe.core.settings import Settings
from freezeframe.media.frames import segments_of, uniform_positions
from freezeframe.models.architecture import DEFAULT_FRAMES, Architecture, PreprocessConfig, TextConfig, VideoConfig
from freezeframe.models.backbones import Backbone, TextBackbone, VideoBackbone, register_backbone
from freezeframe.models.external import ExternalModel, Library, load_external
from freezeframe.models.tokenizer import Tokenizer

_FAMILY = "external"
_CROP_SIDE = 224  # Of the random crops that it is given when heads train without a store.
_SHORT_SIDE = 360  # Frames are decoded at up to twice this, and its processor does the rest.
_MAX_BYTES = 4 * limits.CAPTION_CHARACTERS


class ExternalOptions(Settings):
    library: Library
    source: str  # A hub name, or an absolute path.
    weights: str  # Their fingerprint.
    takes_video: bool
    has_fixed_frames: bool


class _External(Backbone):
    config_type = ExternalOptions
    is_external = True

    @cached_property
    def _model(self) -> ExternalModel:
        """Loaded on first use, which training from a store never comes to."""
        model = load_external(self.options.library, self.options.source)
        if model.fingerprint != self.options.weights:
            raise ModelError(f"{self.options.source} no longer has the weights that this model was built on.")
        return model

    def _model_on(self, device: torch.device) -> ExternalModel:
        if self._model.device != device:
            self._model.module.to(device)
        return self._model

    def fingerprint(self) -> str:
        return fingerprint_text([self.options.library, self.options.weights])


@register_backbone(_FAMILY)
class ExternalVideo(_External, VideoBackbone):
    per_frame = True

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture)
        self.mixes_frames = self.options.takes_video
        self.has_fixed_frames = self.options.has_fixed_frames

    @torch.no_grad()
    def forward(self, frames: Tensor) -> Features:
        """uint8 (B, T, 3, H, W), of any size. A video model's one vector is repeated for each frame."""
        model, count = self._model_on(frames.device), frames.shape[1]
        chosen = segments_of(uniform_positions(model.fixed_frames or count)[0], count)  # A picture is repeated.
        clips = frames.permute(0, 1, 3, 4, 2).cpu().numpy()
        return Features(torch.stack([model.encode_frames(clip[chosen]).expand(count, -1) for clip in clips]))

    @classmethod
    def resize(cls, weights: dict[str, Tensor], config: VideoConfig, size: int) -> None:
        raise ConfigError("This model's own processor sizes its frames. Remove model.image_size and eval.sizes.")


@register_backbone(_FAMILY)
class ExternalText(_External, TextBackbone):
    """Its token ids are the text's bytes. In that way the text reaches the model's own tokenizer through a batch."""

    @cached_property
    def _bytes(self) -> Any:
        return _byte_tokenizer()

    @torch.no_grad()
    def forward(self, text: Text) -> Features:
        captions = [self._bytes.decode(ids[mask.bool()].tolist()) for ids, mask in zip(*text)]
        return Features(self._model_on(text.input_ids.device).encode_text(captions))


def _byte_tokenizer() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def import_external(library: Library, name: str) -> tuple[Architecture, dict[str, Tensor], Tokenizer]:
    """The architecture around it, our only weight, which is its temperature, and the tokenizer of bytes."""
    source = str(expand(name).resolve()) if expand(name).is_dir() else name
    model = load_external(library, source)
    options = ExternalOptions(
        library=library,
        source=source,
        weights=model.fingerprint,
        takes_video=model.takes_video,
        has_fixed_frames=model.fixed_frames is not None,
    )
    frames = model.fixed_frames or model.default_frames or DEFAULT_FRAMES
    # The sizes of its layers are its own affair.
    shared: dict[str, Any] = dict.fromkeys(("width", "depth", "heads", "hidden"), 1)
    shared.update(family=_FAMILY, options=options.model_dump())
    architecture = Architecture(
        text=TextConfig(vocabulary=256, positions=_MAX_BYTES, **shared),
        video=VideoConfig(patch=1, size=_CROP_SIDE, frames=frames, **shared),
        preprocess=PreprocessConfig(short_side=_SHORT_SIDE, crop=None),
        embed_dim=model.dim,
    )
    weights = {"logit_scale": torch.tensor(-math.log(model.temperature))}
    return architecture, weights, Tokenizer(_byte_tokenizer().to_str(), 0, _MAX_BYTES)
