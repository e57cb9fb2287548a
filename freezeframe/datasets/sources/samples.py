"""WebDataset's samples: which files of a shard belong together, and which of them are the clip and its captions.

A file's name is its sample's id and then its field: `7.rgb.mp4` is the field `rgb.mp4` of the sample `7`.
"""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from freezeframe.core import limits
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.tars import Entry
from freezeframe.media.frames import MEDIA_SUFFIXES, VIDEO_SUFFIXES

NO_CAPTION = "no caption"
_TEXT_SUFFIXES = (".txt", ".json")
_CAPTION_KEYS = ("caption", "captions", "text", "txt")
_CAPTION_FIELD = re.compile(r"(captions?|text|txt)?[._-]?\d*\.txt", re.IGNORECASE)
_NO_CAPTION_FIELD = re.compile(
    r"(.*[._-])?(url|uri|link|id|key|path|source|license|md5|sha\d*|hash)\.txt", re.IGNORECASE
)
_LANGUAGE = re.compile(r"[a-z]{2,3}([-_].+)?")
_URL = re.compile(r"\w+://\S+")
_MAIN_FIELDS = ("", "video", "rgb", "color", "colour", "frames", "frame", "image")
_AUXILIARY_FIELD = re.compile(
    r"(^|[._-])(depth|disparity|masks?|flow|seg|segmentation|normals?|thumb|thumbnail|preview|poster|audio)[\d._*-]",
    re.IGNORECASE,
)
# Files that describe a whole shard. WebDataset keeps names like `__meta__` for them.
_NO_SAMPLE = re.compile(r"(.*/)?(readme|licen[cs]e|copying|notice|changelog|classes|labels|meta(data)?|__.*__(/.*)?)")
_FRAME_NUMBERS = (re.compile(r"((?:.*\.)?)(\d{1,18})(\..*)"), re.compile(r"(.*\D)(\d{1,18})(\D*\.\w+)"))
_CLIP_KEY = re.compile(r"(?:.*/)?(\d+)_(\d+)")  # video2dataset's `{key}_{clip}`.
_CLIP_DIGITS = 5  # It writes a clip's number with so many, and a key with at least as many.
_MAX_LITERAL_CHARACTERS = 10 * limits.CAPTION_CHARACTERS


class Fields(NamedTuple):
    """What `data.video_column`, `data.caption_column` and `data.group_column` name."""

    video: str | None = None
    caption: str | None = None
    group: str | None = None
    needs_captions: bool = True


class Record(NamedTuple):
    """What is needed of a sample's JSON, which may be large."""

    captions: Sequence[str] = ()
    group: str = ""
    url: str = ""
    is_clip: bool = False
    has_subtitles: bool = False
    has_failed: bool = False  # video2dataset also writes a sample for a video that it could not download.


@dataclass
class File:
    entry: Entry
    place: int  # Among the shard's files.
    text: str = ""
    record: Record | None = None
    fault: str = ""  # Why its text cannot be read.
    sample: str = ""

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def field(self) -> str:
        return self.name[len(self.sample) + 1 :]

    @property
    def is_media(self) -> bool:
        return self.name.lower().endswith(MEDIA_SUFFIXES)

    @property
    def is_video(self) -> bool:
        return self.name.lower().endswith(VIDEO_SUFFIXES)

    @property
    def may_caption(self) -> bool:
        if self.record is not None:
            return bool(self.record.captions)
        return not self.is_media and not _NO_CAPTION_FIELD.fullmatch(self.name.rpartition("/")[2].partition(".")[2])


class Clip(NamedTuple):
    sample: str
    entries: Sequence[Entry]  # One file, or frames in their order.
    frames: str  # The field of its frames, with `*` for the number; empty for one file.
    captions: Sequence[str]
    group: str
    source: str  # For a clip that video2dataset cut, a hash of its video's address, unless it has a group of its own.


