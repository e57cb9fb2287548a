"""Finding the Poplar SDK. Importing PopTorch takes over exception and signal hooks, so it waits until asked."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Callable, Iterator

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.errors import DeviceError, first_line


class MissingSdkError(DeviceError):
    def __init__(self, cause: str, is_installed: bool = True) -> None:
        super().__init__(
            f"The IPU back ends need PopTorch, and {cause}. It comes with Graphcore's Poplar SDK 3.4, not from pip: "
            "download that from downloads.graphcore.ai, source its `enable` script, and install its poptorch wheel "
            "into Python 3.8 (see docs/ipu.md). To rehearse the same batches without it, set backend=cpu."
        )
        self.cause, self.is_installed = cause, is_installed


def poptorch() -> Any:
    try:
        module = import_module("poptorch")
    except (ImportError, AssertionError) as error:  # It asserts torch's version.
        if isinstance(error, ModuleNotFoundError) and error.name == "poptorch":
            raise MissingSdkError("it is not installed", is_installed=False) from None
        raise MissingSdkError(f"it does not load ({first_line(error)})") from None
    if not hasattr(module, "trainingModel"):
        raise MissingSdkError("the package of that name here is not Graphcore's")
    return module


@contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turns PopTorch's errors into ours, with the usual remedy."""
    try:
        yield
    except poptorch().Error as error:
        text = str(error).strip()
        remedy = next((advice for sign, advice in _REMEDIES.items() if sign in text.lower()), "")
        raise DeviceError(f"PopTorch failed while {doing}: {text}\n{remedy}".strip()) from error


_REMEDIES = {
    "memory": "Lower train.batch_size or ipu.memory_proportion, or raise ipu.ipus; `freezeframe plan` shows each IPU.",
    "acquire": "See which IPUs are free with `gc-monitor`, or wait for them with POPTORCH_WAIT_FOR_IPU=1.",
    "floating": "Lower ipu.loss_scaling or train.lr, or set ipu.weights=fp32.",
}


@dataclass(frozen=True)
class Instances(DistributedContext):
    """The processes that `poprun` started. Their IPUs exchange gradients; the hosts exchange nothing."""

    replicas: int = 1

    def write(self, action: Callable[[], object]) -> None:
        import_module("popdist").execute_on_instances({0}, action)

    def options(self, ipus_per_replica: int) -> Any:
        return import_module("popdist.poptorch").Options(ipus_per_replica=ipus_per_replica)


def instances() -> Instances | None:
    """None unless `poprun` started this process."""
    try:
        popdist = import_module("popdist")
    except ImportError:
        return None
    if not popdist.isPopdistEnvSet():
        return None
    if popdist not in _started:
        popdist.init()
        _started.append(popdist)
    return Instances(popdist.getInstanceIndex(), popdist.getNumInstances(), popdist.getNumTotalReplicas())


_started: list[object] = []
