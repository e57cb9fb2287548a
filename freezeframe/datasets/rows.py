"""The cells of delimited text, as people and spreadsheets save them."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, Iterator, List, Tuple

from freezeframe.core import limits
from freezeframe.core.errors import DataError

# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]


def delimited(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    """Rows under one guess at the delimiter."""
    # Tab-separated files are often written with no quoting, so that a quote is just a character.
    plain = delimiter == "\t" and not _is_quoted(path, encoding)
    with path.open(encoding=encoding) as file:
        reader = csv.reader(
            file,
            delimiter=delimiter,
            strict=True,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(
                    f"{path}, line {line}: a cell runs past {limits.CAPTION_CHARACTERS:,} characters, the most that a "
                    "caption may have. Look for an unclosed quote."
                ) from None
            raise DataError(
                f"{path}, line {line}: {error}. Put a cell that has quotes in quotes, and double those inside."
            ) from None


def _is_quoted(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        try:
            for _ in csv.reader(file, delimiter="\t", strict=True):
                pass
        except csv.Error:
            return False
    return True


def as_text(value: Any) -> str:
    """A typed cell as the text that its author saw."""
    if value is None or value != value:
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
