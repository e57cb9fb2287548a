"""Decoding in child processes, so that no file can hang or crash a run."""

from __future__ import annotations

import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

import numpy as np

from freezeframe.core import limits
from freezeframe.core.archives import Member, locate
from freezeframe.core.clips import ClipRef
from freezeframe.core.console import logger
from freezeframe.core.cues import Cue
from freezeframe.core.errors import ConfigError, FreezeframeError, MediaError, MediaErrorKind
from freezeframe.core.fingerprints import file_state, size_of
from freezeframe.core.plugins import require
from freezeframe.core.remote import objects
from freezeframe.core.remote.clips import local_clip
from freezeframe.core.remote.files import Object
from freezeframe.core.remote.paths import user_path
from freezeframe.core.remote.urls import is_url
from freezeframe.core.signals import blocked_signals
from freezeframe.media.frames import Shortcuts, ShortSides, is_picture, uniform_positions
from freezeframe.media.streams import StreamFacts

if TYPE_CHECKING:
    import torch

# This avoids `multiprocessing`, because a DataLoader's workers are daemons and may not start its processes.
DECODER_COMMAND = [sys.executable, "-m", "freezeframe.media.decoding"]
IDLE_DECODER_SECONDS = 120.0
_STARTUP_TIMEOUT_SECONDS = 120.0
_SHORTEST_TIMEOUT_SECONDS = 1e-3  # To a socket, zero would mean not to block.
_TRANSCODE_TIMEOUT_FACTOR = 30.0  # Transcoding may take this many seconds for each second of video.
_SLOW_DISK_BYTES_A_SECOND = 10e6
_TOLERATED_OVERRUN_SECONDS = 0.5  # Annotators round their times.
_MAX_OVERRUN_WARNINGS = 20
_overruns: set[ClipRef] = set()


class BlockRequest(NamedTuple):
    """A decoder's question for the bytes of a remote video."""

    position: int


class _Decoder:
    """One child process, and a socket to it."""

    def __init__(self) -> None:
        self._last_used = time.monotonic()
        self.last_path = ""
        self._socket, child_socket = socket.socketpair()
        search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with child_socket, blocked_signals():
            self._process = subprocess.Popen(
                DECODER_COMMAND,
                stdin=child_socket.fileno(),
                stdout=child_socket.fileno(),
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), "OPENBLAS_NUM_THREADS": "1"},
            )
        self.close = weakref.finalize(self, self._terminate, self._process, self._socket, os.getpid())
        try:
            self._receive(_STARTUP_TIMEOUT_SECONDS)
        except (OSError, EOFError):
            self.close()
            raise FreezeframeError(
                f"The decoder process did not start. See why by running: {' '.join(DECODER_COMMAND)}"
            ) from None

    @staticmethod
    def _terminate(process: subprocess.Popen[bytes], channel: socket.socket, parent_pid: int) -> None:
        channel.close()
        # A forked worker inherits this object, but the process is still its parent's.
        if os.getpid() == parent_pid:
            process.kill()
            process.wait()

    def ask(self, task: str, arguments: dict[str, Any], deadline: float, remote: Object | None = None) -> Any:
        """What the function `task` of `decoding` returns, or the MediaError that it raises.

        Meanwhile it may ask for blocks of the `remote` object. Fetching those does not count against the deadline.
        """
        message: Any = (task, arguments, deadline, remote and remote.status)
        while True:
            self._socket.sendall(pickle.dumps(message))
            start = time.monotonic()
            reply = self._receive(deadline)
            self._last_used = time.monotonic()
            if remote is None or not isinstance(reply, BlockRequest):
                return reply
            deadline = max(deadline - (self._last_used - start), _SHORTEST_TIMEOUT_SECONDS)
            message = remote.block_at(reply.position)

    def _receive(self, timeout: float) -> Any:
        self._socket.settimeout(timeout)
        with self._socket.makefile("rb") as replies:
            return pickle.load(replies)

    def is_ready(self) -> bool:
        """Whether it can take a request. If it died while idle, the next file must not be blamed."""
        # An idle decoder exits by itself, so one that is close to doing so is not reused.
        return time.monotonic() - self._last_used < IDLE_DECODER_SECONDS / 2 and self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def exit_reason(self) -> str:
        status = self._process.wait()
        return signal.Signals(-status).name if status < 0 else f"status {status}"


