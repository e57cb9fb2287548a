"""Whether a model can take precomputed features from a store, or must run its backbones. Only this module decides."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from freezeframe.backends.settings import Capabilities, Feature
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.datasets.clips import ClipDataset
from freezeframe.datasets.inputs import AudioInput, DecodedVideo, StoredText, StoredVideo, TokenizedText
from freezeframe.datasets.store import Store
from freezeframe.datasets.transforms import EvalTransform, TrainTransform
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import Model
from freezeframe.store.manifest import differences


def eval_transform(model: Model) -> EvalTransform:
    config = model.architecture.preprocess
    size, is_external = model.architecture.video.size, model.network.video.is_external
    return EvalTransform(size, config.short_side, config.crop, config.interpolation, is_identity=is_external)


class InputPlanner:
    """Compares a model with the signatures of stores: all that their features depend on.

    While the model is `training`, only a frozen backbone can use stored features.
    """

    def __init__(self, model: Model, capabilities: Capabilities, training: bool = False) -> None:
        self.model = model
        self.training = training
        self._capabilities = capabilities

    @cached_property
    def vision_signature(self) -> dict[str, Any]:
        architecture, backbone = self.model.architecture, self.model.network.video
        if not backbone.per_frame:
            raise ConfigError(
                f"A {backbone.family} backbone has no features for each frame. Store frames, or use SigLIP or CLIP."
            )
        preprocess = architecture.preprocess.model_dump(mode="json")
        return {"weights": backbone.fingerprint(), "image_size": architecture.video.size, **preprocess}

    @cached_property
    def text_signature(self) -> dict[str, Any]:
        tokenizer = self.model.tokenizer
        # It is known by what it does, because each version of the library writes the same definition differently.
        probe = tokenizer.encode("A dog's Crème brûlée, 2024!")
        return {
            "weights": self.model.network.text.fingerprint(),
            "tokenizer": fingerprint_text([f"{tokenizer.vocabulary} {tokenizer.pad_id} {probe}"]),
            "max_tokens": tokenizer.max_tokens,
        }

    def plan_inputs(
        self,
        catalogue: Catalogue,
        frames: int,
        transform: TrainTransform | EvalTransform,
        files: FrameSource,
        audio_files: Reader | None = None,
        needs_pixels: bool = False,
        needs_waveforms: bool = False,
    ) -> ClipDataset:
        """The cheapest source of each modality that gives the model's own results, for clips of `frames` frames.

        It raises, with the difference, for a store that has neither frames nor features that will do. Audio that is
        not stored is read through `audio_files`, or without that left out.
        """
        video: DecodedVideo | StoredVideo = DecodedVideo(files, transform)
        if self._video_is_stored(catalogue, frames, needs_pixels):
            video = StoredVideo(self.model.architecture.embed_dim, self.model.network.needs_video_tokens)
        audio = None
        if config := self.model.architecture.audio:
            stored = self._is_stored(catalogue, "audio")
            reader = audio_files if needs_waveforms or not stored else None
            if stored or reader:
                audio = AudioInput(config.width, stored, reader, config.max_seconds)
        return ClipDataset(catalogue, video, self.plan_text(catalogue), audio)

    def plan_text(self, catalogue: Catalogue) -> TokenizedText | StoredText:
        model = self.model
        if not self._is_stored(catalogue, "text"):
            return TokenizedText(model.tokenizer, self._capabilities.static_shapes)
        token_width = model.architecture.text.width if model.network.needs_text_tokens else None
        return StoredText(model.tokenizer, model.architecture.embed_dim, token_width)

    def _video_is_stored(self, catalogue: Catalogue, frames: int, needs_pixels: bool) -> bool:
        stored = not needs_pixels and self._is_stored(catalogue, "vision")
        for store in catalogue.sources:
            if not isinstance(store, Store):
                continue
            if not stored and "frames" not in store.signatures:
                why = self._why_unusable(store, "vision") or "it is mixed with data that has no features"
                if needs_pixels:
                    why = "features have no pixels for train.mixup.domain=data"
                raise DataError(f"The store {store.folder} holds no frames, and {why}. Make another store.")
            signature = store.signatures["vision" if stored else "frames"]
            needs_same_frames = stored and self.model.network.video.mixes_frames
            if signature["count"] < frames or (needs_same_frames and signature["count"] != frames):
                raise DataError(
                    f"The store {store.folder} has {signature['count']} frame(s) of each clip, not {frames}."
                )
            size = self.model.architecture.video.size
            if not stored and signature["short_side"] < size:
                raise DataError(
                    f"The store {store.folder} has frames of {signature['short_side']} pixels, "
                    f"and the model takes {size}."
                )
        return stored

    def _is_stored(self, catalogue: Catalogue, table: str) -> bool:
        return all(isinstance(store, Store) and not self._why_unusable(store, table) for store in catalogue.sources)

    def _why_unusable(self, store: Store, table: str) -> str:
        """Why the model cannot use one of a store's tables; empty if it can."""
        network, audio = self.model.network, self.model.architecture.audio
        if table not in store.signatures:
            return f"no {table} features"
        if not self._capabilities.supports(Feature.STORED_FEATURES):
            return f"{self._capabilities.devices} cannot use its features"
        signature = store.signatures[table]
        if table == "audio":
            return differences(signature, audio.model_dump()) if audio else "the model takes no audio"
        is_text = table == "text"
        if not (is_text or network.video.per_frame):
            return f"a {network.video.family} backbone cannot use its features"
        if self.training and not (network.text if is_text else network.video).is_frozen():
            return "its features would go stale unless train.freeze_video=all"
        option = "tokens" if is_text else "patches"
        if (network.needs_text_tokens if is_text else network.needs_video_tokens) and not signature[option]:
            return f"no {option} for the reranker (preprocess.extractors.{table}.{option})"
        found = differences(signature, self.text_signature if is_text else self.vision_signature)
        return f"its features were made with {found}" if found else ""
