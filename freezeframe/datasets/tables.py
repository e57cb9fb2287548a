"""Reading the columns that matter from a table in any supported format. Every cell stays text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, Dict, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, first_line, some_of
from freezeframe.core.serialization import encoding_of, json_values
from freezeframe.datasets import spreadsheets
from freezeframe.datasets.catalogue import CHUNK_SIZE, strings
from freezeframe.store.parquet import open_parquet

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
# A column's role -> its cells.
Table = Dict[str, pa.Array]

_MAX_HEADER_ROW = 50
_CAPTION_LIKE = re.compile(r"(caption|sentence|text|description|label)\d*")
_START_TIME_LIKE = re.compile(r"start(time|s|sec|seconds|frame)?")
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
        ("image", "picture", "image_path"),
        ("video_id", "clip_id", "image_id"),
        ("id",),
    ),
)
CAPTION = Column("caption", (("caption", "captions"), ("sentence", "sentences", "text"), ("description",), ("name",)))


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

    def flat_rows() -> Iterator[list[str]]:
        for number, record in enumerate(records, 1):
            cells = {role: record.get(header[index]) for role, index in indices.items()}
            captions = cells.get("caption")
            if not isinstance(captions, list):
                captions = [captions]
            for caption in captions or [None]:
                values = [caption if role == "caption" else cell for role, cell in cells.items()]
                if any(isinstance(value, (dict, list, bytes)) for value in values):
                    raise DataError(f"{where}, row {number}: expected text, found {str(values)[:200]}.")
                texts = [spreadsheets.as_text(value) for value in values]
                if broken := next(filter(_SURROGATE.search, texts), None):
                    raise DataError(
                        f"{where}, row {number}: {broken!r:.200} is not valid Unicode; it may be half an emoji."
                    )
                yield texts

    return _collect(flat_rows(), {role: index for index, role in enumerate(indices)})


def _json_records(content: Any, columns: Sequence[Column], path: Path) -> Any:
    """The rows in a JSON value: itself, the one list of rows that it holds, its columns, or its captions by video."""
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
    by_video = all(isinstance(value, (str, list)) for value in content.values())
    if not lists and by_video and not any(_match_header(list(content), [column], path) for column in columns):
        return [{"video": video, "caption": captions} for video, captions in content.items()]
    return _with_file_names(lists[0], content.get("images")) if lists else [content]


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
    for name, rows in spreadsheets.sheets(path, sheet):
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


def _from_text(path: Path, columns: Sequence[Column], encoding: str) -> Table:
    # The right delimiter is the one under which a header appears.
    for delimiter in ",\t;|":
        table = _from_rows(spreadsheets.csv_rows(path, encoding, delimiter), columns, path)
        if table is not None:
            return table
    with path.open(encoding=encoding) as file:
        raise _header_error([file.readline(200).strip()], columns, path)


def _from_rows(
    rows: Iterator[spreadsheets.Row], columns: Sequence[Column], path: Path, delimited: bool = True
) -> Table | None:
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
    rows: Iterator[spreadsheets.Row], header: list[str], indices: dict[str, int], path: Path, delimited: bool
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
    # Each column's chunks are freed as soon as they are joined.
    return {role: strings(pa.chunked_array(chunks.pop(role), pa.large_string())) for role in indices}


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
    if any(_START_TIME_LIKE.fullmatch(_normalize(name)) for name in unused):
        warn_once(f"{where}: start and end times are not read, so each caption stands for its whole file.")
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
