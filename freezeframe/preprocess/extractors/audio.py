"""A hidden layer of a speech model, every 20 ms of a clip's sound."""

from __future__ import annotations

from functools import cached_property, partial
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
import torch

from freezeframe.models.architecture import SoundSpec
from freezeframe.models.settings import SpeechSettings
from freezeframe.models.speech import SpeechModel, find_speech_model, pooled
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.preprocess.registry import register_extractor
from freezeframe.store.cells import Row


def _sound(seconds: float, clip: Clip) -> np.ndarray:
    return clip.files.read_sound(clip.path, seconds)


@register_extractor("audio")
class Audio(Extractor):
    """`features` (frames, width), their `mean`, and whether any are `present`. A silent clip has none."""

    config_type = SpeechSettings

    @cached_property
    def _found(self) -> tuple[SoundSpec, list[Path]]:
        return find_speech_model(self.config)

    @cached_property
    def _model(self) -> SpeechModel:
        return SpeechModel(*self._found).to(self.context.backend.device)

    @property
    def width(self) -> int:
        return self._found[0].width

    def signature(self) -> dict[str, Any]:
        return self._found[0].model_dump()

    def loader(self) -> Callable[[Clip], np.ndarray]:
        return partial(_sound, self._found[0].max_seconds)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        """From float32 (n,) samples at 16 kHz."""
        with torch.no_grad():
            found = [self._model(torch.from_numpy(sound).to(self.context.backend.device)).cpu() for sound in items]
        return [{"features": one.numpy(), "mean": pooled(one).numpy(), "present": len(one) > 0} for one in found]


class ModelAudio(Audio):
    """The features that `model.init` was trained on, from the speech model that its folder holds."""

    @cached_property
    def _found(self) -> tuple[SoundSpec, list[Path]]:
        model = self.context.model
        assert model.architecture.sound is not None
        return model.architecture.sound, list(model.speech_files)
