"""Where a sample's video, text and audio come from: files and a tokenizer, or a store's precomputed features.

A sample is a dict with the keys of a flat batch, which docs/architecture.md lists.
"""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from typing import Any, Dict, Protocol, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from freezeframe.batch import FlatBatch, Processed, Text, VideoProcessor
from freezeframe.core.errors import MediaError
from freezeframe.core.remote.clips import fetch_ahead
from freezeframe.core.remote.urls import is_url
from freezeframe.datasets.catalogue import Catalogue, FrameSource
from freezeframe.datasets.frame_cache import DiskFrames
from freezeframe.datasets.store import Store, store_of
from freezeframe.datasets.transforms import EvalTransform, TrainTransform
from freezeframe.media.frames import segments_of
from freezeframe.media.reading import Reader

Sample = Dict[str, Any]


class TextProcessor(Protocol):
    def encode(self, text: str) -> list[int]: ...

    def encode_batch(
        self, texts: Sequence[str], length: int | None = None, micro_batch: int | None = None
    ) -> Text | Processed: ...


def read_clip(source: FrameSource, path: str, positions: Any, short_side: int) -> Tensor:
    """uint8 (len(positions), 3, H, W), no larger than `short_side`. Positions are fractions of the file's length."""
    return torch.from_numpy(source.read(path, positions, short_side)).permute(0, 3, 1, 2)


def fetch_frames(catalogue: Catalogue, video: int) -> None:
    """Brings a clip that is in object storage, or its stored frames, into the cache."""
    source, path = catalogue.source(video), catalogue.clip(video).path
    if isinstance(source, Store):
        source.fetch_frames(catalogue.path(video))
    elif source is None and is_url(path):
        fetch_ahead(path)


@dataclass(frozen=True)
class DecodedVideo:
    """Frames from a file, or from a source that stands in for it, such as a store of JPEGs."""

    files: FrameSource
    transform: TrainTransform | EvalTransform
    processor: VideoProcessor | None = None  # A backbone's own. Without one, clips have one size and are stacked.

    def load(self, catalogue: Catalogue, video: int, positions: Any, rng: Any = None, may_flip: bool = True) -> Sample:
        source = catalogue.source(video) or self.files
        clip = read_clip(source, catalogue.path(video), positions, self.transform.decode_side)
        if isinstance(self.transform, TrainTransform):
            return {"frames": self.transform(clip, rng, may_flip)}
        return {"frames": self.transform(clip)}

    def fetch(self, catalogue: Catalogue, video: int) -> None:
        files = self.files
        if not (isinstance(files, DiskFrames) and files.holds(catalogue.path(video), self.transform.decode_side)):
            fetch_frames(catalogue, video)

    def blank(self, frames: int) -> Sample:
        return {"frames": torch.zeros(frames, 3, self.transform.size, self.transform.size, dtype=torch.uint8)}

    def collate(self, samples: list[Sample], micro_batch: int, views: int) -> FlatBatch:
        """Takes what cannot just be stacked out of the samples. A processor gets each view as a clip."""
        if self.processor is None:
            return {}
        clips = [view for sample in samples for view in sample.pop("frames").chunk(views)]
        return {"frames": self.processor(clips, micro_batch)}


@dataclass(frozen=True)
class StoredVideo:
    embed_dim: int
    with_tokens: bool
    with_focus: bool = False

    def load(self, catalogue: Catalogue, video: int, positions: Any, rng: Any = None, may_flip: bool = True) -> Sample:
        store, path = store_of(catalogue, video), catalogue.path(video)
        vectors = store.cell("vision", path, "vectors")  # (stored frames, E)
        nearest = segments_of(positions, len(vectors))
        sample = {"video_features": torch.from_numpy(vectors[nearest])}
        if self.with_tokens:
            sample["video_tokens"] = torch.from_numpy(store.cell("vision", path, "patches")[nearest])
        if self.with_focus:
            sample["video_focused"] = torch.from_numpy(store.cell("vision", path, "focused")[nearest])
        return sample

    def fetch(self, catalogue: Catalogue, video: int) -> None:
        self.load(catalogue, video, [0.0])

    def blank(self, frames: int) -> Sample:
        """It has no `video_tokens`, whose shape only the store knows. `collate` fills those in."""
        keys = ["video_features", "video_focused"] if self.with_focus else ["video_features"]
        return {key: torch.zeros(frames, self.embed_dim) for key in keys}

    def collate(self, samples: list[Sample], micro_batch: int, views: int) -> FlatBatch:
        tokens = next((sample["video_tokens"] for sample in samples if "video_tokens" in sample), None)
        for sample in samples if tokens is not None else ():
            sample.setdefault("video_tokens", tokens)
        return {}