class Samples:
    """The clips of one shard, and the samples that it loses."""

    def __init__(self, where: Path, fields: Fields) -> None:
        self._where = where
        self._fields = fields
        self._files: list[File] = []
        self._lost: dict[str, list[str]] = {}  # Samples, by what they have or lack.

    def add(self, entry: Entry, read: Callable[[], bytes]) -> None:
        """`read` is called only for text."""
        name = entry.name.rpartition("/")[2].lower()
        if name.startswith(".") or not name.endswith((*MEDIA_SUFFIXES, *_TEXT_SUFFIXES)):  # macOS adds hidden files.
            return
        file = File(entry, len(self._files))
        self._files.append(file)
        if file.is_media:
            return
        kind = name[name.rindex(".") :]
        if entry.size > limits.SAMPLE_TEXT_BYTES:
            file.fault = f"a {kind} file past the limit of {limits.SAMPLE_TEXT_BYTES >> 20} MiB"
            return
        try:
            text = read().decode("utf-8-sig")
            if kind == ".json":
                file.record = _record_of(json.loads(text), self._fields)
            else:
                "".join(captions_in_text(text.strip(), False)).encode()  # An escape may give half an emoji.
                file.text = text.strip()
        except OSError as error:
            file.fault = f"a {kind} file that cannot be read ({error.strerror})"
        except UnicodeError:
            file.fault = f"a {kind} file that is not valid UTF-8"
        except (ValueError, RecursionError):
            file.fault = "a .json file that is not valid JSON"
        if "\0" in file.text:
            file.text, file.fault = "", "a .txt file that is damaged, or is not UTF-8"

    @property
    def has_groups(self) -> bool:
        """Whether any sample's JSON gives one."""
        return any(file.record is not None and file.record.group for file in self._files)

    def faults(self) -> list[str]:
        """After `clips`, a clause for each way in which samples were lost."""
        return [f"{len(names):,} sample(s) have {what}: {some_of(names)}" for what, names in self._lost.items()]

    def clips(self) -> list[Clip]:
        _assign_ids(self._files)
        runs = [_without_copies(list(run)) for _, run in groupby(self._files, key=lambda file: file.sample)]
        repeated = _repeated_names(file for run in runs for file in run)
        samples = _group(runs, is_joined=bool(repeated))
        if not self._fields.needs_captions:
            return self._uncaptioned_clips(samples)
        has_usual_captions = any(self._usual_captions(sample) for sample in samples)
        with_video = {_key_of(file.name) for file in self._files if file.is_video and not _is_auxiliary(file.field)}
        general = _general_records(samples)
        found = []
        for sample in samples:
            name = sample[0].sample
            media = [file for file in sample if file.is_media]
            record = _joined_record(sample, general.get(_key_of(name)))
            captions = self._usual_captions(sample) or (() if has_usual_captions else self._other_captions(sample))
            fault = next((file.fault for file in sample if file.fault), "")
            if not media:
                is_sample = not (record.has_failed or name in general or _NO_SAMPLE.fullmatch(name.lower()))
                if captions and is_sample:
                    self._lose(name, "a caption but no video or picture")
            elif not captions:
                is_extra = all(not file.is_video or _is_auxiliary(file.field) for file in media)
                if len(sample) > len(media) or not is_extra or _key_of(name) not in with_video or repeated:
                    self._lose(name, fault or NO_CAPTION)
            elif fault and self._fields.group and not record.group:
                self._lose(name, fault)  # Without its group, it could be held out from the rest of that.
            else:
                frames, files = self._choose_media(name, media)
                entries = [file.entry for file in files]
                clip = Clip(name, entries, frames, captions, *_origin(name, record))
                found.append((_rank(files[0], media), clip))
        return [clip for _, clip in sorted(found, key=lambda pair: pair[0])]

    def _uncaptioned_clips(self, samples: Sequence[Sequence[File]]) -> list[Clip]:
        """Every sample's clip, with no captions. In a plain archive, `a.1.mp4` and `a.2.mp4` are two of them."""
        clips = []
        for sample in samples:
            name, media = sample[0].sample, [file for file in sample if file.is_media]
            videos = [file for file in media if file.is_video and not _is_auxiliary(file.field)]
            if videos and len(media) == len(sample) and not self._fields.video:
                choices = [("", [video]) for video in videos]
            else:
                choices = [self._choose_media(name, media)] if media else []
            clips += [Clip(name, [file.entry for file in files], frames, (), "", "") for frames, files in choices]
        return clips

    def _lose(self, sample: str, what: str) -> None:
        self._lost.setdefault(what, []).append(sample)

    def _usual_captions(self, sample: Sequence[File]) -> list[str]:
        """Those that `data.caption_column` names, or else from a `.txt` under a usual name, or else from the JSON."""
        record = _joined_record(sample)
        wanted = self._fields.caption
        texts = [file for file in sample if file.text]
        if wanted:
            named = [file for file in texts if wanted in (file.field, file.field[: -len(".txt")])]
            subtitles = (_subtitles(_literal(file.text), wanted) for file in texts)
            return [*record.captions] or _captions_in(named, record) or next(filter(None, subtitles), [])
        usual = [file for file in texts if _CAPTION_FIELD.fullmatch(file.field)]
        plain = [file for file in texts if file.field.lower() == "txt" and not _URL.fullmatch(file.text)]
        return _captions_in(plain, record) or _captions_in(_own_texts(usual, sample), record) or [*record.captions]

    def _other_captions(self, sample: Sequence[File]) -> list[str]:
        """From the only `.txt` that could be a caption, such as `7.en.txt`."""
        if self._fields.caption:
            return []
        texts = [file for file in sample if file.text and file.may_caption and not _URL.fullmatch(file.text)]
        texts = _own_texts(texts, sample)
        if len(texts) > 1 and any(file.is_media for file in sample):
            raise self._ambiguity(sample[0].sample, [file.field for file in texts], "caption")
        return _captions_in(texts, _joined_record(sample))

    def _choose_media(self, sample: str, media: Sequence[File]) -> tuple[str, list[File]]:
        """The field of its frames if it has such, and its files. A video comes before frames and pictures."""
        choices = _media_by_field(media)
        wanted = self._fields.video
        if wanted:
            fields = [field for field in choices if wanted in (field, _field_name(field))]
            if not fields:
                raise DataError(
                    f"{self._where}: the sample {sample} has no '{wanted}' (data.video_column), "
                    f"only {some_of(choices)}."
                )
        else:
            fields = [field for field in choices if not _is_auxiliary(field)] or list(choices)
        fields = [field for field in fields if choices[field][0].is_video] or fields
        fields = [field for field in fields if len(choices[field]) > 1] or fields
        main = (field for name in _MAIN_FIELDS for field in fields if _field_name(field).lower() == name)
        field = next(main, None)
        if field is None and len(set(map(_without_suffix, fields))) > 1:
            raise self._ambiguity(sample, fields, "video")
        field = field or fields[0]
        return (field if len(choices[field]) > 1 else ""), choices[field]

    def _ambiguity(self, sample: str, fields: Sequence[str], role: str) -> DataError:
        return DataError(
            f"{self._where}: in the sample {sample}, {some_of(fields)} could each be the {role}. "
            f"Choose one, as with data.{role}_column={fields[0]}."
        )


