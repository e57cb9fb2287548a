"""From settings and a device to the kernels that torch computes with."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from freezeframe.backends import products
from freezeframe.backends.int8 import Int8Products
from freezeframe.backends.precision import WIDE
from freezeframe.backends.settings import StepSettings
from freezeframe.models.layers import Kernels


def kernels_for(device: torch.device, precision: str, width: int, setting: list[str] | None) -> Kernels:
    if precision == "int8":
        return Kernels(linear=Int8Products())
    if device.type != "cpu" or precision != "fp32" or (width < WIDE and setting is None):
        return Kernels()
    chosen = products.choose(setting)
    return Kernels() if set(chosen.names) == {"torch"} else Kernels(linear=chosen)


def for_training(kernels: Kernels, settings: StepSettings) -> Kernels:
    if settings.compile:  # The compiler chooses products itself.
        kernels = replace(kernels, linear=Kernels().linear)
    return replace(kernels, run_block=partial(checkpoint, use_reentrant=False)) if settings.recompute else kernels


def describe(kernels: Kernels) -> str:
    return ",".join(kernels.linear.names) if isinstance(kernels.linear, products.Products) else "torch"
