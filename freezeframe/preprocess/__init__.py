"""Extractors, and the workflow that fills a store with what they give."""

from freezeframe.core.settings import Settings
from freezeframe.preprocess.extractor import Clip, Extractor
from freezeframe.preprocess.registry import make_extractor, register_extractor

__all__ = ["Clip", "Extractor", "Settings", "make_extractor", "register_extractor"]
