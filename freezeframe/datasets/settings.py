"""The `data` section of a config."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from freezeframe.core import limits
from freezeframe.core.remote.urls import is_url, require_no_secret
from freezeframe.core.settings import Settings, a_name, a_path
from freezeframe.media.frames import Shortcuts

Split = Literal["train", "val", "test"]


class SourceOptions(Settings):
    """How to read a dataset. Set under `data`, an option applies to every dataset that leaves it out."""

    kind: str | None = None
    """The dataset's registered name; detected from the path if not given."""
    videos: str | None = None
    """The folder of the video files, if not beside the captions."""
    metadata: str | None = None
    """The folder of a dataset's annotation files, if not beside the videos."""
    cut: str | None = None
    """MSR-VTT: `jsfusion` (1k-A), `miech`, `full-test` and so on. WebVid: `2M` or `10M`. YouCook2: `official`."""
    split: Split | None = None
    """The split to read, if not the one that `data.train`, `data.val` or `data.test` implies."""
    subsample: float | None = Field(None, gt=0)
    """A seeded random subset: a fraction of the videos (up to 1), or a number of them (2 or more)."""
    queries: Literal["caption", "paragraph", "distinct", "moment"] | None = None
    """The [protocol](benchmarks.md#queries). A query is each `caption`; a video's captions joined into a `paragraph`;
    each `distinct` text, with all its videos as positives; or a `moment` to find within its video. Default: a
    benchmark's own, or `caption`."""
    size: int | None = Field(None, gt=0)
    """The number of clips of a generated dataset."""
    video_column: str | None = None
    """A caption table's column of file names, if it has no usual name."""
    caption_column: str | None = None
    """A caption table's column of captions, if it has no usual name."""
    group_column: str | None = None
    """A column whose values, such as a person or a day, each stay on one side of the [hold-out](splits.md).
    Default: `group`, if there is one."""
    time_columns: list[str] | None = Field(None, max_length=2)
    """A caption table's columns of [times](data.md#segments-start-and-end-times), if they have no usual names: a start
    and an end or a duration, or one column of pairs. `[]` reads whole videos."""
    time_unit: Literal["seconds", "milliseconds", "frames"] | None = None
    """The unit of a table's times, where a column's name does not give it. Default: seconds."""
    fps: float | None = Field(None, gt=0, le=100_000)
    """The frame rate for times in frames. Default: the table's `fps` column."""
    encoding: str | None = None
    """A caption table's text encoding, such as `cp1251`. Default: detected among UTF-8, UTF-16, UTF-32 and
    Windows-1252."""
    sheet: str | None = None
    """The sheet of a workbook, if several hold captions."""
    allow_urls: list[str] | None = None
    """The buckets, hosts or folders from which [URLs inside a table](remote.md#urls-inside-tables) may be fetched,
    such as `[s3://clips/2024]`. Default: only from the table's own folder, or from `videos`."""

    @field_validator("allow_urls", mode="before")
    @classmethod
    def _plain_urls(cls, value: Any) -> Any:
        listed = [value] if isinstance(value, str) else value
        for url in listed if isinstance(listed, (list, tuple)) else ():
            if not (is_url(url) and str(url).partition("://")[2].strip("/")):
                raise ValueError(
                    "each must be a URL with its bucket or host, such as s3://clips or https://example.org"
                )
            require_no_secret(str(url))
        return listed


class Source(SourceOptions):
    """One dataset. A bare string stands for `{path: ...}`."""

    path: str
    """A caption table or a dataset's folder, as a path or a [URL](remote.md); or a built-in's name (`shapes`,
    `montage`, `synthetic`)."""
    columns: list[str] = []
    """Other columns to read, for a store to keep. Those that [the loss needs](extending.md#columns) are added."""

    _not_empty = field_validator("path")(a_path)
    _needs_captions: bool = True

    @property
    def needs_captions(self) -> bool:
        """If not, a table or a shard also lists the clips that have none, each with `NO_CAPTION`."""
        return self._needs_captions

    def for_clips_alone(self) -> Source:
        source = self.model_copy()
        source._needs_captions = False
        return source

    @model_validator(mode="wrap")
    @classmethod
    def _from_path(cls, value: Any, handler: Any) -> Any:
        return handler(value if isinstance(value, (dict, Source)) else {"path": value})