def pairs_caption(names: Sequence[str]) -> bool:
    """Whether any of these files is text that goes with a video or a picture."""
    media = {_key_of(name) for name in names if name.lower().endswith(MEDIA_SUFFIXES)}
    return any(_key_of(name) in media for name in names if name.lower().endswith(_TEXT_SUFFIXES))


def _key_of(name: str) -> str:
    """Up to the first dot of the file's own name, which is WebDataset's rule."""
    dot = name.find(".", name.rfind("/") + 1)
    return name if dot < 0 else name[:dot]


def _prefixes(name: str) -> Iterator[str]:
    """`a.b.mp4` gives `a.b` and `a`."""
    start = name.rfind("/") + 1
    while (dot := name.rfind(".", start)) > 0:
        name = name[:dot]
        yield name


def _assign_ids(files: Sequence[File]) -> None:
    """Ids may have dots too. So an id is the longest start of a name that a clip and a caption share."""
    of_media = {prefix for file in files if file.is_media for prefix in _prefixes(file.name)}
    shared = {prefix for file in files if file.may_caption for prefix in _prefixes(file.name) if prefix in of_media}
    for file in files:
        file.sample = next((prefix for prefix in _prefixes(file.name) if prefix in shared), _key_of(file.name))


def _own_texts(texts: Sequence[File], sample: Sequence[File]) -> list[File]:
    """`a_1.5.txt` is not the caption of `a_1.0.mp4`, although both are left over from samples of `a_1`."""
    media = [file for file in sample if file.is_media]
    is_numbered = bool(media) and all(file.field[0].isdigit() and "." in file.field for file in media)
    return [file for file in texts if not (is_numbered and file.field[0].isdigit())]