@dataclass(frozen=True)
class TokenizedText:
    tokenizer: TextProcessor
    length: int | None = None  # Without one, a batch is as long as its longest caption.

    def load(self, catalogue: Catalogue, video: int, caption: str) -> Sample:
        return {"caption": caption, "caption_id": _caption_id(self.tokenizer.encode(caption))}

    def blank(self) -> Sample:
        return {"caption": "", "caption_id": np.int32(0)}

    def collate(self, samples: list[Sample], micro_batch: int) -> FlatBatch:
        batch = self.tokenizer.encode_batch([sample.pop("caption") for sample in samples], self.length, micro_batch)
        return batch._asdict() if isinstance(batch, Text) else {"text": batch}


@dataclass(frozen=True)
class StoredText:
    tokenizer: TextProcessor
    embed_dim: int
    token_width: int | None = None  # Set if the features of each token are wanted too.

    def load(self, catalogue: Catalogue, video: int, caption: str) -> Sample:
        return {**self.fetch(catalogue, video, caption), "caption_id": _caption_id(self.tokenizer.encode(caption))}

    def fetch(self, catalogue: Catalogue, video: int, caption: str) -> Sample:
        store = store_of(catalogue, video)
        sample = {"text_features": store.cell("text", caption, "vector")}
        if self.token_width:
            sample["text_tokens"] = store.cell("text", caption, "tokens")
        return sample

    def blank(self) -> Sample:
        sample = {"text_features": np.zeros(self.embed_dim, np.float32), "caption_id": np.int32(0)}
        return {**sample, "text_tokens": np.zeros((1, self.token_width), np.float16)} if self.token_width else sample

    def collate(self, samples: list[Sample], micro_batch: int) -> FlatBatch:
        if not self.token_width:
            return {}
        tokens, lengths = _pad_arrays([sample.pop("text_tokens") for sample in samples])
        return {"text_tokens": tokens, "text_mask": torch.arange(tokens.shape[1]) < lengths[:, None]}


@dataclass(frozen=True)
class AudioInput:
    """Stored features, a waveform from the file, or both. A waveform's features later replace the stored ones."""

    width: int
    stored: bool
    files: Reader | None = None  # Set if waveforms are wanted.
    max_seconds: float = 0.0

    def load(self, catalogue: Catalogue, video: int) -> Sample:
        sample, path = self.blank(), catalogue.path(video)
        if self.stored:
            store = store_of(catalogue, video)
            sample["audio_features"] = store.cell("audio", path, "mean")
            sample["has_audio"] = bool(store.cell("audio", path, "present"))
        if self.files is not None and (sample["has_audio"] or not self.stored):
            source = catalogue.source(video)  # Frames that a caller holds in memory have no file.
            sample["waveform"] = getattr(source, "read_audio", self.files.read_audio)(path, self.max_seconds)
            if self.stored and len(sample["waveform"]) == 0:
                raise MediaError(path, "it has lost the audio that it was stored with")
        return sample

    def blank(self) -> Sample:
        sample = {"audio_features": np.zeros(self.width, np.float32), "has_audio": False}
        return sample if self.files is None else {**sample, "waveform": np.zeros(0, np.float32)}

    def collate(self, samples: list[Sample]) -> FlatBatch:
        if self.files is None:
            return {}
        waveforms, lengths = _pad_arrays([sample.pop("waveform") for sample in samples])
        return {"waveform": waveforms, "waveform_length": lengths}


def _caption_id(input_ids: list[int]) -> np.int32:
    """Captions that the model cannot tell apart get the same id."""
    return np.int32(zlib.crc32(np.array(input_ids, "<i4").tobytes()) >> 1)


def _pad_arrays(arrays: list[np.ndarray]) -> tuple[Tensor, Tensor]:
    """(B, longest, ...) with zeros after the shorter arrays, and their lengths (B,)."""
    padded = pad_sequence([torch.tensor(array) for array in arrays], batch_first=True)
    return padded, torch.tensor([len(array) for array in arrays])
