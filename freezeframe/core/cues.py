"""Words with their place in a video."""

from typing import NamedTuple


class Cue(NamedTuple):
    start: float  # In seconds after the video's first frame.
    end: float
    text: str
