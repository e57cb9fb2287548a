"""`freezeframe check`: find the clips that a run would leave out, before the run."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from freezeframe.core.console import Bar
from freezeframe.core.errors import MediaError
from freezeframe.core.machine import cores
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.registry import kind_of, kinds, open_split
from freezeframe.datasets.settings import DataSettings, Source, Split
from freezeframe.datasets.splits import open_for_scoring
from freezeframe.datasets.stored import Store
from freezeframe.media.reading import Reader

# Near both ends, because damage in a file tends to start somewhere and last to its end.
_POSITIONS = (0.0, 0.5, 0.99)
_IN_FLIGHT = 256


def open_whole(source: Source, seed: int) -> Catalogue:
    """Every split of a data set on disk, unless the source names one; of a generated set, what is scored."""
    splits: list[Split] = [] if source.split or not kinds()[kind_of(source)].detect else ["train", "val", "test"]
    parts = [part for split in splits if (part := open_split(source, split, seed))]
    return Catalogue.join(parts) if parts else open_for_scoring(source, seed)


def check(catalogue: Catalogue, data: DataSettings) -> dict[str, Any]:
    """The readable `videos` and their `captions`, and the `skipped` with reasons."""
    files = Reader(data.reader, data.deadline)

    def fault(video: int) -> str | None:
        try:
            source = catalogue.source(video) or files
            if isinstance(source, Store):
                source.verify(catalogue.path(video))
            else:
                source.read(catalogue.path(video), _POSITIONS, 32)
        except MediaError as error:
            return error.reason
        return None

    skipped, lost_captions = [], 0
    # Threads are enough: each one only waits for its decoder process.
    with ThreadPoolExecutor(data.workers or min(cores(), 16)) as pool, Bar("checking", len(catalogue)) as bar:
        for start in range(0, len(catalogue), _IN_FLIGHT):
            videos = range(start, min(start + _IN_FLIGHT, len(catalogue)))
            for video, reason in zip(videos, pool.map(fault, videos)):
                if reason is not None:
                    skipped.append({"path": catalogue.path(video), "reason": reason})
                    lost_captions += len(catalogue.caption_rows(video))
                bar.advance()
    return {
        "data": catalogue.name,
        "videos": len(catalogue) - len(skipped),
        "captions": len(catalogue.captions) - lost_captions,
        "skipped": skipped,
    }
