"""Reading files that hold data: users' text and JSON, other tools' pickles, and our versioned records."""

from __future__ import annotations

import codecs
import json
import math
import pickle
import re
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar, Collection, TypeVar

import charset_normalizer
from pydantic import TypeAdapter, ValidationError

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, NewerFormatError, StorageError, first_line

Record = TypeVar("Record")

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_SAMPLE_BYTES = 32 << 20  # Detection takes several times its input's size in memory.
_MAX_CHAOS = 0.2  # charset_normalizer's measure of garbled text, at its default threshold.
_NON_SPACE = re.compile(r"\S")


def encoding_of(path: Path, stated: str | None = None, fix: str = "Save it as UTF-8, or set data.encoding.") -> str:
    """The `stated` encoding or else the detected one, in which the whole file decodes. `fix` ends any message."""
    encoding = stated
    if encoding is None:
        with path.open("rb") as file:
            # The sample ends just before a line break, so that no character is cut in two.
            sample = file.read(_SAMPLE_BYTES) + file.readline().rstrip(b"\n")
        # With a threshold, valid UTF-8 that has many symbols is rejected as noise and passes for Windows-1252.
        matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
        # Almost any bytes are valid Windows-1252, so it comes last, and only it has to look like text.
        best = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
        if best is None or (best.encoding == "cp1252" and best.chaos >= _MAX_CHAOS):
            raise DataError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. {fix}")
        encoding = best.encoding
    try:
        if codecs.lookup(encoding).name == "utf-8":
            encoding = "utf-8-sig"  # This drops a byte-order mark, if there is one.
        with path.open(encoding=encoding) as file:
            has_nulls = any("\0" in block for block in iter(lambda: file.read(1 << 22), ""))
    except UnicodeError as error:
        expected = stated or "one encoding throughout"
        raise DataError(f"{path} is not text in {expected} ({first_line(error)}). {fix}") from None
    except (LookupError, ValueError):
        raise DataError(f"data.encoding: there is no text encoding called {stated!r}.") from None
    if has_nulls:
        raise DataError(f"{path} has null characters: it is binary, or UTF-16 without a byte-order mark. {fix}")
    if stated is None and encoding == "cp1252":
        with path.open(encoding=encoding) as file:
            words = (word for line in file if not line.isascii() for word in line.split() if not word.isascii())
            examples = " ".join(islice(words, 5))
        warn_once(f"{path} is not UTF-8, so it is read as Windows-1252, which gives {examples!r:.200}. Garbled? {fix}")
    return encoding


def read_text(path: Path) -> str:
    """Reads a config or a list, to which `data.encoding` does not apply."""
    return path.read_text(encoding=encoding_of(path, fix="Save it as UTF-8."))


def json_values(text: str, origin: object) -> list[Any]:
    """Parses one JSON value, or many as in JSON Lines. A duplicate key is an error."""

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            duplicate, _ = Counter(key for key, _ in pairs).most_common(1)[0]
            raise DataError(f"{origin}: {duplicate!r:.80} is set twice in one object. Keep one, or give it a list.")
        return mapping

    decoder = json.JSONDecoder(object_pairs_hook=without_duplicates)
    values = []
    end = 0
    try:
        while start := _NON_SPACE.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise DataError(f"{origin}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except RecursionError:
        raise DataError(f"{origin} is nested too deeply.") from None
    except DataError:
        raise
    except ValueError:
        raise DataError(f"{origin} holds a number of thousands of digits.") from None
    return values


class Placeholder:
    """Stands in for any class or function that a pickle names, and ignores every call, so that no code runs."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Placeholder:
        return Placeholder()

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class DataUnpickler(pickle.Unpickler):
    """Builds plain data and the few names in `allowed`; everything else becomes `Placeholder`."""

    allowed: ClassVar[frozenset[str]] = frozenset({"collections.OrderedDict"})

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self.allowed:
            return super().find_class(module, name)
        # Each name gets a new class, because a pickle can set attributes on what it is given.
        return type("Placeholder", (Placeholder,), {})


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """Adds a checksum of the content, so that damage to a machine-written file is detected."""
    rest = {key: value for key, value in content.items() if key != "own_crc32"}
    return {**rest, "own_crc32": zlib.crc32(json.dumps(rest, sort_keys=True).encode())}


def is_sealed(content: Any) -> bool:
    return isinstance(content, dict) and content.get("own_crc32") == sealed(content)["own_crc32"]


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """Reads one of our JSON files, and refuses a `format_version` above `newest`."""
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
    """Reads one of our JSON files into the dataclass `kind`, and checks that each field is there and has its type.

    A file of version 1 lacks the fields in `since_version_2`, which then take their defaults.
    """
    content = read_versioned(path, newest)
    names = [name for name in kind.__annotations__ if name in content or name not in since_version_2]
    try:
        return TypeAdapter(kind).validate_python({name: content[name] for name in names})
    except KeyError as error:
        raise StorageError(f"{path} is damaged: it lacks {error}.") from None
    except ValidationError as error:
        raise StorageError(f"{path} is damaged, at {error.errors()[0]['loc'][0]!r}.") from None