def _without_copies(run: list[File]) -> list[File]:
    """Some versions of video2dataset write a sample's text twice: with its video, and with its audio."""
    repeated = _repeated_names(run)
    if not repeated or any(file.is_media and file.name in repeated for file in run):
        return run
    return list({(file.name, file.text, str(file.record)): file for file in run}.values())


def _repeated_names(files: Iterable[File]) -> set[str]:
    return {name for name, count in Counter(file.name for file in files).items() if count > 1}


def _group(runs: Sequence[list[File]], is_joined: bool) -> list[list[File]]:
    """A sample is a run of files with one id. Where ids are unique, as tar may pack a folder, any order will do."""
    if is_joined or all(map(_is_whole, runs)):
        return [sample for run in runs for sample in _split_at_repeats(run)]
    by_id: dict[str, list[File]] = {}
    for run in runs:
        by_id.setdefault(run[0].sample, []).extend(run)
    return list(by_id.values())


def _is_whole(run: Sequence[File]) -> bool:
    return any(file.is_media for file in run) and any(file.may_caption for file in run)


def _split_at_repeats(run: Sequence[File]) -> list[list[File]]:
    """One shard may end with the id that the next begins with. If the two differ in their files, none is paired."""
    pieces: list[dict[str, File]] = [{}]
    for file in run:
        if file.name in pieces[-1]:
            pieces.append({})
        pieces[-1][file.name] = file
    kinds = [{name for name, file in piece.items() if file.is_video or not file.is_media} for piece in pieces]
    if all(kind == kinds[0] for kind in kinds) and all(_is_whole(list(piece.values())) for piece in pieces):
        return [list(piece.values()) for piece in pieces]
    return [list(run)] if len(pieces) == 1 else [[file] for file in run]


def _general_records(samples: Sequence[Sequence[File]]) -> dict[str, Record]:
    """That of `7.json`, where the samples are `7.left` and `7.right`."""
    with_media = {sample[0].sample for sample in samples if any(file.is_media for file in sample)}
    keys = set(map(_key_of, with_media)) - with_media
    return {sample[0].sample: _joined_record(sample) for sample in samples if sample[0].sample in keys}


def _rank(chosen: File, media: Sequence[File]) -> tuple[bool, int]:
    """Pictures come first, and a video takes the place of its thumbnail. A run resumes only if this order stays."""
    stem = _without_suffix(chosen.name)
    picture = next((file for file in media if not file.is_video and _without_suffix(file.name) == stem), None)
    return picture is None, (picture or chosen).place


def _without_suffix(name: str) -> str:
    return name.rpartition(".")[0]


def _field_name(field: str) -> str:
    """`rgb.mp4` and `rgb.*.jpg` give `rgb`."""
    return _without_suffix(field).replace("*", "").strip("._-")


