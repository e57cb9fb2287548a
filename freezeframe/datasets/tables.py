"""Reading the columns that matter from a table in any supported format. Every cell stays text."""

from __future__ import annotations

from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.errors import DataError, first_line
from freezeframe.core.user_text import encoding_of, json_values
from freezeframe.datasets import rows
from freezeframe.datasets.columns import Column, match, missing
from freezeframe.datasets.texts import CHUNK, TextBuffer, strings

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
Table = Dict[str, pa.Array]

_HEADER_WITHIN = 50


def read_table(path: Path, columns: Sequence[Column], encoding: str | None = None, sheet: str | None = None) -> Table:
    """Role -> trimmed strings, with an empty one for an empty cell."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _from_parquet(path, columns)
        if suffix == ".xlsx":
            return _from_workbook(path, columns, sheet)
        if suffix in (".json", ".jsonl", ".ndjson"):
            return from_records(_records(read_json(path, encoding), columns, path), columns, path)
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
    places = match(header, columns, where)
    if places is None:
        raise missing(header, columns, where)

    def flattened() -> Iterator[list[str]]:
        for number, record in enumerate(records, 1):
            cells = {role: record.get(header[place]) for role, place in places.items()}
            many = cells.get("caption")
            for caption in (many or [None]) if isinstance(many, list) else [many]:
                values = [caption if role == "caption" else cell for role, cell in cells.items()]
                if any(isinstance(value, (dict, list, bytes)) for value in values):
                    raise DataError(f"{where}, row {number}: expected text, found {str(values)[:200]}.")
                yield [rows.as_text(value) for value in values]

    return _collect(flattened(), list(places))


def _records(content: Any, columns: Sequence[Column], path: Path) -> Any:
    """The rows in a JSON value: itself, the one list of rows that it holds, or its captions by video."""
    if not isinstance(content, dict):
        return content
    lists = [
        value
        for value in content.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if match(list(value[0]), columns, path)
    ]
    if len(lists) > 1:
        raise DataError(f"{path} holds several lists of captions. Save the one you mean by itself.")
    by_video = all(isinstance(value, (str, list)) for value in content.values())
    if not lists and by_video and not any(match(list(content), [column], path) for column in columns):
        return [{"video": video, "caption": captions} for video, captions in content.items()]
    return lists[0] if lists else [content]


def _from_parquet(path: Path, columns: Sequence[Column]) -> Table:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(path)
        header = file.schema_arrow.names
        places = match(header, columns, path)
        if places is None:
            raise missing(header, columns, path)
        table = file.read([header[place] for place in places.values()])
        table.validate(full=True)  # Parquet's reader takes any bytes for text.
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({first_line(error)}).") from None
    if not all(pa.types.is_string(kind) or pa.types.is_large_string(kind) for kind in table.schema.types):
        return from_records(table.to_pylist(), columns, path)
    return {
        role: pc.utf8_trim_whitespace(strings(table[header[place]]).fill_null("")) for role, place in places.items()
    }


def _from_workbook(path: Path, columns: Sequence[Column], sheet: str | None) -> Table:
    found, first = {}, []
    for name, numbered in rows.sheets(path, sheet):
        top = list(islice(numbered, _HEADER_WITHIN))
        first += [cells for _, cells in top if any(cells)][:1]
        if (table := _from_rows(chain(top, numbered), columns, path, ragged=True)) is not None:
            found[name] = table
    if len(found) > 1:
        raise DataError(f"{path} has captions on sheets {', '.join(found)}. Choose one with data.sheet.")
    if not found:
        raise missing(first[0] if first else [], columns, path)
    return next(iter(found.values()))


def _from_text(path: Path, columns: Sequence[Column], encoding: str) -> Table:
    # The right delimiter is the one under which a header appears.
    for delimiter in ",\t;|":
        table = _from_rows(rows.delimited(path, encoding, delimiter), columns, path)
        if table is not None:
            return table
    with path.open(encoding=encoding) as file:
        raise missing([file.readline(200).strip()], columns, path)


def _from_rows(
    numbered: Iterator[rows.Row], columns: Sequence[Column], path: Path, ragged: bool = False
) -> Table | None:
    """None if no header comes in the first rows."""
    start = islice(numbered, _HEADER_WITHIN)
    while True:
        try:
            _, header = next(start)
        except (StopIteration, DataError):  # Under a wrong delimiter, quotes make no sense.
            return None
        places = match(header, columns, path)
        if places is not None:
            break
    wanted = list(places.values())
    width = max(place for place, name in enumerate(header) if name.strip()) + 1

    # Tuples of text, unlike lists, are soon left alone by the garbage collector. The repeat makes one of one, too.
    pick = itemgetter(*wanted, wanted[0])

    def body() -> Iterator[Sequence[str]]:
        for line, cells in numbered:
            if len(cells) != width:
                if not ragged and any(cell.strip() for cell in cells[width:]):
                    raise DataError(
                        f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                        "Put a caption that contains the delimiter in double quotes."
                    )
                cells = cells + [""] * (width - len(cells))
            # Joined files repeat their header.
            if cells[wanted[0]] != header[wanted[0]] or cells[:width] != header[:width]:
                yield pick(cells)

    return _collect(body(), list(places))


def _collect(cells: Iterable[Sequence[str]], roles: list[str]) -> Table:
    """Moves rows into Arrow a chunk at a time: millions of Python strings would take gigabytes."""
    buffers, remaining = [TextBuffer() for _ in roles], iter(cells)
    while chunk := list(islice(remaining, CHUNK)):
        for buffer, column in zip(buffers, zip(*chunk)):
            buffer.extend(pc.utf8_trim_whitespace(strings(column)))
    return {role: buffer.finish() for role, buffer in zip(roles, buffers)}
