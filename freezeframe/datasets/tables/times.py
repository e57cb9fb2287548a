"""Which columns hold times, and in which unit. A column that looks like times is read, or is an error."""

from __future__ import annotations

import json
import math
import re
from fractions import Fraction
from itertools import product
from typing import Any, Collection, Literal, Mapping, NamedTuple, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.clips import parse_time
from freezeframe.core.errors import DataError, did_you_mean, some_of
from freezeframe.datasets.catalogue import texts_of
from freezeframe.datasets.settings import Source
from freezeframe.datasets.tables.cells import Sheet, Table, collect, structure_in
from freezeframe.datasets.tables.columns import Column, normalize

Unit = Literal["seconds", "milliseconds", "frames"]
# A cell of `pairs` holds a start and an end, or a list of such pairs.
TIME_ROLES = ("start", "end", "duration", "pairs")

_UNITS: dict[Unit, str] = {
    "seconds": "s|secs?|seconds?",
    "milliseconds": "ms|msecs?|millis|milliseconds?",
    "frames": "frames?(?:idx|index|id|no|num|number)?",
}
_WORDS = {
    "start": "start|begin|onset|from|in",
    "end": "end|stop|finish|offset|to|out",
    "duration": "duration|dur|length|len",
    "pairs": "ts|time|timestamp|timecode|segment|span|window|interval|range|moment|frame",
}
_UNIT = "|".join(_UNITS.values())
# What may stand round those words in a name, without changing what the column is.
_FILLER = "clip|segment|seg|scene|shot|event|action|moment|relevant|gt|temporal|time|timestamp|timecode|ts|t|point|at"
_BEFORE = f"(?:{_FILLER}|(?P<before>(?!s(?!ec))(?:{_UNIT}))){{0,2}}?"  # A lone `s` is a unit only at the end.
_AFTER = f"s??(?:{_FILLER}|offset)?(?:(?:in)?(?P<after>{_UNIT}))?"
_NAMES = {role: re.compile(f"{_BEFORE}(?P<word>{words}){_AFTER}") for role, words in _WORDS.items()}
# These words have other meanings, so a column with such a name holds times only if its cells look like them.
_VAGUE_WORDS = ("from", "in", "to", "out", "offset", "onset")
# Names that are not read, but suggest a bound, or any time; or do so only where two columns have such names.
_BOUND_HINT = re.compile(r"\b(start|begin|onset|stop|finish|end)\b")
_TIME_HINT = re.compile(rf"^(t|ts|tc|times?|t[012])( ({_UNIT}))?$|time ?(stamp|code)")
_WEAK_HINT = re.compile(
    r"start|begin|onset|stop|finish|\bend|\b(from|to)\b|^(st|ed|secs?|ms|t|ts|times?)\b|^t(min|max)"
    r"|\b(s|e|st|ed|in|out|secs?|seconds?|ms|time|frame)$"
)
_CLOCK = r"\d+(?::\d\d){1,3}(?:[.,;]\d+)?"
_TIME = re.compile(
    rf"{_CLOCK}|-?(?:\d+(?:[.,]\d*)?|\.\d+) ?(?:ms|s|secs?|m|min|h)?|(?:\d+(?:\.\d+)?[hms]){{2,3}}", re.IGNORECASE
)
_BETWEEN = re.compile(r"\s*(?:-->|[-\u2013\u2014]|\bto\b)\s*")
_NOT_TIMES = re.compile(
    r"(size|shape|resolution|dims?|box|point|cent(er|re)|scores?|ids?|class(es)?|labels?|ratio|aspect|^hw|^wh)$"
    r"|upload|creat|modif|publish|recorded|\bdate|\butc|zone"
)
_LENGTH = re.compile(r"duration|length|runtime|^(dur|len)$")
_FPS = Column("fps", (("fps", "frame_rate", "video_fps", "avg_fps"),))
_FRAME_COUNT = Column("frame_count", (("num_frames", "n_frames", "frame_count", "total_frames", "nb_frames"),))
_VIDEO_SECONDS = Column("video_seconds", (("video_duration", "duration"),))
_FIX = "Name a start and an end, or one column of pairs, in data.time_columns, or set it to [] for whole videos."


class TimeOptions(NamedTuple):
    """`data.time_columns`, `data.time_unit` and `data.fps`."""

    columns: tuple[str, ...] | None = None
    unit: Unit | None = None
    fps: float | None = None

    @classmethod
    def of(cls, source: Source) -> TimeOptions:
        return cls(None if source.time_columns is None else tuple(source.time_columns), source.time_unit, source.fps)


class TimeColumn(NamedTuple):
    name: str
    place: int  # In the header.
    role: str
    unit: Unit | None = None  # If its name says so.
    word: str = ""  # The part of its name that gives the role.


