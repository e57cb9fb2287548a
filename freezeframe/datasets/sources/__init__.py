"""The data sets that ship. Importing a module registers it."""

from freezeframe.datasets.sources import msrvtt, shapes, store, synthetic, table, webvid

__all__ = ["msrvtt", "shapes", "store", "synthetic", "table", "webvid"]
