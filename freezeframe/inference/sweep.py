"""One model at several frame counts and picture sizes."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

from freezeframe.backends.base import Encoder
from freezeframe.core.errors import ConfigError
from freezeframe.inference.settings import EmbedSettings
from freezeframe.inference.viewer import Viewer
from freezeframe.models import resizing
from freezeframe.models.dual_encoder import Model


class Sweep:
    """The viewers that `eval.frames` and `eval.sizes` ask for; without lists, only the model's own."""

    def __init__(
        self, own: Viewer, settings: EmbedSettings, growth: str, encoder_for: Callable[[Model], Encoder], with_own: bool
    ) -> None:
        """`with_own` adds the model's own frames and size to the lists."""
        self._model, self._growth, spec = own.model, growth, own.model.architecture.video
        counts, sizes = (
            sorted({*listed, usual} if with_own or not listed else set(listed))
            for listed, usual in ((settings.swept_frames, own.frames), (settings.sizes, spec.size))
        )
        if odd := [size for size in sizes if size % spec.patch and size != spec.size]:
            raise ConfigError(f"eval.sizes has {odd[0]}, which is not a multiple of the patch size, {spec.patch}.")
        by_tables = {(spec.frames, spec.size): own}
        self.viewers = []
        for size in sizes:
            for frames in counts:
                tables = (max(frames, spec.frames) if spec.has_temporal_table else spec.frames, size)
                if tables not in by_tables:
                    model = resizing.resized_twin(own.model, *tables, growth)
                    by_tables[tables] = Viewer(model, encoder_for(model), own.signatures.of(model), frames, own.offsets)
                self.viewers.append(replace(by_tables[tables], frames=frames))
        self._resized = [viewer.model for viewer in by_tables.values() if viewer is not own]
        self.encoders = [viewer.encoder for viewer in by_tables.values()]
        # The row that stands for the model: as near as the lists come to its own settings, or else the largest.
        frames, size = (v if v in listed else listed[-1] for v, listed in ((own.frames, counts), (spec.size, sizes)))
        self.headline = sizes.index(size) * len(counts) + counts.index(frames)

    def refresh(self) -> None:
        """Follows position tables that training has moved. All other weights are shared."""
        for model in self._resized:
            resizing.refresh_twin(model, self._model, self._growth)
