"""Reading frames behind a process boundary, so that no file can hang or crash a run."""

from __future__ import annotations

import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.errors import ConfigError, FreezeframeError, MediaError, MediaErrorKind
from freezeframe.core.paths import expand
from freezeframe.core.plugins import require
from freezeframe.media.frames import uniform_positions
from freezeframe.media.geometry import Sides

if TYPE_CHECKING:
    import torch

# Not multiprocessing: a loader's workers may not have such children, and this one needs no torch.
DECODER_COMMAND = [sys.executable, "-m", "freezeframe.media.decoding"]
IDLE_DECODER_SECONDS = 120.0
_SECONDS_TO_START = 120.0
_SECONDS_TO_ENCODE_A_SECOND = 30.0


class _Decoder:
    """One child process, and a socket to it."""

    def __init__(self) -> None:
        self._owner, self._command = os.getpid(), list(DECODER_COMMAND)
        self._last_used = time.monotonic()
        self.last_path = ""
        self._socket, theirs = socket.socketpair()
        search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with theirs:
            self._process = subprocess.Popen(
                DECODER_COMMAND,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"},
            )
        self.close = weakref.finalize(self, self._end, self._process, self._socket, self._owner)
        try:
            self._line(time.monotonic() + _SECONDS_TO_START)
        except (OSError, EOFError):
            self.close()
            raise FreezeframeError(
                f"The decoder process did not start. See why by running: {' '.join(DECODER_COMMAND)}"
            ) from None

    @staticmethod
    def _end(process: subprocess.Popen[bytes], channel: socket.socket, owner: int) -> None:
        channel.close()
        # A forked worker inherits this object, but the process is still its parent's.
        if os.getpid() == owner:
            process.kill()
            process.wait()

    def ask(self, path: str, request: dict[str, Any]) -> Any:
        """A list of arrays, a plain value, or the MediaError that says why the file gives neither."""
        deadline = time.monotonic() + request["deadline"]
        self._socket.sendall(json.dumps(request).encode() + b"\n")
        reply = json.loads(self._line(deadline))
        self.last_path, self._last_used = path, time.monotonic()
        if "reason" in reply:
            return MediaError(path, reply["reason"], MediaErrorKind(reply["kind"]))
        if "value" in reply:
            return reply["value"]
        arrays = [np.empty(shape, kind) for shape, kind in reply["arrays"]]
        for array in arrays:
            self._fill(array.reshape(-1).view(np.uint8).data, deadline)
        return arrays

    def is_ready(self) -> bool:
        """A child that died between two files is no fault of the next one. A forked worker needs its own."""
        if self._owner != os.getpid() or self._command != DECODER_COMMAND:
            return False
        # It ends by itself when it is left idle, and must not be asked just then.
        return time.monotonic() - self._last_used < IDLE_DECODER_SECONDS / 2 and self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def cause_of_death(self) -> str:
        status = self._process.wait()
        return signal.Signals(-status).name if status < 0 else f"status {status}"

    def _line(self, deadline: float) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            self._wait(deadline)
            ahead = self._socket.recv(4096, socket.MSG_PEEK)
            if not ahead:
                raise EOFError
            line += self._socket.recv(ahead.find(b"\n") + 1 or len(ahead))
        return line

    def _fill(self, space: memoryview, deadline: float) -> None:
        while len(space):
            self._wait(deadline)
            count = self._socket.recv_into(space)
            if count == 0:
                raise EOFError
            space = space[count:]

    def _wait(self, deadline: float) -> None:
        with selectors.PollSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            if not selector.select(max(0.0, deadline - time.monotonic())):
                raise TimeoutError


