"""The default reader: a video's frames, at the times and in the form in which a player shows them."""

from __future__ import annotations

from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Iterator, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from freezeframe.media.containers import ContainerFamily, inspect_file, stated_crop
from freezeframe.media.geometry import (
    BT2020_MATRIX,
    HLG,
    PQ,
    WIDE_PRIMARIES,
    Crop,
    Orientation,
    Sides,
    display_size,
    over_white,
    require_usual_size,
    to_standard_range,
    yuv_to_rgb,
)
from freezeframe.media.packets import (
    HeldPackets,
    SoughtPackets,
    TimedPackets,
    UntimedError,
    demux,
    main_video_stream,
    media_errors,
    open_container,
)
from freezeframe.media.scanning import PacketTable, Recording, ScannedPackets

HELD_BYTES = 8 << 20
_SECONDS_UNNOTICED = 0.25  # Reordered frames often start a clock this little after zero.


class Video:
    """A video file. What is learned about it is kept, so that a long one may be read piece by piece."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.family = inspect_file(path)
        self._container: Any = None
        self._stream: Any = None
        self._packets: TimedPackets | ScannedPackets | None = None
        self._table: PacketTable | None = None  # Only for a file that had to be scanned.
        self._display: Display | None = None

    def close(self) -> None:
        """Lets go of the file. It is opened again if need be."""
        if self._container is not None:
            self._container.close()
        self._container = self._stream = self._packets = None

    @property
    def seconds(self) -> float:
        """The duration that positions are shares of."""
        with media_errors(self.path):
            return self._opened().seconds

    @property
    def frame_rate(self) -> float:
        with media_errors(self.path):
            self._opened()
        return float(self._stream.average_rate or self._stream.guessed_rate or 25)

    @property
    def recordings(self) -> list[Recording]:
        """How the file's timestamps relate to times from its first frame."""
        with media_errors(self.path):
            packets = self._opened()
        if isinstance(packets, TimedPackets):
            return [Recording(0, float(packets.first_tick * self._stream.time_base))]
        assert self._table is not None
        return self._table.recordings

    @property
    def has_one_timeline(self) -> bool:
        """Whether it has a single video stream, whose clock never jumps."""
        return len(self.recordings) == 1 and len(self._container.streams.video) == 1

    @property
    def is_plain(self) -> bool:
        """Whether all players show the same frame at the same time. They differ over a clock that starts late."""
        starts = (self.recordings[0].clock_offset, (self._container.start_time or 0) / av.time_base)
        return self.has_one_timeline and max(map(abs, starts)) <= _SECONDS_UNNOTICED

    def seek_in(self, container: Any, seconds: float) -> None:
        """Moves another container of this file to a place at or before that time."""
        if self._table is None or len(self.recordings) == 1:
            container.seek(int((seconds + self.recordings[0].clock_offset) * av.time_base), backward=True)
            return
        # A timestamp may come in several recordings, but a byte only in one.
        earlier = self._table.packet_of_frame[self._table.times.starts <= seconds]
        container.seek(int(np.nan_to_num(self._table.offsets[earlier]).max(initial=0)), unsupported_byte_offset=True)

    @property
    def display(self) -> Display:
        if self._display is None:
            next(self.frames([0.0], []))
        assert self._display is not None
        return self._display

    def frames(self, positions: Sequence[float], sides: Sides) -> Iterator[list[np.ndarray]]:
        """At each of the rising shares of the duration, the frame on show: uint8 (H, W, 3) for each short side."""
        previous, pixels = None, []
        with media_errors(self.path):
            for frame in self._decoded(positions):
                if self._display is None:
                    self._display = self._display_for(frame)
                if frame is not previous:
                    previous, pixels = frame, self._display(frame, sides)
                yield pixels

    def _decoded(self, positions: Sequence[float]) -> Iterator[Any]:
        done = 0
        if isinstance(packets := self._opened(), TimedPackets):
            # Seeking can fail, or land on a false key frame, in a file that plays from its start.
            with suppress(UntimedError, av.FFmpegError):
                for frame in packets.frames_at(positions):
                    yield frame
                    done += 1
                return
            packets = self._scanned()
        yield from packets.frames_at(positions[done:])

    def _opened(self) -> TimedPackets | ScannedPackets:
        if self._packets is None and self._table is None:
            container, stream = self._reopen()
            kind = HeldPackets if Path(self.path).stat().st_size <= HELD_BYTES else SoughtPackets
            with suppress(UntimedError, av.FFmpegError):
                self._packets = kind(container, stream)
        return self._packets or self._scanned()

    def _scanned(self) -> ScannedPackets:
        if self._table is None:
            self._table = PacketTable(self.path, *self._reopen())
        self._packets = ScannedPackets(self.path, self._table, self._reopen)
        return self._packets

    def _reopen(self) -> tuple[Any, Any]:
        if self._container is not None:
            self._container.close()
        self._container = open_container(self.path, self.family)
        self._stream = main_video_stream(self.path, self.family, self._container)
        return self._container, self._stream

    def _display_for(self, frame: Any) -> Display:
        stream = self._stream
        # A header may be silent about the size, or wrong.
        require_usual_size(self.path, frame.width, frame.height, float(stream.sample_aspect_ratio or 1))
        place = [one.index for one in self._container.streams.video].index(stream.index)
        track = stream.id if self.family is ContainerFamily.MP4 else place
        crop = stated_crop(self.path, self.family, track, frame.width, frame.height)
        require_usual_size(self.path, crop.width, crop.height)
        return Display(stream, frame, crop)


