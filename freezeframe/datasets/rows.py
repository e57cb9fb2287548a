"""The cells of delimited text and of workbooks, as people and spreadsheets save them."""

from __future__ import annotations

import codecs
import csv
import zipfile
from pathlib import Path
from typing import Any, Iterator, List, Tuple

from freezeframe.core.console import warn
from freezeframe.core.errors import DataError, did_you_mean, first_line

# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def encoding_of(path: Path, stated: str | None = None) -> str:
    """The encoding in which the whole file decodes."""
    with path.open("rb") as file:
        head = file.read(4096)
    known = next((name for mark, name in _MARKS if head.startswith(mark)), stated)
    if known is None and head.count(0) > len(head) // 8:
        known = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    for name in [known] if known else ["utf-8", "cp1252"]:
        if _decodes(path, name):
            if name == "cp1252" and not known:
                warn(f"{path} is not UTF-8; reading it as Windows-1252. If that is wrong, set data.encoding.")
            return name
    raise DataError(f"{path} is not text in {known or 'UTF-8 or Windows-1252'}. Set data.encoding.")


def _decodes(path: Path, encoding: str) -> bool:
    try:
        with path.open(encoding=encoding, newline="") as file:
            while file.read(1 << 22):
                pass
    except UnicodeError:
        return False
    except LookupError:
        raise DataError(f"data.encoding: there is no encoding called '{encoding}'.") from None
    return True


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


def sheets(path: Path, wanted: str | None) -> dict[str, list[Row]]:
    """The rows of each sheet of a workbook, or of the `wanted` one."""
    import openpyxl

    try:
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if wanted is not None and wanted not in book.sheetnames:
                raise DataError(f"{path} has no sheet '{wanted}'. {did_you_mean(wanted, book.sheetnames)}")
            found = {}
            for sheet in book.worksheets:
                if wanted in (None, sheet.title):
                    sheet.reset_dimensions()  # Some writers record the wrong extent.
                    found[sheet.title] = [
                        (number, [_shown(cell) for cell in cells]) for number, cells in enumerate(sheet.rows, 1)
                    ]
            return found
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise DataError(f"{path} is not a readable .xlsx workbook ({first_line(error)}).") from None


def _shown(cell: Any) -> str:
    text = as_text(cell.value)
    # An id typed as 0042 is stored as 42 with a format that puts the zeros back.
    if text.isdigit() and set(cell.number_format or "") == {"0"}:
        return text.zfill(len(cell.number_format))
    return text


def as_text(value: Any) -> str:
    """A typed cell as the text that its author saw."""
    if value is None or value != value:
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
