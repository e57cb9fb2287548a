"""From the `backend` setting to a back end."""

from __future__ import annotations

import torch

from freezeframe.backends.base import Backend
from freezeframe.backends.settings import MachineSettings
from freezeframe.backends.torch_backend import TorchBackend
from freezeframe.core.errors import ConfigError


def choose_backend(settings: MachineSettings) -> Backend:
    if settings.backend == "cuda" and not torch.cuda.is_available():
        raise ConfigError("backend=cuda, but torch finds no GPU. Check the driver, or set backend=cpu.")
    on_gpu = settings.backend != "cpu" and torch.cuda.is_available()
    return TorchBackend("cuda" if on_gpu else "cpu", settings)
