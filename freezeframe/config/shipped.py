"""The recipes that ship with the package."""

from __future__ import annotations

from pathlib import Path


def recipes() -> dict[str, Path]:
    # A wheel carries them beside this file; a checkout has them in `configs/`.
    here = Path(__file__).parent
    folder = here / "recipes" if (here / "recipes").is_dir() else here.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
