"""Other packages' additions to a registry."""

from __future__ import annotations

from importlib.metadata import entry_points
from typing import Any


def load_plugins(group: str) -> None:
    """Imports the modules that installed packages name under that group of entry points."""
    found: Any = entry_points()
    for plugin in found.select(group=group) if hasattr(found, "select") else found.get(group, []):
        plugin.load()
