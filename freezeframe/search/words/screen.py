"""Text on the screen, read by RapidOCR from the frames in which it may have changed."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from freezeframe.core.cues import Cue
from freezeframe.media.frames import is_picture
from freezeframe.media.reading import Reader

_STEP_SECONDS = 1.0
_SHORT_SIDE = 720
_FRAMES_AT_ONCE = 32
# Text is made of sharp edges that stay where they are. Both are in levels of 255.
_SHARP, _STILL = 60, 32
_BLOCK = 32
_EDGES_OF_A_LETTER = 40  # In a block, so many must have come or gone for a frame to be read.
_LEAST_CONFIDENCE = 0.8
_FEWEST_CHARACTERS = 2  # A single one is mostly a pattern that looks like it.


class ScreenReader:
    def __init__(self, reader: Reader, threads: int) -> None:
        from rapidocr import RapidOCR

        self._reader = reader
        options = {
            "Global.log_level": "error",
            "Global.use_cls": False,  # The reader has turned frames upright.
            "Global.text_score": _LEAST_CONFIDENCE,
            "Det.limit_type": "max",  # By default it would enlarge a small frame.
            "EngineConfig.onnxruntime.intra_op_num_threads": threads,
        }
        self._ocr = RapidOCR(params=options)
        self.frames_read = 0

    def read(self, path: str) -> list[Cue]:
        """A cue for each stretch of time in which the text stays the same."""
        if is_picture(path):
            text = self._text_in(self._reader.read(path, [0.0], 2 * _SHORT_SIDE)[0])
            return [Cue(0.0, 0.0, text)] if text else []
        duration = self._reader.duration(path)
        cues: list[Cue] = []
        text, last_read = "", None
        for time, frame, edges in _with_still_edges(self._frames(path, duration)):
            if last_read is None or _differ(edges, last_read):
                text = self._text_in(frame) if _differ(edges, np.zeros_like(edges)) else ""
                last_read = edges
            end = min(time + _STEP_SECONDS / 2, duration)
            if cues and cues[-1].text == text:
                cues[-1] = cues[-1]._replace(end=end)
            else:
                cues.append(Cue(max(0.0, time - _STEP_SECONDS / 2), end, text))
        return [cue for cue in cues if cue.text]

    def _frames(self, path: str, duration: float) -> Iterator[tuple[float, np.ndarray]]:
        times = np.arange(min(_STEP_SECONDS, duration) / 2, duration, _STEP_SECONDS)
        for first in range(0, len(times), _FRAMES_AT_ONCE):
            own = times[first : first + _FRAMES_AT_ONCE]
            yield from zip(own.tolist(), self._reader.read(path, (own / duration).tolist(), _SHORT_SIDE))

    def _text_in(self, frame: np.ndarray) -> str:
        self.frames_read += 1
        lines = self._ocr(np.ascontiguousarray(frame[..., ::-1])).txts or ()  # It takes OpenCV's BGR.
        return " ".join(line.strip() for line in lines if len(line.strip()) >= _FEWEST_CHARACTERS)


def _with_still_edges(frames: Iterator[tuple[float, np.ndarray]]) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """Each frame, with those of its sharp edges (H, W - 2) that a frame beside it has too. A lone frame keeps all."""
    sloped = ((time, frame, _slopes(frame)) for time, frame in frames)
    before, current = None, next(sloped, None)
    while current is not None:
        after = next(sloped, None)
        time, frame, slopes = current
        beside = [one[2] for one in (before, after) if one is not None] or [slopes]
        is_still = np.any([np.abs(slopes - others) < _STILL for others in beside], axis=0)
        yield time, frame, is_still & (np.abs(slopes) > _SHARP)
        before, current = current, after


def _slopes(frame: np.ndarray) -> np.ndarray:
    grey = (frame[..., 0].astype(np.int16) + 2 * frame[..., 1].astype(np.int16) + frame[..., 2]) // 4
    return grey[:, 2:] - grey[:, :-2]


def _differ(edges: np.ndarray, others: np.ndarray) -> bool:
    changed = edges ^ others
    padded = np.pad(changed, [(0, -side % _BLOCK) for side in changed.shape])
    blocks = padded.reshape(-1, _BLOCK, padded.shape[1] // _BLOCK, _BLOCK)
    return bool(np.count_nonzero(blocks, axis=(1, 3)).max() >= _EDGES_OF_A_LETTER)
