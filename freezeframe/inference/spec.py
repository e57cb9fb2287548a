"""All that an embedding depends on. Stores, indexes and results record this one value, each in its own terms."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from freezeframe.backends.base import Backend
from freezeframe.backends.runtime import Runtime, RuntimeOptions
from freezeframe.core.errors import ConfigError
from freezeframe.inference.settings import EmbedSettings
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.models.tensors import fingerprint_tensors
from freezeframe.models.token_merging import FAST_SHARE


@dataclass(frozen=True)
class Signatures:
    """What a model's backbones make of their inputs. Each reads all of a backbone's weights, and so is kept."""

    model: ModelBundle

    @cached_property
    def vision(self) -> dict[str, Any]:
        architecture, backbone = self.model.architecture, self.model.network.video
        if not backbone.per_frame:
            raise ConfigError(
                f"A {backbone.family} backbone has no features for each frame. Store frames, or use SigLIP or CLIP."
            )
        preprocess = architecture.preprocess.model_dump(mode="json")
        return {"weights": backbone.fingerprint(), "image_size": architecture.video.size, **preprocess}

    @cached_property
    def text(self) -> dict[str, Any]:
        return {"weights": self.model.network.text.fingerprint(), **self.model.tokenizer.signature}


@dataclass(frozen=True)
class EmbeddingSpec(Signatures):
    """`resolve` makes one."""

    frames: int
    backend: str
    runtime: str
    precision: str  # The one that runs, and so never `auto`.
    arithmetic: str  # `Runtime.arithmetic`
    matmul_library: str
    # The shortcuts of `fast`.
    merged_tokens: float
    reuses_frames: bool

    def for_store(self, table: str) -> dict[str, Any]:
        """What the features of `vision` or `text` depend on. A store's rows keep to one arithmetic."""
        return {**getattr(self, table), "precision": self.arithmetic}

    def for_index(self, known_weights: str | None = None) -> dict[str, Any]:
        """What an index's windows and its queries must agree in. They may differ by rounding, so not in `ran_with`."""
        model = self.model
        return {
            "weights": known_weights or model.fingerprint(),
            "bank_captions": 0 if model.bank is None else len(model.bank),
            "bank": None if model.bank is None else fingerprint_tensors({"bank": model.bank}),
            "frames": self.frames,
            "image_size": model.architecture.video.size,
            "preprocessing": model.architecture.preprocess.model_dump(mode="json"),
        }

    def for_results(self) -> dict[str, Any]:
        model, config = self.model, self.model.architecture.preprocess
        preprocessing = {
            "image_size": model.architecture.video.size,
            "resize": f"{config.interpolation}, {'centre crop' if config.crop else 'squashed'}",
            "max_tokens": model.tokenizer.max_tokens,
        }
        if model.network.video.processor is not None:
            preprocessing = {"resize": "by the model's own processor"}
        return {"frames": self.frames, **preprocessing, **self.ran_with}

    @property
    def ran_with(self) -> dict[str, str]:
        arithmetic = {"precision": self.precision, "products": self.matmul_library}
        return {"backend": self.backend, "runtime": self.runtime, **arithmetic}


def resolve(
    model: ModelBundle, backend: Backend, settings: EmbedSettings, frames: int, for_windows: bool = False
) -> tuple[EmbeddingSpec, Runtime]:
    """Decides what the `eval` settings mean for this model on this back end, and starts the runtime that does it.

    Windows of one video differ little, and token merging moves their vectors enough to change their order. So under
    `fast`, they reuse the features of frames that repeat instead.
    """
    merged_tokens = FAST_SHARE if settings.precision == "fast" and not for_windows else 0.0
    batch_size = backend.embedding_batch_size(settings.batch_size, frames)
    options = RuntimeOptions(batch_size, settings.precision, settings.runtime, merged_tokens, backend.settings.products)
    runtime = backend.runtime(model.network, options)
    reuses_frames = for_windows and runtime.precision == "fast" and runtime.sees_frames_alone
    how = runtime.name, runtime.precision, runtime.arithmetic, runtime.matmul_library, runtime.options.merged_tokens
    return EmbeddingSpec(model, frames, backend.name, *how, reuses_frames), runtime