class _IdleDecoders:
    """Starting a decoder takes longer than reading most clips, so all of a process's readers share them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []

    def take(self, path: str) -> _Decoder:
        """The one that read this file last still has it open."""
        with self._lock:
            while self._idle:
                paths = [decoder.last_path for decoder in self._idle]
                decoder = self._idle.pop(paths.index(path) if path in paths else 0)
                if decoder.is_ready():
                    return decoder
        return _Decoder()

    def put_back(self, decoder: _Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)


_idle_decoders = _IdleDecoders()


class Reader:
    """Reads frames in a child process that is replaced if it crashes or misses its deadline.

    Reads that go on at the same time, in threads or in workers, each have a child of their own.
    """

    def __init__(self, library: str = "pyav", deadline: float = 60.0) -> None:
        if library == "decord":
            require("decord", "data.reader=decord")
        self.library, self.deadline = library, deadline
        self._busy: set[_Decoder] = set()
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.library, self.deadline)

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """Upright uint8 (len(positions), H, W, 3), shrunk to `short_side` if larger."""
        return self.read_sizes(path, positions, [short_side])[0]

    def read_sizes(self, path: str, positions: Sequence[float], sides: Sides) -> list[np.ndarray]:
        """What `read` gives for each of those short sides."""
        return self._ask(path, task="frames", positions=[float(p) for p in positions], sides=sides, reader=self.library)

    def read_audio(self, path: str, seconds: float) -> np.ndarray:
        """float32 (n,): the first `seconds` in mono at 16 kHz; empty if there is nothing to hear."""
        return self._ask(path, task="sound", seconds=seconds)[0]

    def duration(self, path: str) -> float:
        """A video's seconds, by its packets."""
        return self._ask(path, task="duration")

    def recording_date(self, path: str) -> str:
        """As YYYY-MM-DD; empty if the file does not say."""
        return self._ask(path, task="date")

    def is_plain(self, path: str) -> bool:
        """Whether a browser that can play the video shows the same frames at the same times as `read` gives."""
        return self._ask(path, task="is_plain")

    def write_clip(self, path: str, start: float, end: float, out: Path, preview: bool = False) -> None:
        """Encodes that stretch into the file `out`, which must exist. A `preview` is small, and plays as it grows."""
        deadline = self.deadline + _SECONDS_TO_ENCODE_A_SECOND * (end - start)
        self._ask(path, task="clip", start=start, end=end, out=str(out.absolute()), preview=preview, deadline=deadline)

    def close(self) -> None:
        """Ends any read that is under way in another thread, and refuses all later ones."""
        self._closed = True
        for decoder in list(self._busy):
            decoder.kill()

    def _ask(self, path: str, **arguments: Any) -> Any:
        if self._closed:
            raise MediaError(path, "the reader has been closed", MediaErrorKind.CRASHED)
        decoder = _idle_decoders.take(path)
        self._busy.add(decoder)
        request = {"path": str(Path(path).absolute()), "deadline": self.deadline, **arguments}
        try:
            answer = decoder.ask(path, request)
            _idle_decoders.put_back(decoder)  # Only after a whole exchange: an interrupted one leaves pixels unread.
        except TimeoutError:
            reason = f"the decoder did not finish within {request['deadline']:g} s (data.deadline)"
            answer = MediaError(path, reason, MediaErrorKind.TIMED_OUT)
            decoder.close()
        except (EOFError, ConnectionError):
            answer = MediaError(path, f"the decoder crashed ({decoder.cause_of_death()})", MediaErrorKind.CRASHED)
            decoder.close()
        finally:
            self._busy.discard(decoder)
        if isinstance(answer, MediaError):
            raise answer
        return answer


_default_reader = Reader()


def read_frames(path: str | os.PathLike[str], num_frames: int) -> torch.Tensor:
    """Upright uint8 (T, 3, H, W): the middle frame of each of `num_frames` equal stretches of time."""
    import torch

    if not isinstance(num_frames, (int, np.integer)) or not 1 <= num_frames <= limits.FRAMES:
        raise ConfigError(f"num_frames must be a whole number from 1 to {limits.FRAMES:,}, not {num_frames!r}.")
    frames = _default_reader.read(str(expand(path)), uniform_positions(num_frames)[0])
    return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous()
