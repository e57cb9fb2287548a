"""From the `backend` setting to a back end."""

from __future__ import annotations

import torch

from freezeframe.backends.base import Backend
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.backend import IpuBackend
from freezeframe.backends.ipu.options import Target
from freezeframe.backends.ipu.settings import IpuSettings
from freezeframe.backends.settings import MachineSettings
from freezeframe.backends.torch_backend import TorchBackend
from freezeframe.backends.torchrun import launch
from freezeframe.core.errors import ConfigError, DeviceError


def choose_torch(settings: MachineSettings, use_torchrun: bool = False) -> TorchBackend:
    """For work that is left to torch even where there are IPUs."""
    has_gpu = torch.cuda.is_available()
    return _torch(
        settings.backend if settings.backend in ("cpu", "cuda") else "cuda" if has_gpu else "cpu",
        settings,
        use_torchrun,
    )


def choose_backend(settings: MachineSettings, needs_torch: str = "", use_torchrun: bool = False) -> Backend:
    """`needs_torch` names what IPUs cannot do in this job, if anything. `use_torchrun` joins torchrun's processes."""
    if needs_torch and settings.backend.startswith("ipu"):
        raise ConfigError(f"{needs_torch} cannot run on IPUs. Set backend=cpu or cuda.")
    if needs_torch:
        return choose_torch(settings, use_torchrun)
    name, reason = _best(settings) if settings.backend == "auto" else (settings.backend, "")
    backend = _ipu(name, settings) if name.startswith("ipu") else _torch(name, settings, use_torchrun)
    backend.reason = reason
    return backend


def _best(settings: MachineSettings) -> tuple[str, str]:
    if settings.ipu and settings.ipu.compile_only:
        return "ipu", "ipu.compile_only is set"
    try:
        if sdk.poptorch().ipuHardwareIsAvailable() or sdk.instances():
            return "ipu", "PopTorch finds IPUs"
        lack, can_emulate = "PopTorch finds no IPU", settings.ipu is not None
    except sdk.MissingSdkError as error:
        if settings.ipu is None and not error.is_installed:  # Nothing suggests that IPUs were wanted.
            return ("cuda", "torch finds a GPU") if torch.cuda.is_available() else ("cpu", "torch finds no GPU")
        lack, can_emulate = f"PopTorch is needed for IPUs and {error.cause}", False
    if torch.cuda.is_available():
        return "cuda", f"torch finds a GPU, and {lack}"
    if can_emulate:
        return "ipu-model", f"the config has IPU settings, but {lack} and torch no GPU"
    return "cpu", f"torch finds no GPU, and {lack}"


def _torch(name: str, settings: MachineSettings, use_torchrun: bool) -> TorchBackend:
    if name == "cuda" and not torch.cuda.is_available():
        raise ConfigError("backend=cuda, but torch finds no GPU. Check the driver, or set backend=cpu.")
    return TorchBackend(name, settings, use_torchrun)


def _ipu(name: str, settings: MachineSettings) -> Backend:
    poptorch, ipu, instances = sdk.poptorch(), settings.ipu or IpuSettings(), sdk.instances()
    if launch():
        raise ConfigError("IPU processes are started by poprun, not torchrun. For torchrun, set backend=cpu or cuda.")
    if name == "ipu-model" and instances:
        raise ConfigError("The IPU Model runs in one process. Start it without poprun.")
    backend = IpuBackend(Target(ipu, name == "ipu-model", instances))
    count = ipu.ipus_per_replica * ipu.replicas
    # poprun has set its IPUs aside already.
    if name == "ipu" and not (instances or ipu.compile_only or poptorch.ipuHardwareIsAvailable(count)):
        raise DeviceError(
            f"PopTorch finds no set of {count} IPU(s). Check `gc-monitor` and the V-IPU partition, and that "
            "POPTORCH_IPU_MODEL is not set; or lower ipu.replicas, or set backend=ipu-model to emulate them."
        )
    return backend
