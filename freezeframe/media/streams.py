"""What a player or an editor needs to know of a video file."""

from fractions import Fraction
from typing import NamedTuple

_HEARD_IN_BROWSERS = ("", "aac", "flac", "mp3", "opus", "pcm_f32le", "pcm_s16le", "pcm_s24le", "vorbis")


class StreamFacts(NamedTuple):
    seconds: float
    rate: Fraction  # The average, if it varies.
    width: int
    height: int
    timecode: str  # That of its first frame; empty if it has none.
    audio_codec: str  # Empty if it has no sound.
    has_plain_timeline: bool

    @property
    def plays_in_browsers(self) -> bool:
        """Whether a browser that shows its frames shows them at our times, and with its sound."""
        return self.has_plain_timeline and self.audio_codec in _HEARD_IN_BROWSERS
