"""The `data` section of a config."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from freezeframe.core.settings import Settings, a_name, a_path

Split = Literal["train", "val", "test"]


class SourceOptions(Settings):
    """How to read a data set. Set under `data`, an option holds for every set that leaves it out."""

    kind: str | None = None
    """The data set's registered name; detected from the path if not given."""
    videos: str | None = None
    """The folder of the video files, if not beside the captions."""
    metadata: str | None = None
    """The folder of a data set's annotation files, if not beside the videos."""
    cut: str | None = None
    """MSR-VTT: `jsfusion` (1k-A), `miech`, `full-test` and so on. WebVid: `2M` or `10M`."""
    split: Split | None = None
    """Which part of a data set to read, if not the one that its role implies."""
    subsample: float | None = Field(None, gt=0)
    """A seeded share of the videos (up to 1), or a number of them (2 or more)."""
    size: int | None = Field(None, gt=0)
    """The number of clips of a generated set."""
    video_column: str | None = None
    """A caption table's column of file names, if it has no usual name."""
    caption_column: str | None = None
    """A caption table's column of captions, if it has no usual name."""
    encoding: str | None = None
    """A caption table's encoding, if not UTF-8, UTF-16 or Windows-1252."""
    sheet: str | None = None
    """The sheet of a workbook, if several hold captions."""


class Source(SourceOptions):
    """One data set. A bare string stands for `{path: ...}`."""

    path: str
    """A caption table, a data set's folder, or a built-in's name (`shapes`, `montage`, `synthetic`)."""

    _not_empty = field_validator("path")(a_path)

    @model_validator(mode="wrap")
    @classmethod
    def _from_path(cls, value: Any, handler: Any) -> Any:
        return handler(value if isinstance(value, (dict, Source)) else {"path": value})


class Augment(Settings):
    """What is drawn at random for each training clip, once for all its frames."""

    crop_scale: tuple[float, float] = (0.5, 1.0)
    """The least and most of a frame's area that a crop covers."""
    flip: bool = True
    """Mirror half the clips, except those whose English caption names a side or a turn."""
    color_jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0, 0.0)
    """How far brightness, saturation and hue may move."""

    @model_validator(mode="after")
    def _in_range(self) -> Augment:
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise ValueError("crop_scale must be [least, most] with 0 < least <= most <= 1")
        if self.color_jitter[2] > 0.5:
            raise ValueError("the hue, third in color_jitter, can move by 0.5 at most")
        return self


class MixupSettings(Settings):
    domain: Literal["data", "embedding"] = "embedding"
    """Mix the inputs, or the encoders' features, stored ones included."""
    modality: Literal["video", "audio", "both"] = "video"
    """What is mixed. Captions never are."""
    video: Literal["split", "blend"] = "split"
    """In the `data` domain: a side-by-side split screen, or one clip over the other."""
    audio: Literal["features", "waveform"] = "features"
    """In the `data` domain: stored features, or the files' sound, which the speech model then hears at each step."""
    weight: float | None = Field(None, gt=0, le=1)
    """A clip's own share. Default: drawn for each clip from Beta(alpha, alpha)."""
    alpha: float = Field(0.4, gt=0, le=1000)
    """Below 1, most weights are near 0 or 1; above, near a half."""
    probability: float = Field(1.0, ge=0, le=1)
    """The chance that a clip is mixed."""

    @model_validator(mode="after")
    def _all_count(self) -> MixupSettings:
        if self.video != "split" and not self.mixes_pixels:
            raise ValueError(f"video={self.video} mixes pixels, so it needs domain=data and modality video or both")
        if self.mixes_waveforms and (self.domain != "data" or self.modality == "video"):
            raise ValueError("audio=waveform mixes sound, so it needs domain=data and modality audio or both")
        return self

    @property
    def mixes_pixels(self) -> bool:
        return self.domain == "data" and self.modality != "audio"

    @property
    def mixes_waveforms(self) -> bool:
        return self.audio == "waveform"


class DataSettings(SourceOptions):
    train: list[Source] = []
    """One data set or a list of them."""
    val: Source | None = None
    """Chooses the best model. Default: the training sets' own validation splits, or a hold-out."""
    test: Source | None = None
    """Scored once, with the best model. Default: the training sets' own test splits, if any."""
    holdout: float = Field(0.1, ge=0)
    """The share (below 1) or number of training videos held out when there is no validation set."""
    reader: Literal["pyav", "decord"] = "pyav"
    """The library that decodes video."""
    strict: bool = False
    """Stop at the first clip that cannot be read, instead of leaving it out."""
    max_skipped: float | None = Field(None, ge=0, le=1)
    """Stop when more than this share of the clips cannot be read. Default: a half for `train`; no limit for `eval`,
    `preprocess` and `index`, whose results list them."""
    deadline: float = Field(60.0, gt=0, le=86400)
    """Seconds that decoding one clip may take."""
    workers: int | None = Field(None, ge=0)
    """Loader processes. Default: half the cores, 8 at most."""
    store: str | None = None
    """Train through [stores](stores.md) in this folder, which are first filled or brought up to date; `auto` keeps
    them in the cache."""
    memory_frames: int | None = Field(None, gt=0, le=4096)
    """Train on this many evenly spaced frames of each clip, decoded once and kept in memory: 1 GiB a worker
    at most."""
    augment: Augment = Augment()

    _named = field_validator("store")(a_name)

    @field_validator("train", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [] if value is None else value if isinstance(value, (list, tuple)) else [value]

    def complete(self, source: Source, *, subsample: bool = True) -> Source:
        """`source`, with this section's options wherever it has none of its own."""
        shared = {
            name: getattr(self, name)
            for name in SourceOptions.model_fields
            if getattr(source, name) is None and (subsample or name != "subsample")
        }
        return source.model_copy(update=shared)
