"""Reading the wanted columns of a CSV, JSON, Parquet or Excel table. Every cell stays text."""

from __future__ import annotations

import csv
import re
import zipfile
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Dict, Iterator, List, Sequence, Tuple

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core import limits
from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, did_you_mean, first_line, some_of
from freezeframe.core.serialization import encoding_of, json_values
from freezeframe.datasets.catalogue import CHUNK_SIZE, join_chunks, strings
from freezeframe.store.parquet import open_parquet

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# A column's role -> its cells.
Table = Dict[str, pa.Array]
# A row's number, as an editor shows it, and its cells.
Row = Tuple[int, List[str]]

_MAX_HEADER_ROW = 50
_EXCEL_MAX_ROWS = 1 << 20
_CAPTION_LIKE = re.compile(r"(caption|sentence|text|description|label)\d*")
_TIME_LIKE = re.compile(r"(clip)?(start|end|stop)(time)?(frame|ms|offset)|from|to|timestamp|segment|span")
_SURROGATE = re.compile("[\ud800-\udfff]")  # A JSON escape can give a lone surrogate, which is not a character.


@dataclass(frozen=True)
class Column:
    """A column to look for: its role, and its usual names in groups of equal priority, the highest first."""

    role: str
    names: tuple[tuple[str, ...], ...]
    required: bool = True

    @classmethod
    def called(cls, name: str, required: bool = True) -> Column:
        return cls(name, ((name,),), required)

    def named(self, name: str | None) -> Column:
        """The same role under exactly this name, if one is given."""
        return Column(self.role, ((name,),)) if name else self


VIDEO = Column(
    "video",
    (
        ("video",),
        ("path", "file", "filename", "filepath", "video_path", "video_file", "video_name", "clip", "clip_name"),
        ("video_file_name", "image_file_name"),
        ("image", "picture", "image_path"),
        ("video_id", "clip_id", "image_id"),
        ("id",),
    ),
)
CAPTION = Column("caption", (("caption", "captions"), ("sentence", "sentences", "text"), ("description",), ("name",)))
_TIME_NAMES = (
    "{}",
    "{}_time",
    "{}_s",
    "{}_sec",
    "{}_seconds",
    "{}_timestamp",
    "clip_{}",
    "segment_{}",
    "time_{}",
    "t_{}",
)
START = Column("start", (tuple(name.format(word) for word in ("start", "begin") for name in _TIME_NAMES),), False)
END = Column("end", (tuple(name.format(word) for word in ("end", "stop", "finish") for name in _TIME_NAMES),), False)
NEGATIVE = Column("negative", (("negative", "negative_caption", "hard_negative"),), required=False)
# In JSON, a `[start, end]` for each of a list of captions. Reading it gives the roles `start` and `end`.
TIMESTAMPS = Column.called("timestamps", required=False)