def _is_auxiliary(field: str) -> bool:
    return bool(_AUXILIARY_FIELD.search(field))


def _media_by_field(media: Sequence[File]) -> dict[str, list[File]]:
    """Pictures whose names differ only in a number are the frames of one field, in the order of those numbers."""
    numbered: dict[str, list[tuple[int, File]]] = {}
    for file in media:
        matches = (pattern.fullmatch(file.field) for pattern in _FRAME_NUMBERS if not file.is_video)
        match = next(filter(None, matches), None)
        field, number = (f"{match[1]}*{match[3]}", int(match[2])) if match else (file.field, 0)
        numbered.setdefault(field, []).append((number, file))
    return {
        field if len(files) > 1 else files[0][1].field: [file for _, file in sorted(files, key=lambda pair: pair[0])]
        for field, files in numbered.items()
    }


def _record_of(content: Any, fields: Fields) -> Record:
    if not isinstance(content, dict):
        return Record()
    keys = [fields.caption] if fields.caption else _CAPTION_KEYS
    captions = _texts(next((content[key] for key in keys if key in content), None))
    "".join(captions).encode()  # This raises for half an emoji.
    group = content.get(fields.group or "group")
    if isinstance(group, float) and group.is_integer():
        group = int(group)
    url = content.get("url")
    return Record(
        captions,
        "" if group is None else str(group).strip().encode(errors="backslashreplace").decode(),
        url if isinstance(url, str) else "",
        is_clip="clips" in content,
        has_subtitles="clip_subtitles" in content,
        has_failed=str(content.get("status")).startswith("failed"),
    )


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [one.strip() for one in values if isinstance(one, str) and one.strip()]


def _joined_record(sample: Sequence[File], general: Record | None = None) -> Record:
    """Each value from the first JSON file that has it, where `7.json` comes before `7.info.json`."""
    own = (file.record for file in sorted(sample, key=lambda file: len(file.name)))
    records = [record for record in (*own, general) if record is not None]
    if len(records) < 2:
        return records[0] if records else Record()
    return Record._make(next(filter(None, values), values[0]) for values in zip(*records))


def _captions_in(files: Sequence[File], record: Record) -> list[str]:
    return [caption for file in files for caption in captions_in_text(file.text, record.has_subtitles)]


def captions_in_text(text: str, is_subtitle: bool) -> list[str]:
    """video2dataset writes a value as Python prints it: captions, a subtitle's lines, or those by language.

    Any other list or mapping is data, and no caption.
    """
    value = _literal(text)
    if isinstance(value, dict):
        languages = list(value) if all(_LANGUAGE.fullmatch(str(key)) for key in value) else []
        english = (language for language in languages if language.partition("-")[0] == "en")
        return _subtitles(value, next(english, languages[0])) if languages else []
    if isinstance(value, list):
        return _texts(" ".join(_texts(value)) if is_subtitle else value)
    return [text]


def _literal(text: str) -> Any:
    """None unless the text is a value in Python's brackets or braces."""
    if text[:1] + text[-1:] in ("{}", "[]") and len(text) <= _MAX_LITERAL_CHARACTERS:
        with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(text)
    return None


def _subtitles(value: Any, language: str) -> list[str]:
    return _texts(" ".join(_texts(value.get(language)))) if isinstance(value, dict) else []


def source_of_clip(key: str, is_clip: bool = False) -> str:
    """The key of the video that video2dataset cut this clip from; empty for any other sample."""
    match = _CLIP_KEY.fullmatch(key)
    has_usual_digits = match is not None and len(match[1]) >= len(match[2]) == _CLIP_DIGITS
    return match[1] if match and (is_clip or has_usual_digits) else ""


def _origin(sample: str, record: Record) -> tuple[str, str]:
    """A clip's `group` and `source`."""
    if record.group:
        return record.group, ""
    key = source_of_clip(sample, record.is_clip)
    return key, fingerprint_text([ascii(record.url)]) if key and record.url else ""
