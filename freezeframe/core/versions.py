"""Reading the JSON files of our stored formats."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any, Collection, TypeVar

from pydantic import TypeAdapter, ValidationError

from freezeframe.core.errors import NewerFormatError, StorageError, first_line

Record = TypeVar("Record")


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """With a checksum, for a file that nobody has reason to edit."""
    rest = {key: value for key, value in content.items() if key != "own_crc32"}
    return {**rest, "own_crc32": zlib.crc32(json.dumps(rest, sort_keys=True).encode())}


def is_sealed(content: Any) -> bool:
    return isinstance(content, dict) and content.get("own_crc32") == sealed(content)["own_crc32"]


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON file of ours, refused if a later release wrote it."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content["format_version"])
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise StorageError(f"{path} is missing or damaged ({first_line(error)}).") from error
    if version > newest:
        raise NewerFormatError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade freezeframe."
        )
    return content


def read_record(path: Path, newest: int, kind: type[Record], since_version_2: Collection[str] = ()) -> Record:
    """Such a file as a dataclass, all of whose fields must be there, with their types.

    A file of version 1 lacks those that came `since_version_2`, which then take their defaults.
    """
    content = read_versioned(path, newest)
    names = [name for name in kind.__annotations__ if name in content or name not in since_version_2]
    try:
        return TypeAdapter(kind).validate_python({name: content[name] for name in names})
    except KeyError as error:
        raise StorageError(f"{path} is damaged: it lacks {error}.") from None
    except ValidationError as error:
        raise StorageError(f"{path} is damaged, at {error.errors()[0]['loc'][0]!r}.") from None
