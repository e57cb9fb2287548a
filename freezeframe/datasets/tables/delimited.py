"""Tables of rows under a header, as CSV and TSV files hold them."""

from __future__ import annotations

import csv
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Iterator, List, Sequence, Tuple

from freezeframe.core import limits
from freezeframe.core.errors import DataError
from freezeframe.datasets.tables.cells import RowSheet, Sheet
from freezeframe.datasets.tables.columns import Column, header_error, is_header

# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]

MAX_HEADER_ROW = 50
_DELIMITERS = ",\t;|"
_QUOTE_IT = "Put a caption that contains the delimiter in double quotes."


def open_delimited(path: Path, columns: Sequence[Column], encoding: str) -> Sheet:
    seen: list[list[str]] = []
    for delimiter in _DELIMITERS:  # The right one is that under which a header appears.
        rows = _rows(path, encoding, delimiter)
        with suppress(_ParseError):  # With the wrong delimiter, quoted cells fail to parse.
            header = find_header(rows, columns, seen)
            if header is not None:
                break
    else:
        with path.open(encoding=encoding) as file:
            raise header_error(seen or [[file.readline(200)]], columns, path)
    rows = _without_cut_captions(rows, header, columns, path, encoding, delimiter)
    return RowSheet(header, body_rows(rows, header, path, _QUOTE_IT))


def find_header(rows: Iterator[Row], columns: Sequence[Column], seen: list[list[str]]) -> list[str] | None:
    """Takes rows up to the header, and adds the others to `seen`. None if no header comes in the first rows."""
    for _, cells in islice(rows, MAX_HEADER_ROW):
        if is_header(cells, columns):
            width = max(index for index, name in enumerate(cells) if name.strip()) + 1
            return cells[:width]
        seen.append(cells)
    return None


def body_rows(rows: Iterator[Row], header: list[str], path: Path, fix: str) -> Iterator[list[str]]:
    """The rows below the header, each padded to the header's width. `fix` is for a row that is wider."""
    width = len(header)
    for line, cells in rows:
        if len(cells) != width:
            if any(cell.strip() for cell in cells[width:]):
                raise DataError(f"{path}, line {line}: {len(cells)} cells under a header of {width}. {fix}")
            cells = cells + [""] * (width - len(cells))
        # Concatenated files repeat their header, with any byte-order mark. The last cell is a fast first check.
        if cells[width - 1] != header[-1] or [cell.strip('\ufeff"') for cell in cells[:width]] != header:
            yield cells


def _without_cut_captions(
    rows: Iterator[Row], header: list[str], columns: Sequence[Column], path: Path, encoding: str, delimiter: str
) -> Iterator[Row]:
    """Passes the rows on. If some leave out their last cells, a comma in a caption can fill them and go unnoticed."""
    captions = (index for column in columns if column.role == "caption" for index in column.find(header))
    caption = next(captions, len(header))
    has_short_rows = False
    for row in rows:
        has_short_rows = has_short_rows or (caption < len(row[1]) < len(header) and any(row[1]))
        yield row
    if not has_short_rows:
        return
    # In prose a space follows the comma. In a table it follows every delimiter, or none.
    for line, cells in _rows(path, encoding, delimiter, keep_spaces=True):
        spaced = [cell.startswith(" ") for cell in cells[1 : caption + 2]]
        if len(spaced) > caption and spaced[-1] and not any(spaced[:-1]) and cells[caption + 1].strip():
            cut = f"{cells[caption]}{delimiter}{cells[caption + 1]}"
            raise DataError(f"{path}, line {line}: {cut[:200]!r} is split over two columns. {_QUOTE_IT}")


class _ParseError(DataError):
    pass


def _rows(path: Path, encoding: str, delimiter: str, keep_spaces: bool = False) -> Iterator[Row]:
    # Tab-separated files are often written with no quoting, so that a quote is just a character.
    unquoted = delimiter == "\t" and not _has_valid_quoting(path, encoding)
    with path.open(encoding=encoding) as file:
        reader = csv.reader(
            file,
            delimiter=delimiter,
            strict=True,
            skipinitialspace=not keep_spaces,
            quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        )
        line = 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise _ParseError(
                    f"{path}, line {line}: a cell runs past {limits.CAPTION_CHARACTERS:,} characters, the most that a "
                    "caption may have. Look for an unclosed quote."
                ) from None
            raise _ParseError(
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
