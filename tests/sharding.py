"""Tar shards for tests, and what a dataset's rows hold."""

import csv
import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq

from freezeframe.core.archives import open_file
from freezeframe.datasets import Source
from freezeframe.datasets.opening import open_split


def write_shard(path, members, form=tarfile.PAX_FORMAT):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=form) as shard:
        for name, content in members:
            content = content.encode() if isinstance(content, str) else content
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 1.5  # A fraction gives each a PAX header, as in WebDataset's shards.
            shard.addfile(info, io.BytesIO(content))
    return path


def opened(path, split="train", **options):
    return open_split(Source(path=str(path), **options), split)


def content_of(key):
    with open_file(key) as file:
        return file.read()


def rows_of(catalogue):
    """The bytes of each row's clip, and its caption."""
    return [
        (content_of(catalogue.path(video)), caption)
        for video, caption in zip(catalogue.video_of_caption, catalogue.captions.to_pylist())
    ]


def losses_of(catalogue):
    return [(part.path.rpartition("/")[2], part.reason) for part in catalogue.lost]


def pack(table, folder, count=3, with_captions=True):
    """The clips of a table in so many shards, each with its first caption."""
    with table.open(newline="") as file:
        captions = dict(reversed([(row["video"], row["caption"]) for row in csv.DictReader(file)]))
    names = sorted(captions)
    for shard in range(count):
        members = []
        for name in names[shard::count]:
            members.append((name, (table.parent / name).read_bytes()))
            members += [(name.replace(".mp4", ".txt"), captions[name])] if with_captions else []
        write_shard(folder / f"{shard:03d}.tar", members)
    return folder


def as_parquet(clips, folder):
    folder.mkdir()
    files = sorted(clips.parent.glob("*.mp4"))
    rows = {"video": [file.read_bytes() for file in files], "caption": [file.stem for file in files]}
    pq.write_table(pa.table(rows), folder / "train-0.parquet", row_group_size=5)
    return folder
