"""Reading the columns that matter from a table in any supported format. Every cell stays text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import logger, warn_once
from freezeframe.core.errors import DataError, first_line, some_of
from freezeframe.core.serialization import encoding_of, json_values
from freezeframe.datasets import spreadsheets
from freezeframe.datasets.catalogue import CHUNK, TextBuffer, strings
from freezeframe.store.parquet import open_parquet


@dataclass(frozen=True)
class Column:
    """A role, and the names that it goes by: groups of equally likely names, the likeliest first."""

    role: str
    names: tuple[tuple[str, ...], ...]
    required: bool = True

    @classmethod
    def called(cls, name: str, required: bool = True) -> Column:
        return cls(name, ((name,),), required)

    def named(self, name: str | None) -> Column:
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


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def match(header: Sequence[str], columns: Sequence[Column], where: object) -> dict[str, int] | None:
    """Each role's place in `header`, or None if a required one is missing."""
    plain = [_plain(name) for name in header]
    places: dict[str, list[int]] = {}
    for column in columns:
        for group in column.names:
            names = {_plain(name) for name in group}
            found = [place for place, name in enumerate(plain) if name in names]
            if found:
                places[column.role] = found
                break
        if column.required and column.role not in places:
            return None
    for role, found in places.items():
        if len(found) > 1:
            fix = f"Set data.{role}_column, or rename one." if role in ("video", "caption") else "Rename one."
            both = " and ".join(f"'{header[place]}'" for place in found)
            raise DataError(f"{where}: columns {both} could each be the {role}. {fix}")
    if "caption" in places:
        used = {found[0] for found in places.values()}
        others = [name for place, name in enumerate(header) if place not in used and name.strip()]
        _name_ignored(str(where), header[places["caption"][0]], *others)
        for column in columns:
            # `id` and `name` could be anything, so where there was a choice, it is said aloud.
            if others and column.required and len(column.names) > 1 and plain[places[column.role][0]] in ("id", "name"):
                warn_once(
                    f"{where}: the {column.role} is taken from '{header[places[column.role][0]]}', not from "
                    f"{some_of(map(repr, others))}. Set data.{column.role}_column to settle it."
                )
    return {role: found[0] for role, found in places.items()}


def _name_ignored(where: str, caption: str, *others: str) -> None:
    captions = [name for name in others if re.fullmatch(r"(caption|sentence|text|description|label)\d*", _plain(name))]
    if captions:
        warn_once(
            f"{where}: captions come from '{caption}' (data.caption_column), not from {some_of(map(repr, captions))}."
        )
    if any(re.fullmatch(r"start(time|s|sec|seconds|frame)?", _plain(name)) for name in others):
        warn_once(f"{where}: start and end times are not read, so each caption stands for its whole file.")


def missing(header: Sequence[str], columns: Sequence[Column], where: object, has_header_row: bool = True) -> DataError:
    """The error for a table in which `match` found no header. JSON and Parquet have named fields instead of one."""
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


TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
Table = Dict[str, pa.Array]

_HEADER_WITHIN = 50
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell one alone, which is no character.


def read_table(path: Path, columns: Sequence[Column], encoding: str | None = None, sheet: str | None = None) -> Table:
    """Role -> trimmed strings, with an empty one for an empty cell."""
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
        raise missing(header, columns, where, has_header_row=False)

    def flattened() -> Iterator[list[str]]:
        for number, record in enumerate(records, 1):
            cells = {role: record.get(header[place]) for role, place in places.items()}
            many = cells.get("caption")
            for caption in (many or [None]) if isinstance(many, list) else [many]:
                values = [caption if role == "caption" else cell for role, cell in cells.items()]
                if any(isinstance(value, (dict, list, bytes)) for value in values):
                    raise DataError(f"{where}, row {number}: expected text, found {str(values)[:200]}.")
                texts = [spreadsheets.as_text(value) for value in values]
                if broken := next(filter(_SURROGATE.search, texts), None):
                    raise DataError(
                        f"{where}, row {number}: {broken!r:.200} is not valid Unicode; it may be half an emoji."
                    )
                yield texts

    return _collect(flattened(), list(places))


def _records(content: Any, columns: Sequence[Column], path: Path) -> Any:
    """The rows in a JSON value: itself, the one list of rows that it holds, its columns, or its captions by video."""
    if not isinstance(content, dict):
        return content
    if all(isinstance(value, (list, dict)) for value in content.values()) and match(list(content), columns, path):
        # pandas writes each column as a mapping from its index.
        by_row = [value if isinstance(value, dict) else dict(enumerate(value)) for value in content.values()]
        if any(column.keys() != by_row[0].keys() for column in by_row):
            raise DataError(f"{path} holds columns of different lengths.")
        return [{name: column[row] for name, column in zip(content, by_row)} for row in by_row[0]]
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
        places = match(header, columns, path)
        if places is None:
            raise missing(header, columns, path, has_header_row=False)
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
    for name, numbered in spreadsheets.sheets(path, sheet):
        top = list(islice(numbered, _HEADER_WITHIN))
        first += [cells for _, cells in top if any(cells)][:1]
        if (table := _from_rows(chain(top, numbered), columns, path, delimited=False)) is not None:
            found[name] = table
    if len(found) > 1:
        raise DataError(f"{path} has captions on sheets {', '.join(found)}. Choose one with data.sheet.")
    if not found and first and len(first[0]) == 1 and match(re.split("[,;\t]", first[0][0]), columns, path):
        raise DataError(f"{path} has each row in one cell. Split them with Text to Columns, or give the original file.")
    if not found:
        raise missing(first[0] if first else [], columns, path)
    return next(iter(found.values()))


def _from_text(path: Path, columns: Sequence[Column], encoding: str) -> Table:
    # The right delimiter is the one under which a header appears.
    for delimiter in ",\t;|":
        table = _from_rows(spreadsheets.delimited(path, encoding, delimiter), columns, path)
        if table is not None:
            return table
    with path.open(encoding=encoding) as file:
        raise missing([file.readline(200).strip()], columns, path)


def _from_rows(
    numbered: Iterator[spreadsheets.Row], columns: Sequence[Column], path: Path, delimited: bool = True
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

    fix = "Put a caption that contains the delimiter in double quotes." if delimited else "Give each column a name."
    after_caption = places.get("caption", width) + 1

    def body() -> Iterator[Sequence[str]]:
        full = short = 0
        for line, cells in numbered:
            if len(cells) == width:
                full = line
            elif any(cell.strip() for cell in cells[width:]):
                raise DataError(f"{path}, line {line}: {len(cells)} cells under a header of {width}. {fix}")
            else:
                short = line if after_caption <= len(cells) < width and any(cells) else short
                cells = cells + [""] * (width - len(cells))
            # Joined files repeat their header, with any byte-order mark.
            if cells[width - 1] != header[width - 1] or [c.strip('\ufeff"') for c in cells[:width]] != header[:width]:
                yield pick(cells)
        if delimited and full and short:
            logger.warning(
                f"{path}: line {full} has more cells than line {short}, so a caption may have been cut. {fix}"
            )

    return _collect(body(), list(places))


def _collect(cells: Iterable[Sequence[str]], roles: list[str]) -> Table:
    """Moves rows into Arrow a chunk at a time: millions of Python strings would take gigabytes."""
    buffers, remaining = [TextBuffer() for _ in roles], iter(cells)
    while chunk := list(islice(remaining, CHUNK)):
        for buffer, column in zip(buffers, zip(*chunk)):
            buffer.extend(pc.utf8_trim_whitespace(strings(column)))
    return {role: buffer.finish() for role, buffer in zip(roles, buffers)}
