"""Indexing a long video from cold: another checkout of freezeframe against this one with `eval.precision=fast`.

The video is a table's clips in a row, repeated. Frame reuse looks only at the last few seconds, so repeats do not help.

git worktree add ../released 25f1043
python -m benchmarks.indexing ../shared/data/fullrate/captions.csv ../released --minutes 60
"""

from __future__ import annotations

import argparse
import tempfile
from fractions import Fraction
from itertools import count
from pathlib import Path
from typing import Any, Iterator

import av

from benchmarks.timing import cost_of
from freezeframe.core.host import processor_name
from freezeframe.datasets import Source
from freezeframe.datasets.registry import open_first

MODEL, WIDTH, HEIGHT, RATE = "google/siglip2-base-patch16-224", 640, 360, 25


def frames_of(paths: list[str]) -> Iterator[av.VideoFrame]:
    """At one size and frame rate."""
    for path in paths:
        with av.open(path) as container:
            shown = 0
            for frame in container.decode(video=0):
                while shown <= frame.time * RATE:
                    shown += 1
                    yield frame.reformat(WIDTH, HEIGHT, "yuv420p")


def write_joined(paths: list[str], out: Path) -> None:
    with av.open(str(out), "w") as container:
        stream: Any = container.add_stream("libx264", rate=RATE, options={"preset": "veryfast"})
        stream.width, stream.height = WIDTH, HEIGHT
        for number, frame in enumerate(frames_of(paths)):
            frame.pts, frame.time_base, frame.pict_type = number, Fraction(1, RATE), av.video.frame.PictureType.NONE
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_repeated(source: Path, out: Path, minutes: float) -> None:
    with av.open(str(source)) as joined, av.open(str(out), "w") as container:
        original: Any = joined.streams.video[0]
        stream = container.add_stream_from_template(original)
        for repeat in count():
            joined.seek(0)
            for packet in filter(lambda packet: packet.size, joined.demux(original)):
                packet.pts += repeat * original.duration
                packet.dts += repeat * original.duration
                if packet.dts * original.time_base >= 60 * minutes:
                    return
                packet.stream = stream
                container.mux(packet)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("checkout", type=Path, help="The baseline, which runs with its defaults.")
    parser.add_argument("--minutes", type=float, default=60)
    arguments = parser.parse_args()
    catalogue, _ = open_first(Source(path=arguments.table), ["train"])
    with tempfile.TemporaryDirectory() as folder:
        joined, library = Path(folder, "joined.mp4"), Path(folder, "library")
        library.mkdir()
        write_joined(catalogue.paths.to_pylist(), joined)
        write_repeated(joined, library / "long.mp4", arguments.minutes)
        command = ("index", MODEL, str(library), "--out")
        ours = cost_of(*command, f"{folder}/ours", "eval.precision=fast").seconds
        theirs = cost_of(*command, f"{folder}/theirs", checkout=arguments.checkout).seconds
    print(f"{processor_name()}: {arguments.minutes:g} minutes of video take {theirs:.0f} s in {arguments.checkout},")
    print(f"and {ours:.0f} s with eval.precision=fast ({theirs / ours:.2f}x)")


if __name__ == "__main__":
    main()
