"""Which learning rate and weight decay each parameter gets."""

from __future__ import annotations

from typing import Any

from torch import nn

from freezeframe.backends.settings import StepSettings
from freezeframe.core.errors import ConfigError


def parameter_groups(network: nn.Module, new: frozenset[str], settings: StepSettings) -> list[dict[str, Any]]:
    """An optimizer's groups of the trainable parameters, at their peak rates."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_new = name in new or name.startswith("logit_")
            rate = settings.lr_new if is_new and settings.lr_new is not None else settings.lr
            spared = parameter.ndim < 2 or name.endswith(("_table", "_token"))
            groups.setdefault((rate, 0.0 if spared else settings.weight_decay), []).append(parameter)
    if not groups:
        raise ConfigError("Every weight is frozen, so there is nothing to train.")
    return [{"params": group, "lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
