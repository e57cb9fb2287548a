"""Decoding in the current process. Run as a module, it is the child that `Reader` talks to."""

from __future__ import annotations

import json
import os
import signal
import sys
from typing import Sequence

import numpy as np

from freezeframe.core.errors import MediaError, MediaErrorKind, first_line
from freezeframe.core.signals import ignore_signals
from freezeframe.media.geometry import Sides
from freezeframe.media.inspection import inspect_file
from freezeframe.media.pictures import is_picture, read_picture


def decode(path: str, positions: Sequence[float], sides: Sides = (None,), reader: str = "pyav") -> list[np.ndarray]:
    """For each short side, upright uint8 (len(positions), H, W, 3); a picture is repeated."""
    inspect_file(path)
    if is_picture(path):
        return [np.repeat(read_picture(path, side)[None], len(positions), axis=0) for side in sides]
    if reader == "decord":
        from freezeframe.media import decord_reader

        return [decord_reader.read_video(path, positions, side) for side in sides]  # It scales as it decodes.
    from freezeframe.media import pyav_reader

    return pyav_reader.read_video(path, positions, sides)


def decode_sound(path: str, seconds: float) -> np.ndarray:
    """float32 (n,), in mono at 16 kHz; empty if there is nothing to hear."""
    from freezeframe.media.sound import read_sound

    inspect_file(path)
    return np.empty(0, np.float32) if is_picture(path) else read_sound(path, seconds)


def measure(path: str) -> np.ndarray:
    """(1,): a video's seconds."""
    from freezeframe.media.pyav_reader import read_duration

    inspect_file(path)
    return np.array([read_duration(path)])


def serve() -> None:
    """Answers each line of JSON arguments with a line of JSON, then the arrays it announces."""
    ignore_signals()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code may print.
    replies.write(b"{}\n")
    replies.flush()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        # The default action ends a hung decoder even if its parent was killed meanwhile.
        signal.alarm(int(request.pop("deadline")) + 5)
        try:
            task = {"frames": decode, "sound": decode_sound, "duration": measure}[request.pop("task")]
            found = task(**request)  # type: ignore[operator]
            arrays = [np.ascontiguousarray(array) for array in (found if isinstance(found, list) else [found])]
            replies.write(json.dumps({"arrays": [(a.shape, a.dtype.name) for a in arrays]}).encode() + b"\n")
            replies.writelines(array.data for array in arrays)
        except MediaError as error:
            replies.write(json.dumps({"reason": error.reason, "kind": error.kind}).encode() + b"\n")
        except Exception as error:
            reason = f"the decoder failed ({type(error).__name__}: {first_line(error)})"
            replies.write(json.dumps({"reason": reason, "kind": MediaErrorKind.CRASHED}).encode() + b"\n")
        replies.flush()
        signal.alarm(0)


if __name__ == "__main__":
    serve()
