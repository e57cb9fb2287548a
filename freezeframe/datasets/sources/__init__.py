"""The datasets that ship. Importing a module registers it, and a folder is detected as the first that knows it."""

from importlib import import_module

for _module in ("..store", ".msrvtt", ".webvid", ".benchmarks", ".webdataset", ".huggingface", ".synthetic", ".table"):
    import_module(_module, __name__)