class Augment(Settings):
    """Data augmentation. It is drawn once for each training clip, and applied to all its frames."""

    crop_scale: tuple[float, float] = (0.5, 1.0)
    """Random resized crop: the smallest and largest fraction of a frame's area."""
    flip: bool = False
    """Random horizontal flip: mirrors half the clips, except those whose English caption names a side or a turn. It
    makes other captions about sides, and about written text, false."""
    color_jitter: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0, 0.0)
    """Colour jitter: the largest change of brightness, saturation and hue."""

    @model_validator(mode="after")
    def _in_range(self) -> Augment:
        if not 0 < self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise ValueError("crop_scale must be [least, most] with 0 < least <= most <= 1")
        if self.color_jitter[2] > 0.5:
            raise ValueError("the hue, third in color_jitter, can move by 0.5 at most")
        return self


class MixupSettings(Settings):
    domain: Literal["data", "embedding"] = "embedding"
    """Input mixup (`data`), or manifold mixup of the backbones' features, stored ones included (`embedding`)."""
    modality: Literal["video", "audio", "both"] = "video"
    """The modalities that are mixed. Captions never are."""
    video: Literal["split", "blend"] = "split"
    """In the `data` domain: a side-by-side split screen, or one clip over the other."""
    audio: Literal["features", "waveform"] = "features"
    """In the `data` domain: mix stored audio features, or waveforms, which are then encoded at each step."""
    weight: float | None = Field(None, gt=0, le=1)
    """The mixup coefficient (lambda): a clip's own weight. Default: drawn for each clip from Beta(alpha, alpha)."""
    alpha: float = Field(0.4, gt=0, le=1000)
    """The Beta distribution's parameter. Below 1, most weights are near 0 or 1; above, near a half."""
    probability: float = Field(1.0, ge=0, le=1)
    """The probability that a clip is mixed."""

    @model_validator(mode="after")
    def _options_take_effect(self) -> MixupSettings:
        if self.video != "split" and not self.mixes_pixels:
            raise ValueError(f"video={self.video} mixes pixels, so it needs domain=data and modality video or both")
        if self.mixes_waveforms and (self.domain != "data" or self.modality == "video"):
            raise ValueError("audio=waveform mixes waveforms, so it needs domain=data and modality audio or both")
        return self

    @property
    def mixes_pixels(self) -> bool:
        return self.domain == "data" and self.modality != "audio"

    @property
    def mixes_waveforms(self) -> bool:
        return self.audio == "waveform"