def find_times(sheet: Sheet, taken: Collection[int], options: TimeOptions, where: object) -> list[TimeColumn]:
    """The columns that give each row's segment, of those that no other role has `taken`."""
    if options.columns is not None:
        return _named(sheet, options.columns, where)
    free = [index for index in range(len(sheet.header)) if index not in taken]
    named = [column for index in free if (column := _parse_name(sheet.header[index], index))]
    known = [column for column in named if _fits_name(column, sheet.sample(column.place))]
    # Some tables give their times twice. Seconds are the most direct, and frames the least.
    for units in ((None, "seconds"), (None, "seconds", "milliseconds"), (None, *_UNITS)):
        if chosen := _segment_among([column for column in known if column.unit in units], where):
            return chosen
    # A duration alone is the whole video's.
    suspects = {column.place for column in known if column.role != "duration"}
    suspects.update(_looking_like_times(sheet, free))
    if suspects:
        names = some_of(repr(sheet.header[index]) for index in sorted(suspects))
        raise DataError(f"{where}: {names} looks like times, but gives no start and end that can be read. {_FIX}")
    # Columns that are empty in the first rows may have times further down.
    return _segment_among([column for column in named if not sheet.sample(column.place)], where)


def helper_columns(header: Sequence[str], times: Sequence[TimeColumn]) -> dict[str, int]:
    """The columns that help to tell frames from seconds, by their roles."""
    if not times or not _FPS.find(header):
        return {}
    found = {column.role: column.find(header) for column in (_FPS, _FRAME_COUNT, _VIDEO_SECONDS)}
    used = [column.place for column in times]
    return {role: places[0] for role, places in found.items() if places and places[0] not in used}


def _parse_name(name: str, place: int = 0) -> TimeColumn | None:
    for role, pattern in _NAMES.items():
        if found := pattern.fullmatch(normalize(name)):
            # The `s` of `timestamps` makes a plural, and only that of `start_s` is a unit.
            after = None if found["after"] == "s" and not _words(name).endswith(" s") else found["after"]
            said = after or found["before"] or found["word"]
            unit = next((unit for unit in _UNITS if re.fullmatch(_UNITS[unit], said)), None)
            return TimeColumn(name, place, role, unit, found["word"])
    return None


def _fits_name(column: TimeColumn, sample: Sequence[str]) -> bool:
    """Whether its cells bear out a name that could mean something else."""
    if column.role == "pairs" and not any(map(_holds_pairs, sample)):
        return False
    if column.word in ("range", "segment") and all(re.fullmatch(r"\d+-\d+", cell) for cell in sample):
        return False  # They may as well be ages or ids, so the user has to say.
    return column.word not in _VAGUE_WORDS or any(map(_holds_times, sample))


def _segment_among(known: Sequence[TimeColumn], where: object) -> list[TimeColumn]:
    starts, ends, durations, pairs = ([column for column in known if column.role == role] for role in TIME_ROLES)
    if durations and not starts and len(ends) == 1 and normalize(ends[0].name).startswith("offset"):
        starts, ends = [ends[0]._replace(role="start")], []  # Beside a duration, an offset is where it starts.
    lasts = ends or durations
    both = zip(starts, lasts) if len(starts) == len(lasts) else product(starts, lasts)
    choices = [list(pair) for pair in both] + [[column] for column in pairs]
    if len(choices) > 1:
        names = " or ".join(f"[{','.join(column.name for column in choice)}]" for choice in choices[:4])
        raise DataError(f"{where} has several sets of times. Set data.time_columns to {names}.")
    return choices[0] if choices else []


def _named(sheet: Sheet, names: Sequence[str], where: object) -> list[TimeColumn]:
    chosen: list[TimeColumn] = []
    for name in names:
        places = Column.called(name).find(sheet.header)
        if not places:
            raise DataError(f"{where} has no column '{name}' (data.time_columns). {did_you_mean(name, sheet.header)}")
        # A name of the user's own, such as `cue_ms`, still ends in its unit.
        last_word = _words(name).rpartition(" ")[2]
        said = _parse_name(name) or _parse_name(f"start {last_word}") or TimeColumn(name, 0, "start")
        if chosen:
            role = "duration" if said.role == "duration" or _LENGTH.search(_words(name)) else "end"
        elif len(names) == 2:
            role = "start"
        elif any(map(_holds_pairs, sheet.sample(places[0]))):
            role = "pairs"
        else:
            role = "start" if said.role == "pairs" else said.role
        chosen.append(TimeColumn(sheet.header[places[0]], places[0], role, said.unit))
    return chosen


def _words(name: str) -> str:
    """`clipStart_ms` as `clip start ms`."""
    return re.sub(r"[\W_]+|(?<=[a-z])(?=[A-Z])", " ", name).lower().strip()


