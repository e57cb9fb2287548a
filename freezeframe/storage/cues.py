"""What is said in an index's videos, for readers that do not search it."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from freezeframe.core.cues import Cue
from freezeframe.storage.shards import read_shard, shards_in

INDEX_MANIFEST = "index.json"
SUBTITLES, SPEECH = "subtitles", "speech"  # Each is a signal, and the folder of its table.


def is_index_folder(folder: Path) -> bool:
    return (folder / INDEX_MANIFEST).is_file()


def keys_with_subtitles(index: Path) -> set[str]:
    """Those of the videos whose subtitles stand in for their speech."""
    parts = (read_shard(shard)[0] for shard in shards_in(index / SUBTITLES))
    return {key for part in parts for key in part["key"].filter(part["has_subtitles"]).unique().to_pylist()}


def tracks_in(index: Path, signal: str) -> dict[str, list[list[Cue]]]:
    """By key, for the videos that have any."""
    tracks: dict[str, dict[int, list[Cue]]] = {}
    for shard in shards_in(index / signal):
        found: dict[str, dict[int, list[Cue]]] = defaultdict(lambda: defaultdict(list))
        for row in read_shard(shard)[0].to_pylist():
            if row["key"] and row["text"]:
                found[row["key"]][row["track"]].append(Cue(row["start"], row["end"], row["text"]))
        tracks.update(found)
    return {key: list(own.values()) for key, own in tracks.items()}
