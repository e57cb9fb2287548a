"""The words of an open index."""

from __future__ import annotations

import tempfile
from functools import cached_property
from pathlib import Path
from typing import Any, Collection, Sequence

import numpy as np

from freezeframe.core.console import logger
from freezeframe.search.lookup import Lookup
from freezeframe.search.signals import Signal
from freezeframe.search.words import fulltext
from freezeframe.search.words.fusion import Fusion, WordSignal
from freezeframe.search.words.matching import find_matches
from freezeframe.storage.listing import Listing

_LEAST_COVERAGE_ALONE = 0.4  # Without the picture, a partial match displaces nothing better.


class WordFinder:
    def __init__(
        self, index: Path, signals: Sequence[str], listing: Listing, lookup: Lookup, is_complete: bool
    ) -> None:
        self.signals = signals
        self.fusion = Fusion()
        self._lookup = lookup
        self._path = fulltext.path_in(index)
        # While an index is being updated, that of its last update serves.
        if signals and not (
            fulltext.is_current(self._path, index, signals, listing) if is_complete else self._path.exists()
        ):
            if is_complete:
                logger.warning(
                    f"reading the words of {index} anew, which is slow. Run `freezeframe index` to fix its cache."
                )
            self._scratch = tempfile.TemporaryDirectory(prefix="freezeframe-")
            self._path = Path(self._scratch.name, self._path.name)
            fulltext.refresh(self._path, index, signals, listing)

    @cached_property
    def _file_of(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self._lookup.files)}

    def transcript(self, key: str) -> list[dict[str, Any]]:
        return fulltext.cues_of(self._path, key) if self.signals else []

    def signal_for(
        self, text: str, signals: Collection[str], files: np.ndarray | None, vision: Signal | None
    ) -> WordSignal | None:
        """None if nothing matches in those signals and `files`, bool (F,)."""
        wanted = set(self.signals).intersection(signals)
        if not wanted:
            return None

        def is_wanted(signal: str, key: str) -> bool:
            return signal in wanted and key in self._file_of and (files is None or bool(files[self._file_of[key]]))

        is_narrowed = files is not None or len(wanted) < len(self.signals)
        least_coverage = _LEAST_COVERAGE_ALONE if vision is None else self.fusion.least_coverage
        with fulltext.connected(self._path) as database:
            found = find_matches(database, text, least_coverage, is_wanted if is_narrowed else None)
        found = [match for match in found if is_wanted(match.signal, match.key)]
        # The subtitles of a video that was cut short go on without it.
        matches = [match for match in found if match.start <= self._lookup.duration_of(self._file_of[match.key])]
        return WordSignal(matches, self._file_of, self._lookup, vision, self.fusion) if matches else None
