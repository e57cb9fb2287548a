"""An index's tables of cues, one for each signal. Their rows belong to content, as those of its windows do."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Callable, Generator, Sequence

from freezeframe.backends.distributed import DistributedContext
from freezeframe.core.cues import Cue
from freezeframe.core.errors import MediaError
from freezeframe.core.fingerprints import content_digests
from freezeframe.core.paths import escape_name, unescape_name
from freezeframe.core.plugins import require
from freezeframe.core.remote.paths import as_path
from freezeframe.datasets.loader import own_cores
from freezeframe.media.frames import has_picture_suffix
from freezeframe.media.reading import Reader
from freezeframe.media.subtitles import Sidecars, subtitles_of
from freezeframe.preprocess.table_builder import Outcome, TableBuilder, UpdatePolicy
from freezeframe.runs.settings import TrainConfig
from freezeframe.search.manifest import OCR, SPEECH, SUBTITLES
from freezeframe.storage.cues import keys_with_subtitles
from freezeframe.storage.listing import Listing
from freezeframe.storage.parquet import Row

_NO_CUE = Cue(0.0, 0.0, "")
_CUES_A_MINUTE = 2  # Fewer, as in a forced track of signs and foreign lines, do not stand in for the speech.
_PACKAGES = {SPEECH: ["faster_whisper"], OCR: ["rapidocr", "onnxruntime"]}


def require_extras(signals: Sequence[str]) -> None:
    for signal in signals:
        for package in _PACKAGES.get(signal, ()):
            require(package, f"The signal {signal}", extra=signal)


@dataclass
class CueTables:
    index: Path
    library: Path
    config: TrainConfig
    distributed: DistributedContext
    speech_model: str

    def __post_init__(self) -> None:
        self._reader = Reader(deadline=self.config.data.deadline)
        self._sidecars = Sidecars()

    def update(self, signals: Sequence[str], listing: Listing, policy: UpdatePolicy) -> list[dict[str, str]]:
        """Every process calls it, and the main one gives the readable files' `listing`. Returns what was left out."""
        faults = []
        for signal in (one for one in (SUBTITLES, SPEECH, OCR) if one in signals):
            builder = TableBuilder(self.index / signal, self.distributed, by_row=False)
            if self.distributed.is_main:
                own = self._listing_for(signal, listing, signals)
                builder.prepare(own.keys(), own, policy)
            result = builder.build(partial(self._outcomes, signal), lambda key, error: None, signal)
            faults += [{"path": error.path, "reason": f"{signal}: {error.reason}"} for error in result.errors.values()]
        return faults

    def _path(self, key: str) -> str:
        return f"{str(self.library).rstrip('/')}/{unescape_name(key)}"

    def _listing_for(self, signal: str, listing: Listing, signals: Sequence[str]) -> Listing:
        """The files that it reads. For subtitles, a video's content includes that of its subtitle files."""
        if signal == OCR:
            return listing
        videos = {key: file for key, file in listing.items() if not has_picture_suffix(key)}
        if signal == SPEECH:
            subtitled = keys_with_subtitles(self.index) if SUBTITLES in signals else set()
            return {key: file for key, file in videos.items() if key not in subtitled}
        sidecars = {key: files for key in videos if (files := self._sidecars.of(self._path(key)))}
        paths = sorted({path for files in sidecars.values() for path in files})
        digest_of = dict(zip(paths, content_digests(paths)))
        for key, files in sidecars.items():
            own = (f"{_ending(path, key)} {digest_of[path]}" for path in files)
            parts = [videos[key].digest, self.config.data.encoding or "", *own]
            digest = hashlib.blake2b(" ".join(parts).encode(), digest_size=16).hexdigest()
            videos[key] = videos[key]._replace(fingerprint=digest, digest=digest)
        return videos

    def _outcomes(self, signal: str, keys: list[str]) -> Generator[Outcome, None, None]:
        rows_of = self._subtitle_rows if signal == SUBTITLES else self._rows_by_model(signal)
        for key in keys:
            try:
                yield Outcome(key, rows_of(self._path(key)) or [_row()])  # A file without words is done too.
            except MediaError as error:
                yield Outcome(key, error=error)

    def _rows_by_model(self, signal: str) -> Callable[[str], list[Row]]:
        from freezeframe.search.words.screen import ScreenReader
        from freezeframe.search.words.speech import Transcriber

        threads = self.config.threads or max(1, own_cores())
        if signal == SPEECH:
            read = Transcriber(self.speech_model, self._reader, threads).read
        else:
            read = ScreenReader(self._reader, threads).read
        return lambda path: [_row(cue) for cue in read(path)]

    def _subtitle_rows(self, path: str) -> list[Row]:
        """A faulty file gets a row that says so."""
        tracks, faults = subtitles_of(path, self._sidecars, self._reader, self.config.data.encoding)
        minutes = self._reader.duration(path) / 60 if any(tracks) else 0
        are_whole = any(len(track) >= _CUES_A_MINUTE * minutes for track in tracks if track)
        rows = [_row(cue, number) for number, track in enumerate(tracks) for cue in track]
        for file, fault in faults.items():
            rows.append(_row(fault=escape_name(fault.replace(file, f"its {_ending(file, path)}"))))
        return [{**row, "has_subtitles": are_whole} for row in rows]


def _ending(subtitles: str, video: str) -> str:
    """Such as `.en.srt`: what stays of a subtitle file's name when it is renamed with its video."""
    return escape_name(as_path(subtitles).name[len(as_path(video).stem) :])


def _row(cue: Cue = _NO_CUE, track: int = 0, fault: str = "") -> Row:
    times = {"start": round(cue.start, 3), "end": round(cue.end, 3)}
    return {**times, "text": cue.text, "track": track, "fault": fault, "has_subtitles": False}
