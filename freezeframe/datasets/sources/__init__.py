"""The data sets that ship. Importing a module registers it."""

from freezeframe.datasets.sources import msrvtt, shapes, synthetic, table, webvid

__all__ = ["msrvtt", "shapes", "synthetic", "table", "webvid"]
