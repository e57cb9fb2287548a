"""The cells of CSV files and workbooks, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Dict, Iterator, List, Tuple

from freezeframe.core import limits
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, did_you_mean, first_line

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


# By its first row: the column, from 0, and the last row of each cell that is merged downwards.
Merges = Dict[int, List[Tuple[int, int]]]

_EXCELS_ROWS = 1 << 20
_MERGE = re.compile(rb'<mergeCell ref="([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})"')
_NEVER_COMPUTED = re.compile(rb'<c r="(\w{2,10})"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and the rows of each sheet of a workbook, or of the `wanted` one."""
    import openpyxl

    with path.open("rb") as file, _as_workbook(path), zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise DataError(f"{path} unpacks to more than {limits.WORKBOOK_BYTES >> 30} GiB. Save it as CSV.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        if wanted is not None and wanted not in book.sheetnames:
            raise DataError(f"{path} has no sheet '{wanted}'. {did_you_mean(wanted, book.sheetnames)}")
        for sheet in book.worksheets:
            if wanted in (None, sheet.title):
                with archive.open(sheet._worksheet_path) as source:
                    merges = _survey(source, f"{path}, sheet {sheet.title}")
                yield sheet.title, _sheet_rows(path, sheet, merges)


def _survey(source: IO[bytes], where: str) -> Merges:
    """Finds what the library's streaming reader would show as empty cells. Its other reader holds a whole sheet."""
    from openpyxl.utils import column_index_from_string

    merges: Merges = {}
    text, formula = b"", None
    while block := source.read(1 << 20):
        text = text[-4096:] + block  # A tag that is met twice does no harm.
        formula = formula or _NEVER_COMPUTED.search(text)
        for column, first, last in _MERGE.findall(text):
            merges.setdefault(int(first), []).append((column_index_from_string(column.decode()) - 1, int(last)))
    if formula:
        warn_once(
            f"{where}: the formula in {formula[1].decode()} was never computed, so it and any like it read as empty. "
            "Open the workbook in a spreadsheet and save it."
        )
    return merges


def _sheet_rows(path: Path, sheet: Any, merges: Merges) -> Iterator[Row]:
    carried: dict[int, tuple[str, int]] = {}
    with _as_workbook(path):
        sheet.reset_dimensions()  # Some writers record the wrong extent.
        for number, cells in enumerate(sheet.rows, 1):
            if number > _EXCELS_ROWS:  # The library counts up to whatever number a row claims.
                raise DataError(f"{path} has more rows than a workbook can.")
            shown = [_shown(cell) for cell in cells[: limits.WORKBOOK_COLUMNS]]
            for column, (text, last) in carried.items() if any(shown) else ():
                if number <= last:
                    shown += [""] * (column + 1 - len(shown))
                    shown[column] = text
            for column, last in merges.get(number, ()):
                if column < len(shown):
                    carried[column] = shown[column], last
            yield number, shown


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
    return text.replace("_x000D_\n", "\n").replace("_x000D_", "\n")  # Excel's carriage return.