class _DecoderPool:
    """Starting a decoder takes longer than reading most clips, so all of a process's readers share them."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # A forked process must not use its parent's decoders.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Decoder] = []

    def acquire(self, path: str) -> _Decoder:
        """Prefers the decoder that read this file last, because it still has the file open."""
        with self._lock:
            while self._idle:
                paths = [decoder.last_path for decoder in self._idle]
                decoder = self._idle.pop(paths.index(path) if path in paths else 0)
                if decoder.is_ready():
                    return decoder
        return _Decoder()

    def release(self, decoder: _Decoder) -> None:
        with self._lock:
            self._idle.append(decoder)


_pool = _DecoderPool()


class Reader:
    """Reads frames in a child process that is replaced if it crashes or misses its deadline.

    `read`, `read_sizes` and `read_audio` take the key of any clip, so also of a segment.
    Concurrent reads, in threads or in DataLoader workers, each get a child of their own.
    """

    def __init__(self, library: str = "pyav", deadline: float = 60.0, shortcuts: Shortcuts | None = None) -> None:
        if library == "decord":
            require("decord", "data.reader=decord")
        self.library, self.deadline = library, deadline
        self._shortcuts = shortcuts or Shortcuts()
        self._busy: set[_Decoder] = set()
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.library, self.deadline, self._shortcuts)

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        """Upright uint8 (len(positions), H, W, 3), downscaled to `short_side` if larger."""
        return self.read_sizes(path, positions, [short_side])[0]

    def read_sizes(self, path: str, positions: Sequence[float], sides: ShortSides) -> list[np.ndarray]:
        """What `read` returns for each of those short sides, from decoding once."""
        clip = ClipRef.from_key(path)
        earliest = 0.0
        if clip.start is not None:
            earliest, *positions = clip.positions_in_file([0, *positions], self._duration_under(clip))
        request: dict[str, Any] = {"positions": list(map(float, positions)), "sides": sides, "reader": self.library}
        return self._ask("decode", clip, earliest=earliest, **request, **self._shortcuts._asdict())

    def read_audio(self, path: str, seconds: float) -> np.ndarray:
        """float32 (n,): the first `seconds` in mono at 16 kHz. It is empty for silence or no audio."""
        clip = ClipRef.from_key(path)
        if clip.start is not None:
            seconds = min(seconds, clip.end_within(self._duration_under(clip)) - clip.start)
        return self._ask("decode_audio", clip, seconds=seconds, start=clip.start)

    def _duration_under(self, segment: ClipRef) -> float:
        """The duration of a segment's file."""
        if is_picture(segment.path):
            raise MediaError(segment.key, "it is a picture, which has no start and end times")
        duration = self._ask("duration", segment, skip_loop_filter=self._shortcuts.skip_loop_filter)
        require_within(segment, duration)
        return duration

    def duration(self, path: str) -> float:
        """In seconds, from the packets' timestamps and not from the header."""
        return self._ask("duration", ClipRef(path), skip_loop_filter=self._shortcuts.skip_loop_filter)

    def recording_date(self, path: str) -> str:
        """As YYYY-MM-DD; empty if the file's metadata has none."""
        return self._ask("recording_date", ClipRef(path))

    def subtitle_tracks(self, path: str) -> list[list[Cue]]:
        """Their cues lie all through the file, so a large one gets more time."""
        return self._ask("subtitle_tracks", ClipRef(path), (size_of(file_state(path)) or 0) / _SLOW_DISK_BYTES_A_SECOND)

    def stream_facts(self, path: str) -> StreamFacts | None:
        """None for an animated picture."""
        return self._ask("stream_facts", ClipRef(path))

    def transcode(self, path: str, start: float, end: float, out: Path, preview: bool = False) -> None:
        """Transcodes a segment into the file `out`, which must exist. A `preview` is small, and plays as it grows."""
        extra = _TRANSCODE_TIMEOUT_FACTOR * (end - start)
        self._ask("transcode", ClipRef(path), extra, start=start, end=end, out=str(out.absolute()), preview=preview)

    def close(self) -> None:
        """Ends any read that is under way in another thread, and refuses all later ones."""
        self._closed = True
        for decoder in list(self._busy):
            decoder.kill()

    def _ask(self, task: str, clip: ClipRef, extra_seconds: float = 0.0, **arguments: Any) -> Any:
        """The decoder knows only the clip's file, but an error names the clip."""
        if self._closed:
            raise MediaError(clip.key, "the reader has been closed", MediaErrorKind.CRASHED)
        deadline = self.deadline + extra_seconds
        if not is_url(clip.path):
            _unpack_ahead(clip.path)
            return self._ask_decoder(task, clip, {"path": str(Path(clip.path).absolute()), **arguments}, deadline)
        try:
            with local_clip(clip.path) as local:
                if isinstance(local, Object):
                    return self._ask_decoder(task, clip, {"path": local.url, **arguments}, deadline, local)
                return self._ask_decoder(task, clip, {"path": local, **arguments}, deadline)
        except OSError as error:
            from freezeframe.media.containers import missing_error  # It imports PyAV.

            raise MediaError(clip.key, missing_error(clip.path, error).reason, MediaErrorKind.MISSING) from None

    def _ask_decoder(
        self, task: str, clip: ClipRef, arguments: dict[str, Any], deadline: float, remote: Object | None = None
    ) -> Any:
        decoder = _pool.acquire(clip.path)
        decoder.last_path = clip.path
        self._busy.add(decoder)
        try:
            reply = decoder.ask(task, arguments, deadline, remote)
        except socket.timeout:
            decoder.close()
            reason = f"the decoder did not finish within {deadline:g} s (data.deadline)"
            raise MediaError(clip.key, reason, MediaErrorKind.TIMED_OUT) from None
        except (EOFError, ConnectionError, pickle.UnpicklingError):
            reason = f"the decoder crashed ({decoder.exit_reason()})"
            decoder.close()
            raise MediaError(clip.key, reason, MediaErrorKind.CRASHED) from None
        except (OSError, FreezeframeError):  # It is still waiting for a block.
            decoder.close()
            raise
        finally:
            self._busy.discard(decoder)
        _pool.release(decoder)  # It is reused only after a complete reply, or unread bytes would remain.
        if isinstance(reply, MediaError):
            raise MediaError(clip.key, reply.reason, reply.kind)
        return reply


