"""What a catalogue's clips hold, whatever they are called and wherever they lie."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.archives import status_of
from freezeframe.core.clips import clip_fingerprints
from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.core.fingerprints import content_digests
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import escape_name
from freezeframe.core.probes import UNKNOWN, probe_files
from freezeframe.datasets.catalogue import Catalogue, Looks, factorize, paths_of, strings, texts_of
from freezeframe.media.containers import inspect_file


class Contents(NamedTuple):
    """Which of a catalogue's F files are copies of one another."""

    probes: np.ndarray  # uint64 (F,)
    originals: np.ndarray  # (F,): the first file that has the same content, which is mostly the file itself.

    @classmethod
    def of(cls, catalogue: Catalogue) -> Contents:
        probes = file_probes(catalogue)
        originals = np.arange(len(probes))
        if catalogue.standard_size is not None:  # A benchmark's protocol says what its videos are.
            return cls(probes, originals)
        _, numbers, counts = np.unique(probes, return_inverse=True, return_counts=True)
        suspects = np.flatnonzero((counts[numbers] > 1) & (probes != UNKNOWN))
        paths = paths_of(catalogue.files[0].take(suspects))
        first_with: dict[tuple[int, str], int] = {}
        # A store's files may be gone. Their digests are then empty, and the probes decide.
        for file, path, digest in zip(suspects.tolist(), paths, content_digests(paths)):
            if is_no_video(path):  # Failed downloads are all alike, and each is still a clip that is lacking.
                probes[file] = UNKNOWN
            else:
                originals[file] = first_with.setdefault((int(probes[file]), digest), file)
        return cls(probes, originals)

    @property
    def is_original(self) -> np.ndarray:
        return self.originals == np.arange(len(self.originals))

    def merged(self, catalogue: Catalogue) -> Catalogue:
        """The catalogue with each copy's captions given to its original."""
        if self.is_original.all():
            return catalogue
        files, file_of_video = catalogue.files
        keys = files.take(self.originals[file_of_video])
        if catalogue.has_segments:
            lengths = pc.utf8_length(files).to_numpy()[file_of_video]
            times = strings([key[length:] for key, length in zip(texts_of(catalogue.paths), lengths)])
            keys = pc.binary_join_element_wise(keys, times, pa.scalar("", pa.large_string()))
        paths, new_video = factorize(keys)
        source_of_video = np.zeros(len(paths), np.int16)
        source_of_video[new_video] = catalogue.source_of_file[self.originals[file_of_video]]
        video_of_caption = new_video[catalogue.video_of_caption]
        return replace(catalogue, paths=paths, video_of_caption=video_of_caption, source_of_video=source_of_video)


def is_no_video(path: str) -> bool:
    """Whether a look at the file shows it to be empty, cut short or text."""
    try:
        inspect_file(path)
    except MediaError as error:
        return error.kind is MediaErrorKind.CORRUPT and not status_of(path).is_folder
    return False


def merge_copies(catalogue: Catalogue) -> Catalogue:
    """Equal content becomes one video. As two, each would count as a wrong answer to the other's captions."""
    return Contents.of(catalogue).merged(catalogue)


def file_probes(catalogue: Catalogue) -> np.ndarray:
    """uint64 (F,). A store knows those of the files that filled it, and a generated clip has none."""
    files, _ = catalogue.files
    source_of_file = catalogue.source_of_file
    has_files = np.array([source is None or hasattr(source, "probes") for source in catalogue.sources])
    probes = np.full(len(files), UNKNOWN, np.uint64)
    for number, source in enumerate(catalogue.sources):
        if source is not None and hasattr(source, "probes"):
            probes[source_of_file == number] = source.probes(files.filter(source_of_file == number))
    for looks in catalogue.looks:
        files_seen, rows = _seen_in(looks, files)
        probes[files_seen] = looks.probes[rows]
    unknown = has_files[source_of_file] & (probes == UNKNOWN)
    probes[unknown] = probe_files(paths_of(files.filter(unknown)))
    return probes


def are_no_videos(catalogue: Catalogue) -> np.ndarray:
    """(F,) bool: `is_no_video` of each file."""
    files, _ = catalogue.files
    found, is_unseen = np.zeros(len(files), bool), np.ones(len(files), bool)
    for looks in catalogue.looks:
        files_seen, rows = _seen_in(looks, files)
        found[files_seen], is_unseen[files_seen] = looks.is_no_video[rows], False
    found[is_unseen] = list(map_over_files(is_no_video, paths_of(files.filter(is_unseen)), "inspecting files", 64))
    return found


def _seen_in(looks: Looks, files: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the files that it has a probe of, and its row for each."""
    rows = (
        np.arange(len(files)) if files.equals(looks.paths) else pc.index_in(files, looks.paths).fill_null(-1).to_numpy()
    )
    seen = np.flatnonzero(rows >= 0)
    seen = seen[looks.probes[rows[seen]] != UNKNOWN]
    return seen, rows[seen]


def changed_files(catalogue: Catalogue, before: np.ndarray) -> pa.Array:
    """Those whose content is known to differ from what had the probes `before` (F,)."""
    now = file_probes(catalogue)
    return catalogue.files[0].filter((before != now) & (before != UNKNOWN) & (now != UNKNOWN))


def clip_contents(catalogue: Catalogue) -> list[str]:
    """(V,): the fingerprint of each clip's file and times. It is empty if the file cannot be read."""
    on_disk = [video for video in range(len(catalogue)) if catalogue.source(video) is None]
    found = dict(zip(on_disk, clip_fingerprints([catalogue.path(video) for video in on_disk])))
    return [found[video] if video in found else _supplied(catalogue, video) for video in range(len(catalogue))]


def _supplied(catalogue: Catalogue, video: int) -> str:
    """A store knows the content that its rows came from. A generated clip has only its name."""
    fingerprint_of = getattr(catalogue.source(video), "fingerprint", escape_name)
    return fingerprint_of(catalogue.path(video))
