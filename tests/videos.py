"""Generated video files, whose frames encode their own numbers."""

import csv
import struct
import sys
from fractions import Fraction

import av
import numpy as np

from freezeframe.media import decoding, packets, pyav_reader, reading

BITS = 12


def numbered(number, height=48, width=96):
    """uint8 (H, W, 3). The top half is the number in binary, as black and white bars. The bottom half moves."""
    frame = np.empty((height, width, 3), np.uint8)
    frame[:] = (255 * ((number >> (np.arange(width) * BITS // width)) & 1))[:, None]
    frame[height // 2 :] = (128 + 100 * np.sin((np.arange(width) + number) / 5))[:, None]
    return frame


def numbers_in(frames):
    """The numbers that `numbered` frames encode, from an array (T, H, W, 3) or a tensor (T, 3, H, W)."""
    frames = frames.permute(0, 2, 3, 1).numpy() if hasattr(frames, "permute") else frames
    middles = ((np.arange(BITS) + 0.5) * frames.shape[2] / BITS).astype(int)
    return ((frames[:, frames.shape[1] // 4, middles, 1] > 128) @ (1 << np.arange(BITS))).tolist()


def write(path, frames, codec="libx264", times=None, pix_fmt="yuv420p", options=None, muxer=None, prepare=None):
    """`frames` are arrays, or a count of numbered ones. `times` are in tenths of a second."""
    frames = map(numbered, range(frames)) if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=10, options=options or {})
        stream.pix_fmt = pix_fmt
        for number, pixels in enumerate(frames):
            if number == 0:
                stream.height, stream.width = pixels.shape[:2]
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 10)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_subtitles(path, cues):
    """From (start, end, text), in the format of the path's extension."""
    import pysubs2  # A machine that runs only the tests of its GPU need not have it.

    pysubs2.load_from_whisper([{"start": start, "end": end, "text": text} for start, end, text in cues]).save(str(path))


def write_audio_only(path):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("aac", rate=16000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 16000
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_with_audio(path, samples, rate=16000):
    """A grey clip with float (channels, n) samples, stored without loss."""
    layout = "mono" if len(samples) == 1 else "stereo"
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=10)
        audio = container.add_stream("pcm_f32le", rate=rate)
        video.width = video.height = 16
        audio.codec_context.layout = layout
        container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((16, 16, 3), 128, np.uint8), format="rgb24")))
        container.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), format="fltp", layout=layout)
        frame.sample_rate = rate
        container.mux(audio.encode(frame))
        container.mux(audio.encode(None))
    return path


def write_with_tones(path, count, first_frame=0, video_starts=0.0, audio_starts=0.0, codecs=("libx264", "aac")):
    """Numbered frames, ten a second, with a tone of 400 Hz, and 200 more for each ten frames. Times are seconds."""
    with av.open(str(path), "w") as container:
        video = container.add_stream(codecs[0], rate=10, options={"g": "15"})
        video.height, video.width = numbered(0).shape[:2]
        audio = container.add_stream(codecs[1], rate=48000)
        lead = round(10 * (video_starts - audio_starts))
        for step in range(-lead, count):
            if step >= 0:
                frame = av.VideoFrame.from_ndarray(numbered(first_frame + step), format="rgb24")
                frame.pts, frame.time_base = round(10 * video_starts) + step, Fraction(1, 10)
                container.mux(video.encode(frame))
            pitch = 400 + 200 * ((first_frame + step) // 10) if step >= 0 else 100
            wave = (0.5 * np.sin(2 * np.pi * pitch * np.arange(4800) / 48000)).astype(np.float32)
            samples = av.AudioFrame.from_ndarray(np.stack([wave, wave]), format="fltp", layout="stereo")
            samples.sample_rate, samples.time_base = 48000, Fraction(1, 48000)
            samples.pts = 4800 * (round(10 * video_starts) + step)
            container.mux(audio.encode(samples))
        container.mux(video.encode(None))
        container.mux(audio.encode(None))
    return path


def pitches_in(path):
    """The strongest frequency in the middle of each second of a file's audio, to the nearest 100 Hz."""
    audio = decoding.decode_audio(str(path), 600)
    middles = (audio[start + 4000 : start + 12000] for start in range(0, len(audio) - 12000, 16000))
    return [round(2 * int(np.abs(np.fft.rfft(middle)).argmax()), -2) for middle in middles]


def set_rotation(path, clockwise, mirrored=False):
    """Rewrites an MP4's display matrix, as a phone would have set it. Mirroring comes before the rotation."""
    data = bytearray(path.read_bytes())
    cos, sin = (round(f(np.radians(clockwise))) << 16 for f in (np.cos, np.sin))
    start = data.index(b"tkhd") + 44
    sign = -1 if mirrored else 1
    data[start : start + 36] = struct.pack(">9i", sign * cos, sign * sin, 0, -sin, cos, 0, 0, 0, 1 << 30)
    path.write_bytes(data)


def decode(path, positions, short_side=None):
    """uint8 (T, H, W, 3), decoded in this process so that a test can patch the reader."""
    return decoding.decode(path, positions, [short_side])[0]


def force_strategy(strategy, monkeypatch):
    """Makes `decode` read every file in one way: "buffered", "seeked" or "scanned"."""

    def reject_timestamps(container, stream):
        raise packets.TimestampError

    monkeypatch.setattr(decoding, "_cache", decoding._VideoCache())
    monkeypatch.setattr(pyav_reader, "MAX_BUFFERED_BYTES", 0 if strategy == "seeked" else 1 << 40)
    if strategy == "scanned":
        monkeypatch.setattr(packets, "BufferedPackets", reject_timestamps)


def use_decoder(monkeypatch, script):
    """Makes every `Reader` start that script as its decoder."""
    monkeypatch.setattr(reading, "DECODER_COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(reading, "_pool", reading._DecoderPool())


def decode_all(path):
    with av.open(str(path), metadata_errors="ignore") as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def write_table(path, rows, header=("video", "caption")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def library(folder, count):
    """Clips of drifting coloured blocks, and their table, whose path is returned."""
    folder.mkdir(exist_ok=True)
    rows = []
    for number in range(count):
        blocks = np.random.default_rng(number).integers(256, size=(4, 6, 3), dtype=np.uint8)
        picture = blocks.repeat(8, axis=0).repeat(8, axis=1)
        write(folder / f"clip{number:02d}.mp4", [np.roll(picture, 3 * shift, axis=1) for shift in range(6)])
        rows += [(f"clip{number:02d}.mp4", text) for text in (f"clip n{number}", f"here is n{number} once more")]
    return write_table(folder / "captions.csv", rows)


def scenes(count, frames_each):
    """Frames of `count` still scenes of coloured blocks."""
    blocks = np.random.default_rng(0).integers(256, size=(count, 4, 6, 3), dtype=np.uint8)
    return blocks.repeat(frames_each, axis=0).repeat(8, axis=1).repeat(8, axis=2)