def _unpack_ahead(path: str) -> None:
    """If the copy of a Parquet file must be made again, that is not left to a decoder, which has a deadline."""
    member = Member.of(path)
    if member is not None and member.column:
        with suppress(OSError):  # The decoder meets it too, and names it.
            locate(member)


def require_within(segment: ClipRef, duration: float) -> None:
    """Raises for a segment that starts after its video, and warns of one that only ends after it."""
    if (segment.start or 0) >= duration:
        raise MediaError(segment.key, f"it starts at {segment.start or 0:g} s, but the video lasts {duration:.2f} s")
    # The first 30 s of a shorter video are all of it, as DiDeMo's protocol intends.
    overruns = bool(segment.start) and (segment.end or 0) > duration + _TOLERATED_OVERRUN_SECONDS
    # Benchmarks have hundreds of such segments, so only the first few are named.
    if overruns and len(_overruns) < _MAX_OVERRUN_WARNINGS and segment not in _overruns:
        _overruns.add(segment)
        more = " Further ones are not named." if len(_overruns) == _MAX_OVERRUN_WARNINGS else ""
        logger.warning(f"{segment.key} ends after its video, which lasts {duration:.2f} s, so it is cut there.{more}")


def read_frames(
    path: str | os.PathLike[str], num_frames: int, start: float | str | None = None, end: float | str | None = None
) -> torch.Tensor:
    """Upright uint8 (T, 3, H, W): the middle frame of each of `num_frames` equal parts.

    `start` and `end`, in seconds or as clock times, limit it to a segment.
    """
    import torch

    if not isinstance(num_frames, (int, np.integer)) or not 1 <= num_frames <= limits.FRAMES:
        raise ConfigError(f"num_frames must be a whole number from 1 to {limits.FRAMES:,}, not {num_frames!r}.")
    objects.forget()
    frames = Reader().read(
        ClipRef.of(str(user_path(os.fspath(path))), start, end).key, uniform_positions(num_frames)[0]
    )
    return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous()
