"""The base class of a network that both backbones of a model run."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping

from torch import nn

from freezeframe.models.architecture import LoraConfig

SHARED = "shared."  # What the names of its weights begin with, in a `DualEncoder`.


class SharedNetwork(nn.Module):
    """It comes with its weights, from files of its own. Our backbones share none, and so have this empty one."""

    library: str | None = None  # The one that runs it, and that reads what `save` writes.
    origin: str | None = None  # Its path or hub name, unless it came within a model folder.

    def save(self, folder: Path) -> None:
        """Writes its files, with its present weights."""

    def fingerprint(self) -> str:
        """Of all that its outputs depend on."""
        return ""

    def bundled_files(self) -> Mapping[str, Path]:
        """Its files by their names in a model folder, if they came in one. A model that starts from it keeps them."""
        return {}

    def bundle(self, folder: Path) -> dict[str, Any]:
        """Saves it within a model folder. Returns the backbones' changed options."""
        return {}

    def attach_lora(self, config: LoraConfig) -> None:
        """`config.layers` are named from here."""

    def enable_recompute(self) -> None:
        """Turns on activation checkpointing, or raises if it has none."""

    def forget_parameters(self) -> None:
        """Drops any references to them that it keeps beside its layers', after they have been replaced."""

    def no_weight_decay(self) -> set[str]:
        return set()
