"""One stage of `freezeframe doctor`: a tiny model's steps, resume and embeddings, against the CPU's.

It runs as a program, in an empty folder, because a driver that hangs or crashes cannot be caught in-process. It reads
its stage from one file there, and writes its checks to another as it goes.
"""

from __future__ import annotations

import pickle
import statistics
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from freezeframe import api
from freezeframe.config.loading import load_config
from freezeframe.core.errors import FreezeframeError
from freezeframe.core.files import write_json
from freezeframe.doctor.stages import Stage
from freezeframe.training.callbacks import Callback, read_history
from freezeframe.training.run_folder import RunFolder
from freezeframe.training.trainer import Trainer

STAGE_FILE = "stage.pickle"
CHECKS_FILE = "checks.json"
_STEPS = 6
_CLIPS = 16
_CAPTIONS = [f"a {colour} ring moves {way}" for colour in ("red", "blue") for way in ("left", "up and then down")]
_EMBEDDING_KEYS = ("backend", "tf32", "eval.precision", "ipu.ipus", "ipu.replicas", "ipu.weights", "ipu.partials")
_SETTINGS = {
    "extends": "demo",
    "threads": None,
    "data": {
        "train": {"path": "shapes", "size": 24 * _STEPS},
        "val": {"path": "shapes", "size": _CLIPS},
        "test": {"path": "shapes", "size": _CLIPS},
    },
    "loss": {"learn_temperature": True},
    # A large epsilon keeps AdamW from turning rounding noise, in a gradient that should be zero, into a whole step.
    "train": {"batch_size": 4, "accumulation": 3, "eps": 1e-3, "epochs": 1, "max_steps": _STEPS},
    "eval": {"batch_size": 4, "time_order": False},
    "log": {"every": 1},
}


class Check(NamedTuple):
    difference: float
    limit: float
    clips_per_second: float | None = None


class _FirstWeights(Callback):
    def on_train_start(self, run: Trainer) -> None:
        self.weights = {name: value.clone() for name, value in run.network.state_dict().items()}


class Examination:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._start = _FirstWeights()
        self._has_ipus = stage.settings["backend"].startswith("ipu")

    def checks(self) -> Iterator[tuple[str, Callable[[], Check]]]:
        yield "steps", self._steps
        yield "resume", self._resume
        if self._stage.processes == 1:
            yield "embeddings", self._embeddings

    def _steps(self) -> Check:
        # The CPU keeps to an `ipu` section's batches. One process gets the micro-batches of all.
        plain = {"backend": "cpu", "threads": 1, "train.precision": "fp32", "eval.precision": "fp32"}
        api.train(
            self._config("cpu", **plain, **{"train.batch_size": 4 * self._stage.processes}), callbacks=[self._start]
        )
        self._train("whole")
        rows = read_history(RunFolder("whole").metrics)
        rates = [row["clips_per_second"] for row in rows if "clips_per_second" in row]
        return Check(self._difference("whole", "cpu"), self._stage.tolerance.weights, statistics.median(rates))

    def _resume(self) -> Check:
        self._train("resumed", **{"train.max_steps": _STEPS // 2})
        self._train("resumed")
        return Check(self._difference("resumed", "whole"), self._stage.tolerance.weights / 5)

    def _embeddings(self) -> Check:
        settings = {key: value for key, value in self._stage.settings.items() if key in _EMBEDDING_KEYS}
        if self._has_ipus:
            settings["ipu.executable_cache"] = None
        expected, _ = _embed({"backend": "cpu", "threads": 1, "eval.batch_size": 1})
        found, clips_per_second = _embed({**settings, "eval.batch_size": 4})
        return Check((found - expected).norm(dim=1).max().item(), self._stage.tolerance.embeddings, clips_per_second)

    def _config(self, output: str, **changes: Any) -> dict[str, Any]:
        own = {"ipu.executable_cache": "executables"} if self._has_ipus else {"train.precision": "fp32"}
        settings = {**own, **self._stage.settings, "output": output, **changes}
        return load_config(_SETTINGS, settings).model_dump(mode="json")

    def _train(self, output: str, **changes: Any) -> None:
        config = self._config(output, **changes)
        if self._stage.processes == 1:
            api.train(config, resume=True)
            return
        write_json(Path("job.json"), config)
        launcher = ["torch.distributed.run", "--standalone", f"--nproc_per_node={self._stage.processes}"]
        command = [sys.executable, "-m", *launcher, "-m", "freezeframe", "train", "job.json", "--resume"]
        subprocess.run(command, check=True)

    def _difference(self, run: str, reference: str) -> float:
        """Between two runs' last weights, as a share of how far the CPU's run has moved them."""
        moved = _distance(_last_weights("cpu"), self._start.weights)
        return _distance(_last_weights(run), _last_weights(reference)) / moved


def _last_weights(run: str) -> dict[str, Tensor]:
    return load_file(f"{run}/checkpoints/step-{_STEPS:08d}/model.safetensors")


def _distance(first: dict[str, Tensor], second: dict[str, Tensor]) -> float:
    return torch.cat([(value - second[name]).flatten() for name, value in first.items() if value.ndim]).norm().item()


def _embed(settings: dict[str, Any]) -> tuple[Tensor, float]:
    """Captions and clips through the model that the CPU trained, and the clips a second of a repeated call."""
    with closing(api.load("cpu", settings).embedder) as embedder, embedder.backend.session():
        side = embedder.model.architecture.video.size
        generator = torch.Generator().manual_seed(0)
        clips = torch.randint(256, (_CLIPS, embedder.frames, 3, side, side), generator=generator, dtype=torch.uint8)
        vectors = torch.cat([embedder.encode_text(_CAPTIONS).vector, embedder.encode_clips(clips).vector])
        start = time.perf_counter()
        embedder.encode_clips(clips)
        return vectors, _CLIPS / (time.perf_counter() - start)


def examine(stage: Stage) -> None:
    """A check is on record before it starts, so that a crash shows where it happened."""
    records: list[dict[str, Any]] = []
    for name, check in Examination(stage).checks():
        records.append({"name": name, "passed": False})
        write_json(Path(CHECKS_FILE), records)
        start = time.perf_counter()
        result = check()
        records[-1].update(result._asdict(), seconds=time.perf_counter() - start)
        records[-1]["passed"] = result.difference <= result.limit
        write_json(Path(CHECKS_FILE), records)


if __name__ == "__main__":
    try:
        examine(pickle.loads(Path(STAGE_FILE).read_bytes()))
    except FreezeframeError as error:
        sys.exit(" ".join(str(error).split()))