class DataSettings(SourceOptions):
    train: list[Source] = []
    """The training set, or a list of them."""
    val: Source | None = None
    """The validation set, which selects the best model. Default: the training sets' own, or a hold-out."""
    test: Source | None = None
    """The test set, evaluated once with the best model. Default: the training sets' own test splits, if any."""
    uncaptioned: str | None = None
    """A folder, table or shards of clips to learn uncaptioned from a [teacher](training.md#distillation)."""
    holdout: float = Field(0.1, ge=0)
    """The validation hold-out, if there is no validation set: a fraction (below 1) or number of training videos."""
    captions_per_clip: int | None = Field(None, gt=0)
    """Keep only the first so many captions of each clip in `data.train` and its hold-out, so that a store has fewer
    to encode. Default: all."""
    relatedness: float = Field(0.8, ge=0, le=1)
    """A [narrated segment](words.md#learning-from-narration) is trained on only if `model.init` finds that its words
    fit it better than this share of the other segments. 0 keeps all."""
    split_seed: int | None = Field(None, ge=0)
    """Draws another hold-out and `subsample`. `seed` does not, so runs of several seeds share theirs. Default: 0."""
    allow_overlap: bool = False
    """Also train on clips that are in the validation or the test set, as for a check that the model can overfit."""
    reader: Literal["pyav", "decord"] = "pyav"
    """The video decoder."""
    strict: bool = False
    """Stop at the first clip that cannot be read, instead of leaving it out."""
    max_skipped: float | None = Field(None, ge=0, le=1)
    """Stop when more than this fraction of the clips cannot be read. Default: a half for `train`; no limit for
    `preprocess` and `index`, whose results list them. Scores have `eval.max_skipped`."""
    deadline: float = Field(60.0, gt=0, le=86400)
    """The timeout for decoding one clip, in seconds."""
    workers: int | None = Field(None, ge=0)
    """Data loader workers (`num_workers`). Default: half the cores, 8 at most; or for a GPU or IPUs, all but
    one of the process's share, 32 at most."""
    store: str | None = None
    """A cache of frames or features: train from [stores](stores.md) in this folder, which are first filled or
    updated. `auto` keeps them in the cache folder."""
    cached_frames: int | str | None = "auto"
    """Train on this many evenly spaced frames of each clip, or `train.frames` if more. They are decoded once: into the
    [frame cache](scaling.md#the-frame-cache), or with `data.store=auto` into that store. `auto` is twice
    `train.frames` and at least 8, in a run of three epochs or more. With `null`, each epoch decodes any frames."""
    memory_frames: int | None = Field(None, gt=0, le=4096)
    """An in-memory frame cache: train on this many evenly spaced frames of each clip, decoded once. It takes
    1 GiB a worker at most."""
    keyframe_seconds: float | None = Field(None, ge=0, le=3600)
    """[Faster loading](scaling.md#data-loading): train on frames at most this long after a keyframe, and with 0 on
    keyframes alone. Default: on any frame."""
    skip_loop_filter: bool = False
    """Faster loading: decode training clips without their codec's deblocking filter."""
    augment: Augment = Augment()

    _named = field_validator("store")(a_name)

    @field_validator("cached_frames", mode="plain")
    @classmethod
    def _count_or_auto(cls, value: Any) -> Any:
        # Left to itself, a union reports a failure for each of its members.
        if value in (None, "auto"):
            return value
        if not (str(value).isdecimal() and 1 <= int(value) <= limits.FRAMES):
            raise ValueError(f"give auto, null, or a number of frames from 1 to {limits.FRAMES:,}")
        return int(value)

    @field_validator("train", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        if value is None:
            return []
        return value if isinstance(value, (list, tuple)) else [value]

    @model_validator(mode="after")
    def _shortcuts_take_effect(self) -> DataSettings:
        if self.skip_loop_filter and self.reader == "decord":
            raise ValueError("skip_loop_filter needs reader=pyav")
        if isinstance(self.cached_frames, int) and (self.memory_frames or self.keyframe_seconds is not None):
            raise ValueError(
                "cached_frames keeps its own frames, so set it to null for memory_frames or keyframe_seconds"
            )
        if self.keyframe_seconds is not None and self.memory_frames:
            raise ValueError("memory_frames keeps evenly spaced frames, so set it to null to use keyframe_seconds")
        return self

    @property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts(self.keyframe_seconds, self.skip_loop_filter)

    def decoding_shortcuts(self) -> dict[str, Any]:
        """Whichever of the settings that spare decoding work are in use, by their keys."""
        return self.model_dump(include={"memory_frames", "keyframe_seconds", "skip_loop_filter"}, exclude_defaults=True)

    def complete(self, source: Source, *, subsample: bool = True) -> Source:
        """`source`, with this section's options wherever it has none of its own."""
        shared = {
            name: getattr(self, name)
            for name in SourceOptions.model_fields
            if getattr(source, name) is None and (subsample or name != "subsample")
        }
        return source.model_copy(update=shared)