def count_frames(path: str) -> int:
    """From the packets, without decoding; at least one."""
    family = inspect_file(path)
    with media_errors(path), closing(open_container(path, family)) as container:
        packets = demux(container, main_video_stream(path, family, container))
        return max(1, sum(not packet.is_discard for packet in packets))


_FULL_RANGE = 2
# From version 17, PyAV's scaler reads a frame's matrix and range, and starts threads. Earlier ones must be told those.
_READS_TAGS = int(av.__version__.partition(".")[0]) >= 17
_MATRIX_NAMES = {1: "ITU709", 4: "FCC", 7: "SMPTE240M"}


class Display:
    """How to show a stream's frames. All are laid out as the first is, even if the stream changes its size."""

    def __init__(self, stream: Any, first: Any, crop: Crop) -> None:
        self.crop = crop
        self.orientation = _orientation(first)
        self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._size = first.width, first.height
        self._transfer = int(stream.codec_context.color_trc)
        self._primaries = int(stream.codec_context.color_primaries)
        self._maps_colours = (
            self._transfer in (PQ, HLG) or self._primaries in WIDE_PRIMARIES or first.colorspace == BT2020_MATRIX
        )
        self._has_alpha = first.format.has_palette or any(part.is_alpha for part in first.format.components)

    @property
    def only_rotates(self) -> bool:
        """Whether a decoder that knows of nothing but rotation would show the same."""
        return self.crop == (0, 0, *self._size) and not self.orientation.is_mirrored and not self._maps_colours

    def __call__(self, frame: Any, sides: Sides) -> list[np.ndarray]:
        """uint8 (H, W, 3) for each short side."""
        return [self.orientation.apply(self._scaled(frame, side)) for side in sides]

    def _scaled(self, frame: Any, side: int | None) -> np.ndarray:
        crop = self.crop
        width, height = display_size(crop.width, crop.height, self.pixel_aspect, side)
        # The scaler cannot crop, so the whole frame is scaled as its visible part must be.
        whole_width = round(self._size[0] * width / crop.width)
        whole_height = round(self._size[1] * height / crop.height)
        left = min(round(crop.left * width / crop.width), whole_width - width)
        top = min(round(crop.top * height / crop.height), whole_height - height)
        scaler = _scaler(side, frame.format.name, frame.colorspace, frame.color_range)
        pixels = self._rgb(scaler, frame, whole_width, whole_height)
        return pixels[top : top + height, left : left + width]

    def _rgb(self, scaler: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
        if self._maps_colours:
            # FFmpeg's own tone mapping is missing from PyAV 12, and takes seconds to set up in later versions.
            return to_standard_range(_signal(scaler, frame, width, height), self._transfer, self._primaries)
        layout = "rgba" if self._has_alpha else "rgb24"
        pixels = scaler.reformat(frame, width, height, layout, **_conversion(frame)).to_ndarray()
        return over_white(pixels) if self._has_alpha else pixels


@lru_cache(maxsize=32)
def _scaler(side: int | None, pixel_format: str, matrix: int, colour_range: int) -> VideoReformatter:
    """Setting one up costs as much as scaling a small frame, so clips of one kind share it.

    PyAV 12's keeps the matrix and range that it was last given, which is why those tell kinds apart.
    """
    return VideoReformatter()


def _orientation(frame: Any) -> Orientation:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    return Orientation() if matrix is None else Orientation.of_display_matrix(np.frombuffer(bytes(matrix), np.int32))


def _conversion(frame: Any) -> dict[str, Any]:
    if _READS_TAGS:
        return {"threads": 1}
    if frame.format.is_rgb:
        return {}
    return {
        "src_colorspace": _MATRIX_NAMES.get(frame.colorspace, "ITU601"),
        "dst_colorspace": "ITU601",  # Only a difference between the two makes it heed the first.
        "src_color_range": "JPEG" if frame.color_range == _FULL_RANGE else "MPEG",
    }


def _signal(scaler: VideoReformatter, frame: Any, width: int, height: int) -> np.ndarray:
    """float32 (H, W, 3): red, green and blue as they were coded, from 0 to 1."""
    options = {"threads": 1} if _READS_TAGS else {}
    if frame.format.is_rgb:
        return scaler.reformat(frame, width, height, "rgb48le", **options).to_ndarray() / np.float32(65535)
    scaled: Any = scaler.reformat(frame, width, height, "yuv444p16le", **options)
    planes = [np.frombuffer(plane, "<u2").reshape(height, -1)[:, :width] for plane in scaled.planes]
    # PyAV 12 narrows the range of the formats whose very name says that it is full.
    narrowed = not _READS_TAGS and frame.format.name.startswith("yuvj")
    full_range = frame.color_range == _FULL_RANGE and not narrowed
    return yuv_to_rgb(np.stack(planes, axis=-1), frame.colorspace, full_range)
