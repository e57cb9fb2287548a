"""The `eval` section of a config: how clips are embedded, and how scores are computed."""

from __future__ import annotations

from typing import Any, List, Literal

from pydantic import Field, PositiveInt, TypeAdapter, field_validator, model_validator

from freezeframe.backends.settings import EmbedPrecision
from freezeframe.core.settings import Settings

_MOST_SWEPT = 16
_LARGEST = 4096


class EmbedSettings(Settings):
    frames: PositiveInt | list[PositiveInt] | None = None
    """Frames of each clip; a list is a [sweep](research.md#sweeps). Default: `model.num_frames`."""
    sizes: list[PositiveInt] = []
    """Input resolutions to sweep, in pixels."""
    offsets: int = Field(1, gt=0, le=64)
    """Multi-view testing: embed each clip this many times, from evenly shifted frames, and take the mean."""
    batch_size: PositiveInt | None = None
    """Clips embedded at once. It does not change the score. Default: 8; but on a CPU no more than have 32 frames, and
    on a GPU as many as have 256."""
    precision: EmbedPrecision = "fp32"
    """Mixed precision or quantization. Fewer bits are faster, but move scores slightly. `int8` is for CPUs.
    [`fast`](scaling.md#fast-embedding) adds token merging, and frame reuse when indexing."""
    runtime: str | None = None
    """What runs the backbones: `torch`, [`openvino`](scaling.md#openvino) or [a plugin's](extending.md#a-runtime).
    Default: the back end's own, or for int8 the faster of the first two. A run validates with the back end's own."""

    @field_validator("frames", "sizes", mode="plain")
    @classmethod
    def _one_or_a_list(cls, value: Any, info: Any) -> Any:
        # Left to itself, a union reports a failure for each of its members.
        if value is None or (value == [] and info.field_name == "sizes"):
            return [] if info.field_name == "sizes" else None
        listed = isinstance(value, (list, tuple))
        if isinstance(value, str) and "," in value:
            raise ValueError(f"write a list in brackets, as [{value}]")
        numbers = TypeAdapter(List[PositiveInt]).validate_python(value if listed else [value])
        if not 1 <= len(numbers) <= _MOST_SWEPT or max(numbers) > _LARGEST:
            raise ValueError(f"give 1 to {_MOST_SWEPT} numbers, none above {_LARGEST}")
        return numbers if listed or info.field_name == "sizes" else numbers[0]

    @property
    def is_sweep(self) -> bool:
        return bool(self.swept_frames or self.sizes)

    @property
    def swept_frames(self) -> list[int]:
        return self.frames if isinstance(self.frames, list) else []

    @property
    def unswept_frames(self) -> int | None:
        return None if isinstance(self.frames, list) else self.frames


class EvalSettings(EmbedSettings):
    rescore: Literal["none", "bank", "centred-bank", "dual-softmax"] = "none"
    """[Rescoring](evaluation.md#rescoring) against hubness: QB-Norm (`bank`), that after centring, or dual softmax.
    Validation is never rescored."""
    rescore_temperature: float | None = Field(None, ge=1e-3)
    """Default: the model's own, or for `centred-bank` 0.04."""
    bank: str | None = None
    """A caption table to embed as the query bank, in place of the model's own."""
    rerank: int | None = Field(None, ge=0, le=1000)
    """How many of each query's best the [reranker](research.md#the-reranker) reorders. Default: 20 if the model has
    one."""
    time_order: bool = False
    """Also report how often a caption scores its clip above the same clip played backwards."""
    max_skipped: float | None = Field(None, ge=0, le=1)
    """Accept a [smaller gallery](evaluation.md#missing-and-damaged-clips): the fraction of the clips that a score may
    leave out as unreadable. A lost shard, whose size is not known, needs 1. Default: 0, or in `eval` any
    `data.max_skipped`."""

    def for_one_score(self) -> EvalSettings:
        """Without any sweep, and without `time_order`."""
        return self.model_copy(update={"frames": self.unswept_frames, "sizes": [], "time_order": False})

    @property
    def uses_bank(self) -> bool:
        return self.rescore in ("bank", "centred-bank")


class WindowSettings(Settings):
    """The part of the `index` section that moment benchmarks use too."""

    window: float = Field(4.0, ge=0.1, le=3600)
    """Sliding window length, in seconds. Each window gets one embedding."""
    stride: float | None = Field(None, ge=0.05)
    """Sliding window stride, in seconds. Default: half a window."""

    @model_validator(mode="after")
    def _no_gaps(self) -> WindowSettings:
        if self.effective_stride > self.window:
            raise ValueError("a stride longer than the window would leave moments that cannot be found")
        return self

    @property
    def effective_stride(self) -> float:
        return self.stride or self.window / 2
