"""The datasets that ship. Importing a module registers it."""

from freezeframe.datasets import store
from freezeframe.datasets.sources import msrvtt, synthetic, table, webvid

__all__ = ["msrvtt", "store", "synthetic", "table", "webvid"]
