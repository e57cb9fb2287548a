"""What `bench --json` writes and `compare` reads. docs/bench.md says how each figure is measured."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel, PositiveFloat, PositiveInt


class FeedResult(BaseModel):
    """The loader alone and the whole loop, on real data."""

    name: str
    source: str
    shortcuts: str
    workers: int
    loader_clips_per_second: PositiveFloat
    loop_clips_per_second: PositiveFloat
    bottleneck: str
    workers_needed: int
    advice: str


class BenchResult(BaseModel):
    """One config on one machine. Results of the first release lack whatever has a default."""

    clips_per_second: PositiveFloat
    clips_per_second_range: tuple[float, float] | None = None
    synthetic: bool = True  # It is said of `clips_per_second`, which never includes loading.
    stored_features: list[str] = []
    data: FeedResult | None = None
    model_gflops: float
    product_gflops: float | None
    share_of_product_rate: float | None
    peak_memory_mb: float
    inference_clips_per_second: PositiveFloat
    inference_precision: str = "unknown"
    inference_products: str = "unknown"
    products: str
    seconds_per_step: float
    compile_seconds: float
    steps_timed: int
    batch_size: int | None = None
    rows_per_step: PositiveInt
    frames: PositiveInt
    model: str
    backend: str
    device: str
    precision: str
    threads: int | None = None
    versions: dict[str, str] = {}
    host: dict[str, Any] = {}
