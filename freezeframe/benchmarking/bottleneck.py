"""The loader alone and the whole training loop on real data, and which of the loader and the step is the limit."""

from __future__ import annotations

import json
import math
import time
from itertools import islice
from typing import NamedTuple

from freezeframe.benchmarking.results import FeedResult
from freezeframe.benchmarking.workload import Workload
from freezeframe.core.console import logger
from freezeframe.datasets.clips import require_readable
from freezeframe.datasets.loader import own_cores
from freezeframe.datasets.store import Store
from freezeframe.training.schedule import Phase

_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 1000
_NOISE = 1.25  # Beyond this, a loop that outruns one of its own parts shows a disturbed timing.


class Feed(NamedTuple):
    """How a step is fed. Rates are in clips a second."""

    step_rate: float
    loader_rate: float
    workers: int
    cores: int  # Of this process's share.
    shares_cores: bool  # Whether the step runs on those cores too.
    source: str  # "files", "frames" or "features"
    can_store_features: bool
    takes_shortcuts: bool = False

    @property
    def bottleneck(self) -> str:
        return "loader" if self.loader_rate < self.step_rate else "step"

    @property
    def workers_needed(self) -> int:
        """To keep up with the step, if each had a core of its own."""
        busy_cores = max(1, min(self.workers, self.cores))
        return math.ceil(self.step_rate * busy_cores / self.loader_rate)

    def advice(self) -> str:
        if self.bottleneck == "step":
            return "The loader keeps up, so more workers or a store would gain little."
        needed = self.workers_needed
        if needed < self.cores and not self.shares_cores:
            return f"Set data.workers={needed}."
        advice = [f"It would take {needed} workers with a core each to keep up, and there are {self.cores} core(s)."]
        if self.shares_cores and self.workers < min(needed, self.cores):
            advice.append(f"Try data.workers={min(needed, self.cores)}, though the step runs on the same cores.")
        if self.source != "features" and self.can_store_features:
            advice.append("A store of features would spare decoding and the frozen backbone: set data.store=auto.")
        elif self.source == "files":
            advice.append("A store of frames would spare decoding from the first epoch: set data.store=auto.")
            if not self.takes_shortcuts:
                advice.append("Or see data.keyframe_seconds.")
        return " ".join(advice)


def measure_feed(work: Workload, step_rate: float, calls: int | None, seconds: float) -> FeedResult:
    """Times each of the two for `calls` calls, or without that for about `seconds`."""
    config, network, backend = work.task.config, work.task.model.network, work.backend
    catalogue = work.data.clips.catalogue
    workers = backend.loader_workers(config.data.workers)
    loader_rate = _rate(work, workers, calls, seconds, trains=False)
    loop_rate = _rate(work, workers, calls, seconds, trains=True)
    is_stored = all(isinstance(source, Store) for source in catalogue.sources)
    source = "features" if "video" in work.stored_towers else "frames" if is_stored else "files"
    can_store_features = config.train.freeze_video == "all" and network.video.per_frame and not is_stored
    shortcuts = config.data.decoding_shortcuts() if source == "files" else {}
    shares_cores = backend.runs_on_host
    feed = Feed(step_rate, loader_rate, workers, own_cores(), shares_cores, source, can_store_features, bool(shortcuts))
    if loop_rate > _NOISE * min(step_rate, loader_rate):
        logger.warning("The whole loop was faster than one of its parts. Time more --steps, on a quiet machine.")
    return FeedResult(
        name=catalogue.name,
        source=source,
        shortcuts=" ".join(f"data.{key}={json.dumps(value)}" for key, value in shortcuts.items()),
        workers=workers,
        loader_clips_per_second=loader_rate,
        loop_clips_per_second=loop_rate,
        bottleneck=feed.bottleneck,
        workers_needed=feed.workers_needed,
        advice=feed.advice(),
    )


def _rate(work: Workload, workers: int, calls: int | None, seconds: float, trains: bool) -> float:
    """Workers deliver their batches almost together, so only whole rounds of them are timed, and not the first."""
    task, catalogue = work.task, work.data.clips.catalogue
    per_round = max(1, workers)
    most_rounds = math.ceil(calls / per_round) if calls else _MOST_ROUNDS
    # The loader must not run out of batches to read ahead, or the last steps would have the cores to themselves.
    phase = Phase(task.shape.frames, range((most_rounds + 4) * per_round * task.layout.steps_per_call))
    with work.data.batches(phase, workers) as batches:

        def run_round() -> None:
            for batch in islice(batches, per_round):
                require_readable(batch, catalogue)
                losses = work.learner.train(batch, 0, 1.0) if trains else None
            if losses is not None:
                losses.wait()

        run_round()
        start = time.perf_counter()
        for rounds in range(1, most_rounds + 1):
            run_round()
            elapsed = time.perf_counter() - start
            if not calls and rounds >= _FEWEST_ROUNDS and elapsed >= seconds:
                break
    return rounds * per_round * task.layout.samples_per_call / elapsed
