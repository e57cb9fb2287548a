"""Packages that are imported only when a setting asks for them."""

from __future__ import annotations

from importlib.util import find_spec

from freezeframe.core.errors import ConfigError


def require(package: str, setting: str, install: str = "") -> None:
    """Fails early, with the fix, if `setting` needs a package that is not installed."""
    if find_spec(package) is None:
        raise ConfigError(f"{setting} needs the {package} package. Run: pip install {install or package}")
