"""Hits as an editor's timeline."""

from fractions import Fraction
from pathlib import Path
from urllib.parse import unquote, urlsplit
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image

from freezeframe import make_index, open_index
from freezeframe.core.errors import ConfigError, StorageError
from tests import videos

otio = pytest.importorskip("opentimelineio")

NTSC_FILM, NTSC = Fraction(24000, 1001), Fraction(30000, 1001)
# Each file's rate and timecode, and the number of frames that comes before that timecode.
FILES = {
    "film.mp4": (NTSC_FILM, "", 0),
    "film camera.mov": (NTSC_FILM, "01:00:00:05", 86_405),
    "pal \"<é>' & #1\n.mp4": (Fraction(25), "", 0),
    "ntsc.mkv": (NTSC, "", 0),
    "ntsc camera.mov": (NTSC, "01:00:00;00", 107_892),
    "slow.mp4": (Fraction(10), "", 0),
}
SPANS = [(0, 1), (7, 31), (1, 2), (1799, 1803), (1770, 1810)]  # Drop-frame timecode skips two labels at 1,800.


def write(path, rate, timecode):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "ultrafast"})
        stream.width = stream.height = 16
        container.metadata.update({"timecode": timecode} if timecode else {})
        frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 99, np.uint8), format="rgb24").reformat(
            format="yuv420p"
        )
        for frame.pts in range(1810):
            frame.time_base = 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


@pytest.fixture(scope="module")
def index(tmp_path_factory, trained):
    library = tmp_path_factory.mktemp("timelines") / "library"
    library.mkdir()
    for name, (rate, timecode, _) in FILES.items():
        write(library / name, rate, timecode)
    videos.write_with_tones(library / "sound.mp4", 20)
    Image.new("RGB", (16, 16)).save(library / "still.png")
    make_index(trained, library, library.with_name("index"), {"backend": "cpu", "index.window": 200})
    return open_index(library.with_name("index"))


def hit_in(index, name, **times):
    return {**next(hit for hit in index.search("clip", 99) if Path(hit["path"]).name == name), **times}


def read_back(path, rate):
    """Each clip's URL, its first frame and its end in the file, and its first frame in the timeline."""
    if path.suffix == ".fcpxml":  # OpenTimelineIO's reader rounds the rate.
        root = ElementTree.parse(path).getroot()
        for clip in root.iterfind(".//spine/asset-clip"):
            start, length, offset = (Fraction(clip.get(name)[:-1]) * rate for name in ("start", "duration", "offset"))
            yield root.find(f".//asset[@id='{clip.get('ref')}']").get("src"), start, start + length, offset
        return
    timeline = otio.adapters.read_from_file(str(path), **({"rate": float(rate)} if path.suffix == ".edl" else {}))
    for clip in timeline.video_tracks()[0]:
        times = clip.source_range.start_time, clip.source_range.end_time_exclusive(), clip.range_in_parent().start_time
        yield (clip.media_reference.target_url, *(time.value_rescaled_to(float(rate)) for time in times))


@pytest.mark.parametrize("form", ["otio", "fcpxml", "edl"])
@pytest.mark.parametrize("name", list(FILES)[:-1], ids=range(5))
def test_a_timeline_reads_back_frame_exact(index, form, name):
    rate, _, origin = FILES[name]
    hits = [hit_in(index, name, start=round(float(a / rate), 3), end=round(float(b / rate), 3)) for a, b in SPANS]
    urls, *frames = zip(*read_back(index.save_timeline(hits, f"a.{form}"), rate))
    assert {unquote(urlsplit(url).path) for url in urls} == {str(index.library / name)}
    starts, ends = origin + np.array(SPANS).T
    assert frames == [tuple(starts), tuple(ends), (0, *np.cumsum(ends - starts)[:-1])]


def test_an_edl_has_the_files_own_kind_of_timecode(index):
    for name, labels in (("ntsc.mkv", "00:00:00:00 00:01:00:00"), ("ntsc camera.mov", "01:00:00;00 01:01:00;02")):
        text = index.save_timeline([hit_in(index, name, start=0, end=60.06)], f"{name}.edl").read_text()
        assert labels in text
        assert ("FCM: DROP FRAME" in text) == (";" in labels)


def test_sound_comes_along_where_there_is_some(index):
    hits = [hit_in(index, "slow.mp4"), hit_in(index, "sound.mp4")]
    (track,) = otio.adapters.read_from_file(str(index.save_timeline(hits, "a.otio"))).audio_tracks()
    assert [item.schema_name() for item in track] == ["Gap", "Clip"]
    assets = ElementTree.parse(index.save_timeline(hits, "a.fcpxml")).iterfind(".//asset")
    assert [asset.get("hasAudio") for asset in assets] == ["0", "1"]


@pytest.mark.parametrize(
    ("names", "out", "message"),
    [
        (["film.mp4", "ntsc.mkv"], "a.edl", "these files have 23.976.* 29.97"),
        (["slow.mp4"], "a.edl", "these files have 10"),
        (["still.png"], "a.otio", "still.png is not one"),
        (["film.mp4"], "a.aaf", "one of otio, fcpxml, edl"),
        ([], "a.otio", "from 1 to 999 hits"),
    ],
)
def test_what_no_timeline_can_hold_is_refused(index, names, out, message):
    with pytest.raises(ConfigError, match=message):
        index.save_timeline([hit_in(index, name) for name in names], out)
    assert not Path(out).exists()


def test_the_command_writes_one_and_replaces_none(index, run):
    assert run("search", index.library.with_name("index"), "clip", "--timeline", "a.otio")[0] == 0
    clips = otio.adapters.read_from_file("a.otio").video_tracks()[0]
    assert [clip.media_reference.target_url for clip in clips] == [
        Path(hit["path"]).as_uri() for hit in index.search("clip") if hit["end"]
    ]
    with pytest.raises(StorageError, match="would replace it"):
        index.save_timeline(index.search("clip", 1), "a.otio")
