"""Whether a model can take precomputed features from a store, or must run its backbones. Only this module decides."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from freezeframe.backends.base import SampleShape
from freezeframe.backends.settings import Capabilities, Feature
from freezeframe.batch import Processed, VideoProcessor
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.datasets.clips import ClipDataset
from freezeframe.datasets.frame_cache import MemoryFrames
from freezeframe.datasets.inputs import AudioInput, DecodedVideo, StoredText, StoredVideo, TokenizedText
from freezeframe.datasets.settings import Augment, DataSettings, MixupSettings
from freezeframe.datasets.store import Store
from freezeframe.datasets.transforms import EvalTransform, TrainTransform
from freezeframe.inference.spec import Signatures
from freezeframe.media.reading import Reader
from freezeframe.models.dual_encoder import ModelBundle
from freezeframe.storage.manifest import differences


def eval_transform(model: ModelBundle) -> EvalTransform:
    config = model.architecture.preprocess
    size, has_processor = model.architecture.video.size, model.network.video.processor is not None
    return EvalTransform(size, config.short_side, config.crop, config.interpolation, is_identity=has_processor)


def batches_of(processor: VideoProcessor | None, clips: Sequence[Tensor], size: int) -> list[Tensor | Processed]:
    """A backbone's inputs, from clips (T, 3, H, W) of one length that `eval_transform` has made."""
    batches = [clips[start : start + size] for start in range(0, len(clips), size)]
    return [torch.stack(list(batch)) if processor is None else processor(batch, size) for batch in batches]


def train_transform(model: ModelBundle, augment: Augment) -> TrainTransform:
    plain = eval_transform(model)
    size = plain.decode_side if plain.is_identity else plain.size
    return TrainTransform(size, augment, squash=plain.crop is None, mode=plain.mode, keeps_size=plain.is_identity)


def require_frames(store: Store, table: str, count: int, side: int = 0, is_exact: bool = False) -> None:
    """Refuses a table with fewer frames of each clip than `count`, or with shorter sides than `side`."""
    held = store.signatures[table]
    if held["count"] < count or (is_exact and held["count"] != count):
        raise DataError(f"The store {store.folder} has {held['count']} frame(s) of each clip, not {count}.")
    if side and held["short_side"] < side:
        raise DataError(f"The store {store.folder} has frames of {held['short_side']} pixels, and {side} are needed.")


class InputPlanner:
    """Compares a model with the signatures of stores: all that their features depend on.

    While the model is `training`, only a frozen backbone can use stored features.
    """

    def __init__(self, model: ModelBundle, capabilities: Capabilities, training: bool = False) -> None:
        self.model = model
        self.training = training
        self._capabilities = capabilities
        self._signatures = Signatures(model)

    def for_embedding(self, catalogue: Catalogue, frames: int, views: int, files: Reader) -> ClipDataset:
        """The cheapest source of each modality that gives the model's own results, for `views` of `frames` frames.

        It raises, with the difference, for a store that has neither frames nor features that will do.
        """
        video = self._plan_video(catalogue, frames * views, eval_transform(self.model), files)
        if views > 1 and self.model.network.video.mixes_frames and isinstance(video, StoredVideo):
            raise ConfigError("This model sees a clip's frames together, so eval.offsets needs files, not features.")
        return ClipDataset(catalogue, video, None, self._plan_audio(catalogue, files, needs_waveforms=False))

    def for_training(
        self, catalogue: Catalogue, shape: SampleShape, data: DataSettings, mixup: MixupSettings | None
    ) -> ClipDataset:
        """Likewise, with augmentation and captions. Audio is read from files only to be mixed."""
        reader = Reader(data.reader, data.deadline, data.shortcuts)
        files = MemoryFrames(reader, data.memory_frames) if data.memory_frames else reader
        transform = train_transform(self.model, data.augment)
        video = self._plan_video(catalogue, shape.frames, transform, files, bool(mixup and mixup.mixes_pixels))
        waveforms = Reader(data.reader, data.deadline) if mixup and mixup.mixes_waveforms else None
        audio = self._plan_audio(catalogue, waveforms, needs_waveforms=waveforms is not None)
        return ClipDataset(catalogue, video, self.plan_text(catalogue, shape.tokens), audio)

    def _plan_audio(self, catalogue: Catalogue, files: Reader | None, needs_waveforms: bool) -> AudioInput | None:
        """`files` are read only if the audio is not stored, or its waveforms are needed too."""
        config = self.model.architecture.audio
        if config is None:
            return None
        stored = self._is_stored(catalogue, "audio")
        reader = files if needs_waveforms or not stored else None
        return AudioInput(config.width, stored, reader, config.max_seconds) if stored or reader else None

    def plan_text(self, catalogue: Catalogue, tokens: int | None = None) -> TokenizedText | StoredText:
        """Where shapes are static, captions are padded to `tokens`."""
        model = self.model
        if not self._is_stored(catalogue, "text"):
            length = (tokens or model.tokenizer.max_tokens) if self._capabilities.static_shapes else None
            return TokenizedText(model.tokenizer, length)
        token_width = model.architecture.text.width if model.network.needs_text_tokens else None
        return StoredText(model.tokenizer, model.architecture.embed_dim, token_width)

    def _plan_video(
        self,
        catalogue: Catalogue,
        frames: int,
        transform: TrainTransform | EvalTransform,
        files: FrameSource,
        needs_pixels: bool = False,
    ) -> DecodedVideo | StoredVideo:
        network, architecture = self.model.network, self.model.architecture
        stored = not needs_pixels and self._is_stored(catalogue, "vision")
        for store in catalogue.sources:
            if not isinstance(store, Store):
                continue
            if not stored and "frames" not in store.signatures:
                why = self._why_unusable(store, "vision") or "it is mixed with data that has no features"
                if needs_pixels:
                    why = "features have no pixels for train.mixup.domain=data"
                raise DataError(f"The store {store.folder} holds no frames, and {why}. Make another store.")
            if stored:
                require_frames(store, "vision", frames, is_exact=network.video.mixes_frames)
            else:
                require_frames(store, "frames", frames, architecture.video.size)
        if stored:
            return StoredVideo(architecture.embed_dim, network.needs_video_tokens, network.video.focuses)
        return DecodedVideo(files, transform, network.video.processor)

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
        if not is_text and network.video.focuses and not signature.get("focus"):
            return "its features have no focus (model.focus)"
        found = differences(signature, self._signatures.text if is_text else self._signatures.vision)
        return f"its features were made with {found}" if found else ""
