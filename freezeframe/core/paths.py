"""File names and paths: as users type them, as text, and as native libraries take them."""

from __future__ import annotations

import os
import re
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, Sequence

from freezeframe.core.errors import ConfigError
from freezeframe.core.remote.urls import is_url, without_secrets

# Python gives each byte of a name that is not UTF-8 as a lone surrogate, which Arrow cannot hold.
# Characters of the last private-use plane stand in for them.
_TO_PRIVATE_USE = {0xDC00 + byte: 0x10FE00 + byte for byte in range(0x80, 0x100)}
_TO_SURROGATES = {escaped: surrogate for surrogate, escaped in _TO_PRIVATE_USE.items()}

_ONE_SLASH = re.compile(r"(s3a?|gs|gcs|az|abfs|hf|https?):/")
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")


def escape_name(path: str) -> str:
    """A path as valid Unicode. Only one that is not UTF-8 changes."""
    return path if path.isascii() else path.translate(_TO_PRIVATE_USE)


def unescape_name(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_SURROGATES)


@contextmanager
def native_path(path: Path) -> Iterator[str]:
    """A name for `path` that libraries such as Arrow, safetensors and FAISS accept, valid within the block.

    Arrow takes `run-17:03/a` for a URI unless it is absolute, and many refuse names that are not UTF-8. Only
    Linux has those, and there an open descriptor gives any file or folder a second name.
    """
    name = str(path.absolute())
    if escape_name(name) == name:
        yield name
        return
    exists = path.exists()
    descriptor = os.open(path if exists else path.parent, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}" + ("" if exists else f"/{path.name}")
    finally:
        os.close(descriptor)


def distinct_names(paths: Sequence[str]) -> list[str]:
    """The shortest suffix of each path that is unique: its file name, with parent folders where names collide.

    The folder that they all share is never part of a name, so moving it changes none.
    """
    prefix_length = shared_folder_length(paths)
    names = [path.rpartition("/")[2] for path in paths]
    colliding: Sequence[int] = range(len(paths))
    depth = 1
    while colliding:
        counts = Counter(names[index] for index in colliding)
        colliding = [i for i in colliding if counts[names[i]] > 1 and names[i] != paths[i][prefix_length:]]
        depth += 1
        for index in colliding:
            names[index] = "/".join(paths[index][prefix_length:].split("/")[-depth:])
    return names


def shared_folder_length(paths: Sequence[str]) -> int:
    """The number of characters in the folder that all the paths start with, its last slash included."""
    return os.path.commonprefix(list(paths)).rfind("/") + 1  # noqa: RUF071 - the cut is made at a slash.


def expand(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it, with `~` and environment variables filled in."""
    if is_url(path):
        raise not_local_error(str(path))
    literal = Path(path)
    if _ONE_SLASH.match(str(literal)) and not os.path.lexists(literal):  # `Path` makes that of a URL.
        url = without_secrets(str(literal).replace(":/", "://", 1))
        raise ConfigError(f"A URL needs two slashes, as in {url}, and in Python must be a string.")
    if "\0" in str(literal):
        raise ConfigError(f"{str(literal)!r} is not a path: it holds a null character.")

    def value_of(variable: re.Match[str]) -> str:
        name = variable[1] or variable[2]
        if not os.environ.get(name):
            raise ConfigError(f"{literal} uses the environment variable {name}, which is not set.")
        return os.environ[name]

    # The part of the path that exists is not expanded, because a file may well be called `$ale.mp4`.
    # Unlike `Path.expanduser`, `os.path.expanduser` does not raise for an unknown user.
    full = literal if os.path.lexists(literal) else Path(os.path.expanduser(literal))  # noqa: PTH111
    existing = next(filter(os.path.lexists, [full, *full.parents]), Path())
    rest = _VARIABLE.sub(value_of, str(full.relative_to(existing)))
    return existing / rest.lstrip("/") if existing.parts else Path(os.path.expanduser(rest))  # noqa: PTH111


def not_local_error(url: str) -> ConfigError:
    return ConfigError(f"{without_secrets(url)} is a URL, and only a local path can be used here.")


def cache_folder() -> Path:
    """The folder for files that can be regenerated."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "freezeframe"
    return expand(os.environ.get("FREEZEFRAME_CACHE") or default)