def read_table(path: Path, columns: Sequence[Column], encoding: str | None = None, sheet: str | None = None) -> Table:
    """Reads the columns as trimmed strings. An empty cell gives an empty string."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _from_parquet(path, columns)
        if suffix == ".xlsx":
            return _from_workbook(path, columns, sheet)
        with path.open("rb") as file:
            if suffix in TABLE_SUFFIXES and file.read(4) == b"PK\3\4":
                raise DataError(f"{path} is a workbook or a zip archive, not text. If a workbook, name it .xlsx.")
        if suffix in (".json", ".jsonl", ".ndjson"):
            return from_records(_json_records(read_json(path, encoding), columns, path), columns, path)
        if suffix in TABLE_SUFFIXES:
            return _from_text(path, columns, encoding_of(path, encoding))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or first_line(error)}.") from None
    raise DataError(f"{path} is not a caption table. Use one of: {', '.join(TABLE_SUFFIXES)}.")


def read_json(path: Path, encoding: str | None = None) -> Any:
    """One JSON value, or a list of them if the file has one on each line."""
    values = json_values(path.read_text(encoding=encoding_of(path, encoding)), path)
    return values[0] if len(values) == 1 else values


def from_records(records: Any, columns: Sequence[Column], where: object) -> Table:
    """From a list of mappings. A list of captions in one of them becomes a row for each."""
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise DataError(f"{where} must hold a list of objects, one for each row.")
    header = list(dict.fromkeys(key for record in records for key in record))
    indices = _match_header(header, columns, where)
    if indices is None:
        raise _header_error(header, columns, where, has_header_row=False)

    roles = [role for role in indices if role != "timestamps"]
    if "timestamps" in indices:
        roles = list(dict.fromkeys([*roles, "start", "end"]))

    def flat_rows() -> Iterator[list[str]]:
        for number, record in enumerate(records, 1):
            cells = {role: record.get(header[index]) for role, index in indices.items()}
            for row in _row_for_each_caption(cells, f"{where}, row {number}"):
                values = [row.get(role) for role in roles]
                if any(isinstance(value, (dict, list, bytes)) for value in values):
                    raise DataError(f"{where}, row {number}: expected text, found {str(values)[:200]}.")
                texts = [_as_text(value) for value in values]
                if broken := next(filter(_SURROGATE.search, texts), None):
                    raise DataError(
                        f"{where}, row {number}: {broken!r:.200} is not valid Unicode; it may be half an emoji."
                    )
                yield texts

    return _collect(flat_rows(), {role: index for index, role in enumerate(roles)})


def _row_for_each_caption(cells: dict[str, Any], where: str) -> list[dict[str, Any]]:
    if isinstance(negatives := cells.get("negative"), list):
        if len(negatives) > 1:
            warn_once("only the first of a list of negatives is used. Give each further one a row of its own.")
        cells = {**cells, "negative": next(iter(negatives), None)}
    captions = cells.get("caption")
    rows = [
        {**cells, "caption": caption} for caption in (captions or [None] if isinstance(captions, list) else [captions])
    ]
    times = cells.get("timestamps")
    if not times:
        return rows
    if (
        not isinstance(times, list)
        or len(times) != len(rows)
        or any(not isinstance(pair, list) or len(pair) != 2 for pair in times)
    ):
        raise DataError(f"{where}: timestamps must hold a [start, end] for each caption, not {times!r:.100}.")
    return [{**row, "start": start, "end": end} for row, (start, end) in zip(rows, times)]


def _json_records(content: Any, columns: Sequence[Column], path: Path) -> Any:
    """The rows in a JSON value: itself, the one list of rows that it holds, its columns, or its entries by video."""
    if not isinstance(content, dict):
        return content
    if all(isinstance(value, (list, dict)) for value in content.values()) and _match_header(
        list(content), columns, path
    ):
        # pandas writes each column as a mapping from its index.
        by_row = [value if isinstance(value, dict) else dict(enumerate(value)) for value in content.values()]
        if any(column.keys() != by_row[0].keys() for column in by_row):
            raise DataError(f"{path} holds columns of different lengths.")
        return [{name: column[row] for name, column in zip(content, by_row)} for row in by_row[0]]
    lists = [value for value in content.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    lists = [records for records in lists if _match_header(list(records[0]), columns, path)]
    if len(lists) > 1:
        raise DataError(f"{path} holds several lists of captions. Save the one you mean by itself.")
    if not lists and (keyed := _keyed_by_video(content, columns, path)):
        return keyed
    by_video = all(isinstance(value, (str, list)) for value in content.values())
    if not lists and by_video and not any(_match_header(list(content), [column], path) for column in columns):
        return [{"video": video, "caption": captions} for video, captions in content.items()]
    return _with_file_names(lists[0], content.get("images")) if lists else [content]


def _keyed_by_video(content: dict[str, Any], columns: Sequence[Column], path: Path) -> list[Any]:
    """From `{video: {...}}` or `{video: [{...}, ...]}`, where the objects hold captions. It is empty otherwise."""
    video, *_ = columns[0].names[0]
    entries = [
        (name, entry) for name, value in content.items() for entry in (value if isinstance(value, list) else [value])
    ]
    if not entries or not all(isinstance(entry, dict) for _, entry in entries):
        return []
    records = [{video: name, **entry} for name, entry in entries]
    return records if _match_header(list(records[0]), columns, path) else []


def _with_file_names(records: list[Any], images: Any) -> list[Any]:
    """In COCO's layout, an `image_id` is not a file's name but points to one."""
    listed = [image for image in images if isinstance(image, dict)] if isinstance(images, list) else []
    names = {str(image.get("id")): image["file_name"] for image in listed if "file_name" in image}
    if not names or not all(isinstance(record, dict) and "image_id" in record for record in records):
        return records
    return [{**record, "image_id": names.get(str(record["image_id"]))} for record in records]


def _from_parquet(path: Path, columns: Sequence[Column]) -> Table:
    try:
        file = open_parquet(path)
        header = file.schema_arrow.names
        indices = _match_header(header, columns, path)
        if indices is None:
            raise _header_error(header, columns, path, has_header_row=False)
        table = file.read([header[index] for index in indices.values()])
        table.validate(full=True)  # Parquet's reader takes any bytes for text.
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({first_line(error)}).") from None
    if not all(pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in table.schema.types):
        return from_records(table.to_pylist(), columns, path)
    return {
        role: pc.utf8_trim_whitespace(strings(table[header[index]]).fill_null("")) for role, index in indices.items()
    }


def _from_workbook(path: Path, columns: Sequence[Column], sheet: str | None) -> Table:
    tables = {}
    first_row: list[str] = []
    for name, rows in _sheets(path, sheet):
        top = list(islice(rows, _MAX_HEADER_ROW))
        first_row = first_row or next((cells for _, cells in top if any(cells)), [])
        if (table := _from_rows(chain(top, rows), columns, path, delimited=False)) is not None:
            tables[name] = table
    if len(tables) > 1:
        raise DataError(f"{path} has captions on sheets {', '.join(tables)}. Choose one with data.sheet.")
    if tables:
        return next(iter(tables.values()))
    if len(first_row) == 1 and _match_header(re.split("[,;\t]", first_row[0]), columns, path):
        raise DataError(f"{path} has each row in one cell. Split them with Text to Columns, or give the original file.")
    raise _header_error(first_row, columns, path)


def _sheets(path: Path, wanted: str | None) -> Iterator[tuple[str, Iterator[Row]]]:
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
    text = _as_text(cell.value)
    # An id typed as 0042 is stored as 42 with a format that puts the zeros back.
    if text.isdigit() and set(cell.number_format or "") == {"0"}:
        return text.zfill(len(cell.number_format))
    return text.replace("_x000D_\n", "\n").replace("_x000D_", "\n")  # Excel's carriage return.


def _as_text(value: Any) -> str:
    """A typed cell as the text that its author saw."""
    if value is None or value != value:  # Only NaN differs from itself.
        return ""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _from_text(path: Path, columns: Sequence[Column], encoding: str) -> Table:
    # The right delimiter is the one under which a header appears.
    for delimiter in ",\t;|":
        table = _from_rows(_csv_rows(path, encoding, delimiter), columns, path)
        if table is not None:
            return table
    with path.open(encoding=encoding) as file:
        raise _header_error([file.readline(200).strip()], columns, path)


def _csv_rows(path: Path, encoding: str, delimiter: str) -> Iterator[Row]:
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


def _from_rows(rows: Iterator[Row], columns: Sequence[Column], path: Path, delimited: bool = True) -> Table | None:
    """None if no header comes in the first rows."""
    top = islice(rows, _MAX_HEADER_ROW)
    while True:
        try:
            _, header = next(top)
        except (StopIteration, DataError):  # With the wrong delimiter, quoted cells fail to parse.
            return None
        indices = _match_header(header, columns, path)
        if indices is not None:
            break
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    return _collect(_body_rows(rows, header[:width], indices, path, delimited), indices)


def _body_rows(
    rows: Iterator[Row], header: list[str], indices: dict[str, int], path: Path, delimited: bool
) -> Iterator[list[str]]:
    """The rows below the header, each padded to the header's width."""
    width = len(header)
    caption_index = indices.get("caption", width)
    fix = "Put a caption that contains the delimiter in double quotes." if delimited else "Give each column a name."
    full_line = short_line = None
    for line, cells in rows:
        if len(cells) == width:
            full_line = line
        elif any(cell.strip() for cell in cells[width:]):
            raise DataError(f"{path}, line {line}: {len(cells)} cells under a header of {width}. {fix}")
        else:
            if caption_index < len(cells) < width and any(cells):
                short_line = line
            cells = cells + [""] * (width - len(cells))
        # Concatenated files repeat their header, with any byte-order mark. The last cell is a fast first check.
        if cells[width - 1] != header[-1] or [cell.strip('\ufeff"') for cell in cells[:width]] != header:
            yield cells
    if delimited and full_line and short_line:
        logger.warning(
            f"{path}: line {full_line} has more cells than line {short_line}, so a caption may have been cut. {fix}"
        )


