"""Reading files that hold data: users' text and JSON, other tools' pickles, and our versioned records."""

from __future__ import annotations

import codecs
import json
import pickle
import re
import zlib
from pathlib import Path
from typing import Any, ClassVar, Collection, TypeVar

from pydantic import TypeAdapter, ValidationError

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, NewerFormatError, StorageError, first_line

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
# What `surrogateescape` makes of a byte that is not UTF-8, and what it leaves of a sequence that is.
_STRAY_BYTE, _WIDE = re.compile("[\udc80-\udcff]"), re.compile("[^\x00-\x7f\udc80-\udcff]")
_SPACE = re.compile(r"\s*")


def encoding_of(path: Path, stated: str | None = None, fix: str = "set data.encoding") -> str:
    """The encoding in which the whole file decodes. `fix` is what a user can do about a wrong guess."""
    with path.open("rb") as file:
        head = file.read(4096)
    known = next((name for mark, name in _MARKS if head.startswith(mark)), stated)
    if known is None and head.count(0) > len(head) // 8:
        known = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    if _decodes(path, known or "utf-8"):
        return known or "utf-8"
    if known is None:
        _require_one_encoding(path, fix)
        if _decodes(path, "cp1252"):
            logger.warning(f"{path} is not UTF-8; reading it as Windows-1252. If that is wrong, {fix}.")
            return "cp1252"
    raise DataError(f"{path} is not text in {known or 'UTF-8 or Windows-1252'}. If it is text, {fix}.")


def read_text(path: Path) -> str:
    """For files that have no setting for their encoding."""
    return path.read_text(encoding=encoding_of(path, fix="save it as UTF-8"))


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding, newline="") as file:
            while file.read(1 << 22):
                pass
    except UnicodeError:
        return False
    except (LookupError, ValueError):
        raise DataError(f"data.encoding: there is no encoding called {encoding!r}.") from None
    return True


def _require_one_encoding(path: Path, fix: str) -> None:
    """Read as Windows-1252, the UTF-8 in a file that was joined from both would be garbled."""
    first: dict[str, int] = {}
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii() and (_STRAY_BYTE.search(line) or _WIDE.search(line)):
                first.setdefault("other" if _STRAY_BYTE.search(line) else "utf-8", number)
            if len(first) == 2:
                raise DataError(
                    f"{path}: line {first['utf-8']} is UTF-8 and line {first['other']} is not. Mend that line, or if "
                    f"all of it is in another encoding, {fix}."
                )


def json_values(text: str, origin: object) -> list[Any]:
    """Every value in the text: one, or as in JSON Lines, many. A key that is given twice is refused."""

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            twice = next(key for key, _ in pairs if found.pop(key, pairs) is pairs)
            raise DataError(f"{origin}: {twice!r:.80} is set twice in one object. Keep one, or give it a list.")
        return found

    decoder, values, position = json.JSONDecoder(object_pairs_hook=mapping), [], 0
    try:
        while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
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


class Inert:
    """Stands in for any class or function that a pickle names, and swallows what is done to it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Inert:
        return Inert()

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore


class DataUnpickler(pickle.Unpickler):
    """Builds plain data and the few names in `allowed`; everything else becomes `Inert`."""

    allowed: ClassVar[frozenset[str]] = frozenset({"collections.OrderedDict"})

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in self.allowed:
            return super().find_class(module, name)
        # A class of its own each time, because a pickle can set attributes on what it is given.
        return type("Inert", (Inert,), {})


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
