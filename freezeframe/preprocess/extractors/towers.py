"""A frozen model's vectors: one for each frame, and one for each caption."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import torch
from pydantic import Field

from freezeframe.core.settings import Settings
from freezeframe.datasets.transforms import EvalView
from freezeframe.inference.viewer import view_of
from freezeframe.media.sampling import even_positions
from freezeframe.media.suffixes import is_picture
from freezeframe.models.framewise import FrameWiseTower
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.preprocess.registry import register_extractor
from freezeframe.store.cells import Row


class VisionConfig(Settings):
    count: int | None = Field(None, gt=0, le=4096)
    """Evenly spaced frames of each clip. Default: those that it is scored on."""
    patches: bool = False
    """Also keep the last block's output for each patch, in float16."""


class TextConfig(Settings):
    tokens: bool = False
    """Also keep the last block's output for each token, in float16."""


def _viewed(view: EvalView, count: int, clip: Clip) -> np.ndarray:
    positions = even_positions(1 if is_picture(clip.path) else count)[0].tolist()
    frames = torch.from_numpy(clip.frames.read(clip.path, positions, view.decode_side))
    return view(frames.permute(0, 3, 1, 2)).numpy()


class _OfModel(Extractor):
    @property
    def width(self) -> int:
        return self.context.model.architecture.embed_dim


@register_extractor("vision")
class Vision(_OfModel):
    config_type = VisionConfig

    @property
    def _count(self) -> int:
        embedding = self.context.embedding
        frames = max(embedding.frames) if isinstance(embedding.frames, list) else embedding.frames
        return self.config.count or (frames or self.context.model.architecture.video.frames) * embedding.offsets

    def signature(self) -> dict[str, Any]:
        shared = {"count": self._count, "width": self.width, "precision": self.context.encoder.precision}
        return {**super().signature(), **self.context.signatures.vision, **shared}

    def loader(self) -> Callable[[Clip], np.ndarray]:
        self.signature()  # Refuses a tower that has no such vectors.
        return partial(_viewed, view_of(self.context.model), self._count)

    def extract(self, items: Sequence[Any]) -> list[Row]:
        tower, encoder = self.context.model.network.video, self.context.encoder
        assert isinstance(tower, FrameWiseTower)
        frames = torch.from_numpy(np.concatenate(items))[:, None]
        vectors, patches = encoder.run(partial(tower.features, every_token=self.config.patches), frames)
        columns = {
            "vectors": vectors[:, 0].float(),
            **({"patches": patches[:, 0].half()} if self.config.patches else {}),
        }
        parts = [column.split([len(item) for item in items]) for column in columns.values()]
        return [{name: part.numpy() for name, part in zip(columns, row)} for row in zip(*parts)]


@register_extractor("text")
class Text(_OfModel):
    config_type, subject = TextConfig, "caption"

    def signature(self) -> dict[str, Any]:
        return {**super().signature(), **self.context.signatures.text, "precision": self.context.encoder.precision}

    def extract(self, items: Sequence[Any]) -> list[Row]:
        model = self.context.model
        tokens, mask = model.tokenizer.pad([model.tokenizer.encode(caption) for caption in items])
        features = partial(model.network.text.features, every_token=self.config.tokens)
        vectors, states = self.context.encoder.run(features, tokens, mask)
        rows: list[Row] = [{"vector": vector.float().numpy()} for vector in vectors]
        if self.config.tokens:
            for row, state, length in zip(rows, states, mask.sum(dim=1)):
                row["tokens"] = state[:length].half().numpy()
        return rows
