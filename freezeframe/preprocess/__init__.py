"""Extractors, and the workflow that fills a store with what they give."""

from typing import TYPE_CHECKING

from freezeframe.core.plugins import lazy_names
from freezeframe.core.settings import Settings

if TYPE_CHECKING:
    from freezeframe.preprocess.extractors import Clip, Extractor, make_extractor, register_extractor

__all__ = ["Clip", "Extractor", "Settings", "make_extractor", "register_extractor"]
__getattr__ = lazy_names(__name__, {"extractors": ["Clip", "Extractor", "make_extractor", "register_extractor"]})