def _looking_like_times(sheet: Sheet, places: Sequence[int]) -> list[int]:
    suspects, weak = [], []
    has_dates = "date" in map(_words, sheet.header)
    for place in places:
        words = _words(sheet.header[place])
        if _LENGTH.search(words) or _NOT_TIMES.search(words) or not (sample := sheet.sample(place)):
            continue
        if has_dates and words == "time":  # It is the time of day.
            continue
        times = [cell for cell in sample if _holds_times(cell)]
        within_a_video = [cell for cell in times if not re.match(r"\d{10}", cell)]  # The others count from 1970.
        are_flags = set(times) <= {"0", "1"}
        name = _parse_name(sheet.header[place])
        if (
            (not are_flags and _BOUND_HINT.search(words))
            or (within_a_video and _TIME_HINT.search(words))
            or (name and name.role == "pairs" and any(not _is_time(cell) for cell in times))
            or all(re.fullmatch(_CLOCK, cell) or _holds_rising_pairs(cell) for cell in sample)
            or any(_nests_times(structure_in(cell)) for cell in sample)
        ):
            suspects.append(place)
        elif within_a_video and not are_flags and _WEAK_HINT.search(words):
            weak.append(place)
    return suspects + (weak if len(weak) > 1 else [])


def _nests_times(value: Any) -> bool:
    """Whether an object has a segment at any depth. A start of zero alone is what ffprobe says of any file."""
    if isinstance(value, list):
        return any(map(_nests_times, value))
    if not isinstance(value, dict):
        return False
    roles = {said.role: value[key] for key in value if (said := _parse_name(key))}
    start, pairs = roles.get("start"), roles.get("pairs")
    if isinstance(start, str) and _is_time(start) and ("end" in roles or ("duration" in roles and start.strip("0."))):
        return True
    return (isinstance(pairs, list) and _holds_pairs(json.dumps(pairs))) or any(map(_nests_times, value.values()))


def _holds_times(cell: str) -> bool:
    """One time, or several in any arrangement."""
    parts = [part for part in re.split(r"[\s;\[\]()'\"]+|,|\.\.", cell) if part]
    return _is_time(cell) or _holds_pairs(cell) or (bool(parts) and all(map(_is_time, parts)))


def _is_time(text: str) -> bool:
    return bool(_TIME.fullmatch(text))


def _holds_pairs(cell: str) -> bool:
    pairs = pairs_in(cell)
    return any(_is_time(start) and _is_time(end) for start, end in (pairs[0] if pairs else ()))


def _holds_rising_pairs(cell: str) -> bool:
    """Without a name to go by, `12-34` may as well be an id, so only lists and clock times count."""
    pairs = pairs_in(cell)
    if not pairs or not pairs[0] or not (":" in cell or structure_in(cell)):
        return False
    try:
        return all((parse_time(start) or 0) < (parse_time(end) or 0) for start, end in pairs[0])
    except DataError:
        return False


def pairs_in(cell: str) -> tuple[list[tuple[str, str]], bool] | None:
    """The starts and ends in `[1, 2]`, `0:01-0:02` or a list of such, and whether it is a list. None for other text."""
    value = structure_in(cell)
    if (pair := _pair(cell if value is None else value)) is not None:
        return [pair], False
    pairs = [_pair(item) for item in value] if isinstance(value, list) else [None]
    return None if None in pairs else ([pair for pair in pairs if pair], True)


def _pair(value: Any) -> tuple[str, str] | None:
    if isinstance(value, dict):
        parsed = {name: _parse_name(name) for name in value}
        in_seconds = {
            said.role: value[name] for name, said in parsed.items() if said and said.unit in (None, "seconds")
        }
        value = [in_seconds.get("start"), in_seconds.get("end")]
    elif isinstance(value, str):
        value = _BETWEEN.split(value.strip("[]() "))
    is_pair = len(value) == 2 and all(isinstance(time, str) and not _BETWEEN.search(time, 1) for time in value)
    return (value[0], value[1]) if is_pair else None


def in_seconds(table: Table, times: Sequence[TimeColumn], options: TimeOptions, where: object) -> Table:
    """Leaves `start` and `end`, as `parse_time` reads them, in place of all that has to do with times."""
    units = _units(table, times, options, where)
    helpers = (_FPS.role, _FRAME_COUNT.role, _VIDEO_SECONDS.role)
    result = {role: column for role, column in table.items() if role not in (*helpers, "duration")}
    if set(units.values()) <= {"seconds"} and "duration" not in units:
        return result
    if "frames" in units.values() and options.fps is None and "fps" not in table:
        raise DataError(f"{where} has times in frames, but no column 'fps'. Add one, or set data.fps.")
    roles = [role for role in ("video", "fps", *units) if role in table]

    def segment(cells: Sequence[str]) -> list[str]:
        row = dict(zip(roles, cells))
        try:
            seconds = {
                role: _seconds(row[role], unit, options.fps or row.get("fps", "")) for role, unit in units.items()
            }
        except DataError as error:
            raise DataError(f"{where}, in a row of {row.get('video', 'it')[:80]!r}: {error}") from None
        start, end, duration = (seconds.get(role) for role in ("start", "end", "duration"))
        end = end if duration is None else (start or 0) + duration
        return ["" if time is None else f"{time:.3f}" for time in (start, end)]

    segments = map(segment, zip(*(texts_of(table[role]) for role in roles)))
    return {**result, **collect(segments, {"start": 0, "end": 1})}


