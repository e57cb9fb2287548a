"""Code that is imported on demand: lazy public names, optional packages and plugins."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from typing import Any, Callable, Mapping, Sequence

from freezeframe.core.errors import ConfigError


def lazy_names(package: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, from the names in each of its modules."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names:
                return getattr(import_module(f"{package}.{module}"), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def require(package: str, setting: str, install: str = "") -> None:
    """Fails early, with the fix, if `setting` needs a package that is not installed."""
    if find_spec(package) is None:
        raise ConfigError(f"{setting} needs the {package} package. Run: pip install {install or package}")


def load_plugins(group: str) -> None:
    """Imports the modules that installed packages name under that group of entry points."""
    found: Any = entry_points()
    for plugin in found.select(group=group) if hasattr(found, "select") else found.get(group, []):
        plugin.load()
