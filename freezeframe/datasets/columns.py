"""Finding the columns of a table that play a role, whatever they are called."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

from freezeframe.core.console import warn_once
from freezeframe.core.errors import DataError, some_of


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
