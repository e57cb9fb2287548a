"""WebDataset's tar shards, and video2dataset's folders. In both, the files of one sample share a stem."""

from __future__ import annotations

import json
import re
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Iterator, Sequence

import pyarrow as pa

from freezeframe.core.archives import Member
from freezeframe.core.console import ProgressBar, warn_once
from freezeframe.core.errors import DataError, StorageError, some_of
from freezeframe.core.fingerprints import file_state, fingerprint_text
from freezeframe.core.paths import cache_folder, escape_name, expand
from freezeframe.datasets.catalogue import Catalogue, join_chunks, strings
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.split_lists import parts_of_split, split_folders
from freezeframe.media.frames import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from freezeframe.store.parquet import read_parquet, write_parquet

_INDEX_VERSION = 1  # Raise it when the cached index of a shard changes.
_BRACE_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_MAX_SHARDS = 1_000_000
_MAX_CAPTION_FILE_BYTES = 16 << 20
_CAPTION_KEYS = ("caption", "captions", "text", "txt")
_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")


def _sample_key(stem: str) -> str:
    folder, _, name = stem.rpartition("/")
    return f"{folder}/{name.partition('.')[0]}"


class _Samples:
    """Pairs the video of each sample with its captions, in whatever order its files come."""

    def __init__(self, caption_key: str | None) -> None:
        self._caption_key = caption_key
        self._videos: dict[str, str] = {}
        self._pictures: dict[str, str] = {}
        self._from_text: dict[str, list[str]] = {}
        self._from_json: dict[str, list[str]] = {}

    @staticmethod
    def holds_captions(name: str, size: int) -> bool:
        return name.lower().endswith((".txt", ".json")) and size <= _MAX_CAPTION_FILE_BYTES

    def add(self, name: str, path: str, content: bytes | None) -> None:
        """`content` is that of a file that `holds_captions`."""
        folder, _, file = name.rpartition("/")
        if file.startswith("."):  # macOS adds such a file for each real one.
            return
        stem = f"{folder}/{file.rpartition('.')[0]}"
        if file.lower().endswith(VIDEO_SUFFIXES):
            self._videos.setdefault(stem, path)
        elif file.lower().endswith(PICTURE_SUFFIXES):
            self._pictures.setdefault(stem, path)
        elif content is not None:
            with suppress(ValueError, RecursionError):  # The sample is then named as one without a caption.
                self._add_captions(stem, file, content.decode("utf-8-sig"))

    def _add_captions(self, stem: str, file: str, text: str) -> None:
        if file.lower().endswith(".json"):
            record = json.loads(text)
            keys = [self._caption_key] if self._caption_key else _CAPTION_KEYS
            found: Any = next((record[key] for key in keys if isinstance(record, dict) and key in record), [])
            captions = [one for one in (found if isinstance(found, list) else [found]) if isinstance(one, str)]
            "".join(captions).encode()  # This raises for half an emoji.
            self._from_json[stem] = [caption.strip() for caption in captions if caption.strip()]
        elif text.strip() and not self._caption_key:
            self._from_text[stem] = [text.strip()]

    def table(self, where: Path, faults: Sequence[str] = ()) -> pa.Table:
        """`video` and `caption`, with warnings in its metadata."""
        by_stem = {**self._from_json, **self._from_text}
        # WebDataset's samples share only what comes before the first dot, as `7.video.mp4` and `7.caption.txt` do.
        # Ids may have dots too, so that rule is for files whose whole stem matches nothing.
        by_key = {_sample_key(stem): own for stem, own in by_stem.items() if stem not in self._videos}
        with_video = set(map(_sample_key, self._videos))
        videos, captions, uncaptioned = [], [], []
        for stem, path in {**self._pictures, **self._videos}.items():
            if stem not in self._videos and _sample_key(stem) in with_video:
                continue  # It is a video's thumbnail.
            own = by_stem.get(stem) or by_key.get(_sample_key(stem), [])
            videos += [escape_name(path)] * len(own)
            captions += own
            if not own:
                uncaptioned.append(stem.lstrip("/"))
        warnings = [f"{where} {fault}." for fault in faults]
        if uncaptioned:
            warnings.append(
                f"{where}: leaving out {len(uncaptioned)} video(s) with no caption: {some_of(uncaptioned)}."
            )
        columns = {"video": strings(videos), "caption": strings(captions)}
        return pa.table(columns, metadata={"warnings": json.dumps(warnings)})