def _units(table: Table, times: Sequence[TimeColumn], options: TimeOptions, where: object) -> dict[str, Unit]:
    """The unit of `start`, and of `end` or `duration`."""
    stated = {column.unit for column in times if column.unit}
    unit = options.unit
    if unit is None and (silent := [column.name for column in times if not column.unit]):
        if stated - {"seconds"}:
            raise DataError(f"{where}: '{silent[0]}' has no unit, and is beside {stated.pop()}. Set data.time_unit.")
        has_rate = any(map(len, table.values())) and ("fps" in table or options.fps is not None)
        unit = _frames_or_seconds(table, options, where) if has_rate and not stated else None
    units: dict[str, Unit] = {}
    for column in times:
        for role in ("start", "end") if column.role == "pairs" else (column.role,):
            units[role] = column.unit or unit or "seconds"
    return units


def _frames_or_seconds(table: Table, options: TimeOptions, where: object) -> Unit:
    """For times beside a frame rate. Whole numbers could be either, and only the videos' lengths can tell."""
    if options.fps is not None:  # It has no other use.
        return "frames"
    roles = [role for role in (*TIME_ROLES, "fps", _FRAME_COUNT.role, _VIDEO_SECONDS.role) if role in table]
    latest, spans, lengths, rates = [], [], [], []
    for cells in zip(*(texts_of(table[role]) for role in roles)):
        row = dict(zip(roles, cells))
        texts = [row[role] for role in TIME_ROLES if row.get(role)]
        if not all(re.fullmatch(r"\d+([.,]0*)?", text) for text in texts):
            return "seconds"
        times = [float(text.replace(",", ".")) for text in texts]
        if times and _video_seconds(row) > 0 and _number(row["fps"]) > 0:
            latest.append(max(times))
            spans.append(times[-1] if "duration" in row else max(times) - min(times))
            lengths.append(_video_seconds(row))
            rates.append(_number(row["fps"]))
    if lengths:
        allowed = 1 + 1.1 * np.array(lengths)  # Annotations often end a little after their video.
        fit_as_seconds = (latest <= allowed).all()
        if np.allclose(spans, lengths, rtol=0, atol=1):  # The lengths are the segments' own.
            return "seconds"
        # As frames, times that reach into a video's second half would all lie in its first instants.
        if fit_as_seconds and (np.divide(latest, lengths) > 0.5).any():
            return "seconds"
        if not fit_as_seconds and (np.divide(latest, rates) <= allowed).all():
            return "frames"
    raise DataError(f"{where}: its times are whole numbers beside 'fps'. Set data.time_unit to frames or seconds.")


def _video_seconds(row: Mapping[str, str]) -> float:
    """NaN if the row does not say."""
    if _FRAME_COUNT.role in row:
        return _number(row[_FRAME_COUNT.role]) / (_number(row["fps"]) or math.nan)
    return _number(row.get(_VIDEO_SECONDS.role, ""))


def _number(text: str) -> float:
    """From `29.97`, `29,97` or `30000/1001`; NaN from anything else, such as `1,000`, which could be either."""
    if not re.fullmatch(r"\d{1,15}(\.\d{0,20}|,\d\d?|/[1-9]\d{0,9}|(\.\d{1,20})?[eE][+-]?\d\d?)?", text):
        return math.nan
    return float(Fraction(text.replace(",", ".")))


def _seconds(text: str, unit: Unit, fps: str | float) -> float | None:
    if unit == "seconds" or not text:
        return parse_time(text)
    per_second = 1000.0
    if unit == "frames":
        per_second = _number(fps) if isinstance(fps, str) else fps
        if not per_second > 0:
            raise DataError(f"{fps!r:.50} is not a frame rate. Correct it, or set data.fps.")
    count = re.sub(rf"\s|({_UNITS[unit]})$", "", text)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", count):
        raise DataError(f"{text!r} is not a time in {unit}: it could have thousands or decimals. Write only digits.")
    seconds = _number(count) / per_second
    if not seconds <= limits.SEGMENT_SECONDS:
        raise DataError(
            f"{text[:50]!r} is not a time in {unit}. Write a plain number, for {limits.SEGMENT_SECONDS:,} s at most."
        )
    return seconds
