"""The extractors that ship. Importing a module registers it."""

from freezeframe.preprocess.extractors import audio, frames, towers

__all__ = ["audio", "frames", "towers"]
