"""From captions and files to batches: catalogues, transforms, samplers and loaders."""

from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source
from freezeframe.datasets.transforms import init_transform_dict

__all__ = ["Catalogue", "Source", "init_transform_dict", "register_dataset"]