def _collect(rows: Iterator[list[str]], indices: dict[str, int]) -> Table:
    """Moves the cells at `indices` into Arrow, a chunk of rows at a time."""
    chunks: dict[str, list[pa.Array]] = {role: [] for role in indices}
    while chunk := list(islice(rows, CHUNK_SIZE)):
        for role, index in indices.items():
            chunks[role].append(pc.utf8_trim_whitespace(strings([cells[index] for cells in chunk])))
    return {role: join_chunks(chunks[role]) for role in indices}


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _match_header(header: Sequence[str], columns: Sequence[Column], where: object) -> dict[str, int] | None:
    """Each role's index in `header`, or None if a required column is missing."""
    normalized = [_normalize(name) for name in header]
    candidates: dict[str, list[int]] = {}
    for column in columns:
        for group in column.names:
            names = {_normalize(name) for name in group}
            found = [index for index, name in enumerate(normalized) if name in names]
            if found:
                candidates[column.role] = found
                break
        if column.required and column.role not in candidates:
            return None
    for role, found in candidates.items():
        if len(found) > 1:
            fix = f"Set data.{role}_column, or rename one." if role in ("video", "caption") else "Rename one."
            both = " and ".join(f"'{header[index]}'" for index in found)
            raise DataError(f"{where}: columns {both} could each be the {role}. {fix}")
    indices = {role: found[0] for role, found in candidates.items()}
    if "caption" in indices:
        _warn_of_unused_columns(header, columns, indices, where)
    return indices


