"""The type in which a torch device multiplies."""

from __future__ import annotations

from contextlib import nullcontext
from typing import ContextManager

import torch

from freezeframe.core.errors import ConfigError
from freezeframe.core.host import has_bf16

# Below this width, casting or another library costs a CPU more than the faster products save.
WIDE = 256


def resolve(wanted: str, device: torch.device, width: int) -> str:
    if wanted == "int8" and (device.type != "cpu" or torch.__version__ < "2.5"):
        raise ConfigError("int8 is for CPUs, with torch 2.5 or later. Set another precision.")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
        if wanted == "bf16" and not native:
            raise ConfigError("This GPU has no bfloat16. Set the precision to fp16 or auto.")
        return ("bf16" if native else "fp16") if wanted == "auto" else wanted
    if wanted == "fp16":
        raise ConfigError("fp16 needs a GPU. On a CPU, set the precision to bf16, fp32 or auto.")
    if wanted == "auto":
        return "bf16" if has_bf16() and width >= WIDE and torch.__version__ >= "2.4" else "fp32"
    return wanted


def autocast(precision: str, device: torch.device) -> ContextManager[object]:
    if precision in ("fp32", "int8"):
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16 if precision == "bf16" else torch.float16)
