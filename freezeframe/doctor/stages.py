"""Which stages `freezeframe doctor` tries on this machine. Each adds one thing to a stage before it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Mapping, NamedTuple

import torch

from freezeframe.backends.devices import Cuda, Mps
from freezeframe.backends.ipu import sdk
from freezeframe.core.host import has_bf16, processor_name


class Tolerance(NamedTuple):
    weights: float  # Their distance from the CPU's, as a share of the distance that training moved them.
    embeddings: float  # The largest distance between two unit vectors.


FLOAT32 = Tolerance(0.01, 0.001)
APPROXIMATE = Tolerance(0.1, 0.01)  # An IPU's GELU is an approximation.
HALF = Tolerance(0.5, 0.1)


@dataclass(frozen=True)
class Stage:
    name: str
    settings: Mapping[str, Any]  # By dotted key.
    tolerance: Tolerance = FLOAT32
    after: str | None = None  # The stage that must have passed first.
    processes: int = 1


@dataclass
class Survey:
    """For each back end, its devices or the reason why it has none; and the stages of those that have."""

    devices: dict[str, str] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)

    def add(self, backend: str, devices: str, *stages: Stage) -> None:
        self.devices[backend] = devices
        self.stages += stages


def survey() -> Survey:
    found = Survey()
    found.add("cpu", processor_name(), Stage("CPU", {"backend": "cpu"}))
    if has_bf16():
        found.stages.append(_autocast("CPU", "cpu", "bf16"))
    _survey_cuda(found)
    if Mps.is_available():
        found.add("mps", "Apple's GPU", Stage("MPS", {"backend": "mps"}), _autocast("MPS", "mps", "bf16"))
    _survey_ipus(found)
    return found


def _autocast(after: str, backend: str, precision: str) -> Stage:
    settings = {"backend": backend, "train.precision": precision, "eval.precision": precision}
    return Stage(f"{after}, mixed precision", settings, HALF, after)


def _survey_cuda(found: Survey) -> None:
    if not Cuda.is_available():
        found.add("cuda", "none: torch finds no GPU" if torch.version.cuda else "none: this torch has no CUDA")
        return
    names = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    exact = {"backend": "cuda", "tf32": False}
    found.add("cuda", ", ".join(names), Stage("one GPU", exact), _autocast("one GPU", "cuda", "auto"))
    if len(names) > 1:
        found.stages.append(Stage("two GPUs", exact, after="one GPU", processes=2))


def _survey_ipus(found: Survey) -> None:
    try:
        poptorch = sdk.poptorch()
    except sdk.MissingSdkError as error:
        found.add("ipu", f"none: IPUs need PopTorch, and {error.cause}")
        return
    count = max((2**power for power in range(7) if poptorch.ipuHardwareIsAvailable(2**power)), default=0)
    if not count:
        emulated = Stage("IPU Model", {"backend": "ipu-model", "ipu.ipus": 2}, APPROXIMATE)
        found.add("ipu", "none: PopTorch finds no IPU; check `gc-monitor` and the V-IPU partition")
        found.add("ipu-model", "PopTorch's emulator", emulated)
        return
    stages = [Stage("one IPU", {"backend": "ipu", "ipu.ipus": 1}, APPROXIMATE)]
    for name, ipus, changes in (("a pipeline of IPUs", 2, {"ipu.ipus": 2}), ("IPU replicas", 4, {"ipu.replicas": 2})):
        if count >= ipus:
            stages.append(Stage(name, {**stages[-1].settings, **changes}, APPROXIMATE, stages[-1].name))
    largest = stages[-1]
    as_in_recipes = {"ipu.weights": "fp16", "ipu.partials": "fp16", "ipu.optimizer_state": "off-chip"}
    for name, settings, tolerance in (
        ("IPUs in float16", {**as_in_recipes, "ipu.loss_scaling": 128, "ipu.loader": "async-rebatched"}, HALF),
        ("GradCache on IPUs", {"train.cache_embeddings": True}, APPROXIMATE),
    ):
        stages.append(Stage(name, {**largest.settings, **settings}, tolerance, largest.name))
    # A checkpoint keeps only the first replica's memory bank, so with two a resumed run would differ.
    one_replica = stages[min(1, count - 1)]
    stages.append(
        Stage("memory bank on IPUs", {**one_replica.settings, "loss.queue": 8}, APPROXIMATE, one_replica.name)
    )
    found.add("ipu", f"{count} IPU(s) can be attached together", *stages)