def _warn_of_unused_columns(
    header: Sequence[str], columns: Sequence[Column], indices: dict[str, int], where: object
) -> None:
    used = {role: header[index] for role, index in indices.items()}
    unused = [name for index, name in enumerate(header) if index not in indices.values() and name.strip()]
    captions = [repr(name) for name in unused if _CAPTION_LIKE.fullmatch(_normalize(name))]
    if captions:
        warn_once(
            f"{where}: captions come from '{used['caption']}' (data.caption_column), not from {some_of(captions)}."
        )
    if START in columns and (times := [repr(name) for name in unused if _TIME_LIKE.fullmatch(_normalize(name))]):
        warn_once(f"{where}: {some_of(times)} is not read. A segment takes columns start and end, in seconds.")
    if "start" in used and "end" not in used:
        warn_once(f"{where} has '{used['start']}' but no 'end' column, so each segment lasts to its video's end.")
    if "timestamps" in unused and START in columns:
        warn_once(f"{where}: each caption stands for its whole video. data.queries=moment would read 'timestamps'.")
    for column in columns:
        # A column called `id` or `name` could hold anything, so the user should check the guess.
        is_guess = column.required and len(column.names) > 1
        if unused and is_guess and _normalize(used[column.role]) in ("id", "name"):
            warn_once(
                f"{where}: the {column.role} is taken from '{used[column.role]}', not from "
                f"{some_of(map(repr, unused))}. Set data.{column.role}_column to settle it."
            )


def _header_error(
    header: Sequence[str], columns: Sequence[Column], where: object, has_header_row: bool = True
) -> DataError:
    """The error for a table without the required columns. JSON and Parquet have fields instead of a header row."""
    wanted = " and ".join(f"'{column.names[0][0]}'" for column in columns if column.required)
    if not has_header_row:
        fields = f"Its fields are: {', '.join(header)[:200]}." if any(header) else "It is empty."
        return DataError(
            f"{where} has no fields named {wanted}. {fields} "
            "Rename them, or set data.video_column and data.caption_column."
        )
    seen = f"It starts with: {', '.join(header)[:200]}." if any(header) else "It is empty."
    return DataError(
        f"{where} has no header that names the columns {wanted}. {seen} "
        "Add a header, or set data.video_column and data.caption_column."
    )
