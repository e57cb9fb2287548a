"""The gallery: the videos among which queries are ranked. Each one that is left out makes every query easier."""

from __future__ import annotations

import math
from typing import Mapping

import numpy as np

from freezeframe.core.archives import Member, status_of
from freezeframe.core.errors import DataError, MediaError, MediaErrorKind
from freezeframe.core.fingerprints import file_state
from freezeframe.core.parallel import map_over_files
from freezeframe.core.paths import escape_name
from freezeframe.datasets.catalogue import Catalogue, paths_of
from freezeframe.datasets.errors import SkippedClips, describe_lost
from freezeframe.datasets.store import Store
from freezeframe.media.containers import inspect_file


class LeftOut(SkippedClips):
    """The clips that a score leaves out. It stops for more than `eval.max_skipped` accepts."""

    def __init__(self, catalogue: Catalogue, strict: bool, accepted: float | None) -> None:
        self._accepted = accepted or 0.0
        if catalogue.lost and self._accepted < 1 and not strict:
            raise DataError(
                f"{catalogue.name} is not whole: {describe_lost(catalogue.lost)}. A smaller gallery raises every "
                "score. Fix the data, or accept that with eval.max_skipped=1."
            )
        super().__init__(catalogue, strict, None)

    @classmethod
    def before_reading(cls, catalogue: Catalogue, strict: bool, accepted: float | None) -> LeftOut:
        """It first stops for what shows without decoding: lost parts, absent or cut files, a store's rejected rows."""
        left_out = cls(catalogue, strict, accepted)
        left_out.require_accepted(_known_faults(catalogue))
        return left_out

    @property
    def accepts_any(self) -> bool:
        return self._accepted == 1 and not self._strict

    def add_all(self, errors: Mapping[int, MediaError]) -> None:
        """Unlike adding them one by one, this refuses with their whole number."""
        self.require_accepted(errors)
        for video, error in errors.items():
            self.add(video, error)

    def require_accepted(self, errors: Mapping[int, MediaError]) -> None:
        """Stops if those, by video, are too many to leave out."""
        if errors:
            _require_any_readable(self._catalogue, errors)
            self._require_few(errors[min(errors)], len(errors))

    def _require_few(self, latest: MediaError, count: int) -> None:
        super()._require_few(latest, count)
        total = len(self._catalogue)
        if count / total > self._accepted:
            least = math.ceil(100 * count / total) / 100
            raise DataError(
                f"At least {count:,} of the {total:,} clips of {self._catalogue.name} cannot be scored, such as "
                f"{latest}. A smaller gallery raises every score. Fix the data (`freezeframe check` lists what is "
                f"unreadable), or accept that with eval.max_skipped={least:g} or more."
            )


def readable_videos(catalogue: Catalogue, skipped: SkippedClips) -> np.ndarray:
    """(V,) bool. It raises if there is none."""
    _require_any_readable(catalogue, skipped.errors)
    readable = np.ones(len(catalogue), bool)
    readable[list(skipped.errors)] = False
    return readable


def _require_any_readable(catalogue: Catalogue, errors: Mapping[int, MediaError]) -> None:
    if len(errors) < len(catalogue):
        return
    hint = " If they are in another folder, set data.videos." if errors[0].kind is MediaErrorKind.MISSING else ""
    raise DataError(
        f"None of the {len(catalogue)} clips of {catalogue.name} can be read; the first is {errors[0]}.{hint}"
    )


def _known_faults(catalogue: Catalogue) -> dict[int, MediaError]:
    has_file = np.array([source is None for source in catalogue.sources])[catalogue.source_of_file]
    files = paths_of(catalogue.files[0].filter(has_file))
    fault_of = dict(zip(files, map_over_files(_fault_of_file, files, "inspecting files", 64)))
    faults = {}
    for video in range(len(catalogue)):
        source, key = catalogue.source(video), catalogue.path(video)
        if source is None and (fault := fault_of.get(catalogue.clip(video).path)):
            faults[video] = MediaError(key, fault.reason, fault.kind)
        # Moments are looked for in the files, whatever a store holds of their segments.
        elif isinstance(source, Store) and catalogue.queries != "moment" and (reason := _rejection(source, key)):
            faults[video] = MediaError(key, reason)
    return faults


def _fault_of_file(path: str) -> MediaError | None:
    try:
        # Folders of frames and shards' members wait for the reader.
        if not file_state(path) or (Member.of(path) is None and status_of(path).is_regular):
            inspect_file(path)
    except MediaError as error:
        return error
    return None


def _rejection(store: Store, key: str) -> str | None:
    """Why the store has neither frames nor features of the clip."""
    tables = sorted(store.signatures.keys() & {"frames", "vision"})
    reasons = [store.manifest.rejected.get(table, {}).get(escape_name(key)) for table in tables]
    return reasons[0] if reasons and all(reasons) else None
