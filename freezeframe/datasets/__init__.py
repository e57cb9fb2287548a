"""From captions and files to batches: catalogues, transforms, samplers and loaders."""

from __future__ import annotations

from typing import TYPE_CHECKING

from freezeframe.core.plugins import lazy_names
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source

if TYPE_CHECKING:
    from freezeframe.datasets.transforms import init_transform_dict

__all__ = ["Catalogue", "Source", "init_transform_dict", "register_dataset"]
__getattr__ = lazy_names(__name__, {"transforms": ["init_transform_dict"]})
