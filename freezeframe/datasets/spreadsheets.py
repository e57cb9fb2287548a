"""The cells of CSV files and workbooks, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, List, Tuple

from freezeframe.core import limits
from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, did_you_mean, first_line

# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]

_EXCEL_MAX_ROWS = 1 << 20


def csv_rows(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
    """The rows of a text file, split at `delimiter`."""
    # Tab-separated files are often written with no quoting, so that a quote is just a character.
    unquoted = delimiter == "\t" and not _has_valid_quoting(path, encoding)
    with path.open(encoding=encoding) as file:
        reader = csv.reader(
            file,
            delimiter=delimiter,
            strict=True,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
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


def _has_valid_quoting(path: Path, encoding: str) -> bool:
    with path.open(encoding=encoding) as file:
        try:
            for _ in csv.reader(file, delimiter="\t", strict=True):
                pass
        except csv.Error:
            return False
    return True


def as_text(value: Any) -> str:
    """A typed cell as the text that its author saw."""
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Iterator[Row]]]:
    """The name and the rows of each sheet of a workbook, or of the `wanted` one."""
    import openpyxl

    with path.open("rb") as file, _workbook_errors(path), zipfile.ZipFile(file) as archive:
        if sum(part.file_size for part in archive.infolist()) > limits.WORKBOOK_BYTES:
            raise DataError(f"{path} unpacks to more than {limits.WORKBOOK_BYTES >> 30} GiB. Save it as CSV.")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        if wanted is not None and wanted not in book.sheetnames:
            raise DataError(f"{path} has no sheet '{wanted}'. {did_you_mean(wanted, book.sheetnames)}")
        for sheet in book.worksheets:
            if wanted in (None, sheet.title):
                yield sheet.title, _sheet_rows(path, sheet, _scan_sheet(path, sheet))


def _scan_sheet(path: Path, sheet: Any) -> dict[int, list[Any]]:
    """The sheet's merged ranges by their first row. It also warns of formulas that have no stored result.

    A read-only sheet shows both as empty cells, and a writable one would hold every cell in memory. So this uses
    the streaming parser that is under both.
    """
    from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

    uncomputed: list[str] = []

    def check_cell(cell: Any) -> None:
        # A formula whose result is the empty string has no value either, but it has a type.
        if not uncomputed and cell.find(FORMULA_TAG) is not None and not (cell.findtext(VALUE_TAG) or cell.get("t")):
            uncomputed.append(cell.get("r"))

    with sheet._get_source() as source:
        parser = WorkSheetParser(source, shared_strings=[])
        parser.parse_cell = check_cell
        for _ in parser.parse():
            pass
    if uncomputed:
        warn_once(
            f"{path}, sheet {sheet.title}: the formula in {uncomputed[0]} was never computed, so it and any like it "
            "read as empty. Open the workbook in a spreadsheet and save it."
        )
    merges: dict[int, list[Any]] = {}
    if parser.merged_cells:
        for merge in parser.merged_cells.mergeCell:
            merges.setdefault(merge.min_row, []).append(merge)
    return merges


def _sheet_rows(path: Path, sheet: Any, merges: dict[int, list[Any]]) -> Iterator[Row]:
    """A merged cell's text is repeated in each of its rows."""
    merged_from_above: dict[int, tuple[str, int]] = {}  # Column -> its text and its last row.
    with _workbook_errors(path):
        sheet.reset_dimensions()  # Some programs record the wrong extent.
        for number, cells in enumerate(sheet.rows, 1):
            if number > _EXCEL_MAX_ROWS:  # openpyxl yields empty rows up to whatever number a row claims.
                raise DataError(f"{path} has more rows than a workbook can.")
            texts = [_cell_text(cell) for cell in cells[: limits.WORKBOOK_COLUMNS]]
            if any(texts):
                for column, (text, last_row) in merged_from_above.items():
                    if number <= last_row:
                        texts += [""] * (column + 1 - len(texts))
                        texts[column] = text
            for merge in merges.get(number, ()):
                column = merge.min_col - 1
                if column < len(texts):
                    merged_from_above[column] = (texts[column], merge.max_row)
            yield number, texts


@contextmanager
def _workbook_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # Damaged archives and XML raise nearly anything.
        raise DataError(f"{path} is not a readable .xlsx workbook ({first_line(error)}).") from None


def _cell_text(cell: Any) -> str:
    text = as_text(cell.value)
    # An id typed as 0042 is stored as 42 with a format that puts the zeros back.
    if text.isdigit() and set(cell.number_format or "") == {"0"}:
        return text.zfill(len(cell.number_format))
    return text.replace("_x000D_\n", "\n").replace("_x000D_", "\n")  # Excel's carriage return.
