"""The cells of delimited text and of workbooks, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, List, Tuple

from freezeframe.core import limits
from freezeframe.core.errors import DataError, did_you_mean, first_line

# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]
_EXCELS_ROWS = 1 << 20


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


def sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and the rows of each sheet of a workbook, or of the `wanted` one."""
    import openpyxl

    with path.open("rb") as file, _as_workbook(path):
        with zipfile.ZipFile(file) as archive:
            if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
                raise DataError(f"{path} unpacks to more than {limits.WORKBOOK_BYTES >> 30} GiB. Save it as CSV.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        if wanted is not None and wanted not in book.sheetnames:
            raise DataError(f"{path} has no sheet '{wanted}'. {did_you_mean(wanted, book.sheetnames)}")
        for sheet in book.worksheets:
            if wanted in (None, sheet.title):
                yield sheet.title, _sheet_rows(path, sheet)


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    with _as_workbook(path):
        sheet.reset_dimensions()  # Some writers record the wrong extent.
        for number, cells in enumerate(sheet.rows, 1):
            if number > _EXCELS_ROWS:  # The library counts up to whatever number a row claims.
                raise DataError(f"{path} has more rows than a workbook can.")
            yield number, [_shown(cell) for cell in cells[: limits.WORKBOOK_COLUMNS]]


@contextmanager
def _as_workbook(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Damaged archives and XML raise nearly anything.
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