def _scan_shard(shard: Path, caption_key: str | None) -> pa.Table:
    """Reads every header and caption, and no video. Past a damaged header, it finds the next good one."""
    samples = _Samples(caption_key)
    faults = []
    end = 0  # Of the last member.
    size = shard.stat().st_size
    with shard.open("rb") as file, suppress(tarfile.TarError, ValueError):
        archive: Any = tarfile.TarFile(fileobj=file, ignore_zeros=True)
        while (member := archive.next()) is not None:
            archive.members.clear()  # It would otherwise keep every header.
            if member.offset > end:
                faults.append(f"is damaged from byte {end:,} to {member.offset:,}, and loses only the samples there")
            end = archive.offset
            if member.isfile():
                is_whole = member.offset_data + member.size <= size
                wanted = is_whole and samples.holds_captions(member.name, member.size)
                path = Member(str(shard), member.offset_data, member.size, member.name).path
                samples.add(member.name, path, archive.extractfile(member).read() if wanted else None)
    with shard.open("rb") as file:
        file.seek(end)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # A whole archive ends in blocks of zeros.
            faults.append(f"is cut short or damaged from byte {min(end, size):,} on" if end else "is not a tar file")
    return samples.table(shard, faults)


def _index_of(shard: Path, caption_key: str | None) -> pa.Table:
    """Cached, because scanning a shard takes a seek for each of its members."""
    key = json.dumps([_INDEX_VERSION, str(shard), file_state(shard), caption_key])
    cached = cache_folder() / "shards" / f"{fingerprint_text([key])}.parquet"
    with suppress(OSError, pa.ArrowException):
        return read_parquet(cached)
    try:
        table = _scan_shard(shard, caption_key)
    except OSError as error:
        return _Samples(None).table(shard, [f"cannot be read ({error.strerror})"])
    with suppress(StorageError):  # Without a cache, opening is only slower.
        write_parquet(cached, table)
    return table


def _catalogue(name: str, tables: Iterator[pa.Table], count: int) -> Catalogue:
    videos, captions = [], []
    with ProgressBar("listing shards", count) as bar:
        for table in tables:
            for warning in json.loads(table.schema.metadata[b"warnings"]):
                warn_once(warning)
            videos += table["video"].chunks
            captions += table["caption"].chunks
            bar.advance()
    return Catalogue.from_rows(name, join_chunks(videos), join_chunks(captions))


def _shards(path: Path) -> list[Path]:
    """Those of a folder or of its folders, or one shard, or a range such as `train-{000..127}.tar`."""
    if path.is_dir():
        folders = [path, path / "data", path / "shards", *split_folders(path)]
        return [shard for folder in folders for shard in sorted(folder.glob("[!.]*.tar"))]
    if (braces := _BRACE_RANGE.search(str(path))) is None:
        return [path]
    numbers = range(int(braces[1]), int(braces[2]) + 1)
    if len(numbers) > _MAX_SHARDS:
        raise DataError(f"{path} names {len(numbers):,} shards, and the limit is {_MAX_SHARDS:,}.")
    return [Path(str(path).replace(braces[0], str(number).zfill(len(braces[1])), 1)) for number in numbers]


def _is_shard(path: Path) -> bool:
    if path.name.endswith(_COMPRESSED):
        raise DataError(f"{path} is compressed, so it cannot be read in place. Decompress it to a .tar file.")
    return path.suffix == ".tar" and any(map(Path.is_file, _shards(path)))


def _holds_shards(folder: Path) -> bool:
    """An archive of videos beside its caption table is no WebDataset, so the first few members must hold a caption."""
    for shard in _shards(folder)[:3]:
        with suppress(OSError, tarfile.TarError), tarfile.TarFile(shard, ignore_zeros=True) as archive:
            if any(_Samples.holds_captions(member.name, member.size) for member, _ in zip(archive, range(16))):
                return True
    return False


@register_dataset("webdataset", _holds_shards, ["caption_column"], detect_file=_is_shard)
def open_webdataset(source: Source, split: Split) -> Catalogue | None:
    name, shards = parts_of_split(source.path, _shards(expand(source.path)), split)
    tables = (_index_of(shard.parent.resolve() / shard.name, source.caption_column) for shard in shards)
    return _catalogue(name, tables, len(shards)) if shards else None


def _numbered_folders(root: Path) -> list[Path]:
    return [path for path in sorted(root.glob("[0-9]" * 5 + "*")) if path.name.isdigit() and path.is_dir()]


def _is_video2dataset(root: Path) -> bool:
    files = (path for folder in _numbered_folders(root)[:3] for path in folder.glob("[0-9]*"))
    return any(path.suffix == ".txt" and path.with_suffix(".json").exists() for path in files) or (
        any(root.glob("[0-9]*_stats.json")) and bool(_numbered_folders(root))
    )


def _scan_folder(folder: Path, caption_key: str | None) -> pa.Table:
    samples = _Samples(caption_key)
    for path in sorted(folder.iterdir()):
        with suppress(OSError):
            wanted = samples.holds_captions(path.name, 0) and path.stat().st_size <= _MAX_CAPTION_FILE_BYTES
            samples.add(path.name, str(path), path.read_bytes() if wanted else None)
    return samples.table(folder)


@register_dataset("video2dataset", _is_video2dataset, ["caption_column"])
def open_video2dataset(source: Source, split: Split) -> Catalogue | None:
    """Its output format `files`: a numbered folder for each shard."""
    folders = _numbered_folders(expand(source.path).resolve())
    tables = (_scan_folder(folder, source.caption_column) for folder in folders)
    return _catalogue(source.path, tables, len(folders)) if split == "train" else None
