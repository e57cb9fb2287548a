"""Text files as people save them: finding the encoding, and JSON that hides nothing."""

from __future__ import annotations

import codecs
import json
import re
from pathlib import Path
from typing import Any

from freezeframe.core.console import warn
from freezeframe.core.errors import DataError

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
            warn(f"{path} is not UTF-8; reading it as Windows-1252. If that is wrong, {fix}.")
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
