"""From captions and files to batches: catalogues, transforms, samplers and loaders."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source

if TYPE_CHECKING:
    from freezeframe.datasets.transforms import init_transform_dict

__all__ = ["Catalogue", "Source", "init_transform_dict", "register_dataset"]


def __getattr__(name: str) -> Any:
    if name != "init_transform_dict":
        raise AttributeError(f"module 'freezeframe.datasets' has no attribute {name!r}")
    from freezeframe.datasets import transforms  # Only this needs torch.

    return transforms.init_transform_dict
