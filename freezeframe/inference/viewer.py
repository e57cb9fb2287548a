"""A model's video tower at one frame count and picture size."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from freezeframe.backends.base import Encoder
from freezeframe.backends.torch_backend import TorchEncoder
from freezeframe.core.console import warn_once
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.datasets.clips import EvalClips
from freezeframe.datasets.store import Store
from freezeframe.datasets.stored_clips import StoredEvalClips, StoredParts
from freezeframe.datasets.transforms import EvalTransform
from freezeframe.inference.signatures import Signatures
from freezeframe.models.dual_encoder import Model
from freezeframe.models.layers import unit


def view_of(model: Model) -> EvalTransform:
    pixels = model.architecture.pixels
    return EvalTransform(model.architecture.video.size, pixels.short_side, pixels.crop, pixels.interpolation)


@dataclass(frozen=True, eq=False)
class Viewer:
    model: Model
    encoder: Encoder
    signatures: Signatures
    frames: int
    offsets: int

    @property
    def view(self) -> EvalTransform:
        return view_of(self.model)

    def stored_parts(self, catalogue: Catalogue) -> StoredParts:
        return self.signatures.usable(catalogue, self.frames * self.offsets)

    def clips(self, catalogue: Catalogue, files: FrameSource, still: bool) -> EvalClips:
        arguments = (catalogue, files, self.view, *((1, 1) if still else (self.frames, self.offsets)))
        stored = self.stored_parts(catalogue)
        return StoredEvalClips(*arguments, parts=stored) if stored.video else EvalClips(*arguments)

    def embed(self, inputs: list[Tensor], sounds: list[Tensor], with_parts: bool) -> Tensor:
        """`video`, and any `patches`, (B, offsets, T, ...) -> (B, 1 + N, E): the mean over each clip's views, then for
        the reranker the parts of them all."""
        clips, offsets = inputs[0].shape[:2]
        views = [tensor.flatten(0, 1) for tensor in inputs]
        sounds = [sound.repeat_interleave(offsets, dim=0) for sound in sounds]
        if with_parts:
            assert isinstance(self.encoder, TorchEncoder), "the embedder refuses to rerank on IPUs"
            rows = self.encoder.clips(views, sounds)
        else:
            rows = self.encoder.video(views[0], *sounds)[:, None]
        rows = rows.unflatten(0, (clips, offsets))
        return torch.cat([unit(rows[:, :, :1].mean(dim=1)), rows[:, :, 1:].flatten(1, 2)], dim=1)

    def describe_source(self, catalogue: Catalogue, reader: str) -> str:
        """Where frames come from, for a score's protocol."""
        parts, wanted = self.stored_parts(catalogue), self.frames * self.offsets
        found: set[str] = set()
        for source in catalogue.sources:
            if not isinstance(source, Store):
                found.add(reader)
                continue
            stored = source.signatures["vision" if parts.video else "frames"]
            kind = f"{stored['precision']} vectors" if parts.video else "frames"
            exact = stored["count"] % (2 * wanted) == wanted
            found.add(f"a store's {kind}, {stored['count']} a clip" + ("" if exact else ", the nearest of them"))
            if parts.video and not exact:
                warn_once(f"{source.folder} has other frames than its files would be scored on, so scores will differ.")
            if self.model.architecture.sound and not parts.sound:
                warn_once(f"{source.folder} lacks this model's audio features, so sound is read from the files.")
        return "; ".join(sorted(found))
