"""Subtitles as people have them."""

from fractions import Fraction
from pathlib import Path

import av
import pytest

from freezeframe.core import limits
from freezeframe.core.cues import Cue
from freezeframe.core.errors import DataError
from freezeframe.media.reading import Reader
from freezeframe.media.subtitles import Sidecars, cleaned, read_subtitle_file
from tests import videos
from tests.conftest import SHARED

CUES = [Cue(0.5, 2.0, "Déjà vu, if a < b & c > d"), Cue(2.5, 4.0, "1984")]
SRT = """1
00:00:00,500 --> 00:00:02,000
<i>Déjà vu,</i> if
{\\an8}a < b & c > d

2
00:00:02,500 --> 00:00:04,000
<font color="red">1984</font>
"""
VTT = """WEBVTT - with a title

STYLE
::cue { color: red }

first
00:00.500 --> 00:02.000 align:start
<v Anna><c.loud>Déjà</c> <00:01.000>vu, if a &lt; b &amp; c &gt; d

NOTE nobody says
this

second
00:02.500 --> 00:04.000
1984
"""
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Dialogue: 0,0:00:02.50,0:00:04.00,Default,,0,0,0,,1984
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,nobody says this
Dialogue: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,{\\p1}m 0 0 l 100 0 100 100
Dialogue: 0,0:00:00.50,0:00:02.00,Default,,0,0,0,,{\\i1}Déjà vu,{\\i0} if\\Na < b & c > d
"""


def read(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return read_subtitle_file(name)


@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.VTT", VTT), ("a.ass", ASS)], ids=["srt", "vtt", "ass"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_format_gives_plain_cues(name, text, encoding, newline):
    assert read(name, text.replace("\n", newline), encoding) == CUES


def test_rolling_captions_give_each_line_once_and_a_repeated_answer_stays():
    rolling = [(0, 2, "one"), (2, 2.01, "one\n "), (2.01, 4, "one\ntwo"), (4, 6, "two\nthree"), (9, 10, "three")]
    assert cleaned(Cue(*cue) for cue in rolling) == [
        (0, 2.01, "one"),
        (2.01, 4, "two"),
        (4, 6, "three"),
        (9, 10, "three"),
    ]


@pytest.mark.parametrize("head", ["1\n", "WEBVTT\n\n"], ids=["srt", "vtt"])
@pytest.mark.parametrize(
    "text",
    ["File --> Save", "It was\n1984", "NOTE THE TIME", r"List<T> {x} C:\new\home", "10:00:00.000 to 11:00:00.000"],
)
def test_text_stays_text(head, text):
    cues = read("a.srt", f"{head}00:00:01.000 --> 00:00:02.000\n{text}\n\n2\n01:00:05.000 --> 01:00:06.000\n{text}")
    assert cues == [(1, 2, text.replace("\n", " ")), (3605, 3606, text.replace("\n", " "))]


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (SRT.replace("00:00:02,500", "soon"), "the times of the cue 'soon -->"),
        (SRT.replace("00:00:04,000", "00:00:04,0OO"), "the times of the cue '00:00:02,500"),
        (ASS.replace(",0,0,0,,1984", ""), "lacks some of its ten fields"),
        (ASS.replace("0:00:02.50", "soon"), "soon"),
        ("<html>Not found</html>", "it is not SRT"),
    ],
    ids=range(5),
)
def test_a_faulty_file_is_named(text, fault):
    with pytest.raises(DataError, match=f"a.srt .*{fault}"):
        read("a.srt", text)


def test_a_file_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "SUBTITLE_BYTES", 10)
    with pytest.raises(DataError, match="the limit for subtitles"):
        read("a.srt", SRT)


def test_a_file_belongs_to_the_video_with_the_longest_start_of_its_name(tmp_path):
    own = {
        "a.mp4": ["A.SRT", "a.en.forced.srt", "a.mp4.de.vtt", "a.pt-BR.ass"],
        "a.1.mkv": ["a.1.en.srt", "a.1.srt"],
        "ab.mp4": [],
    }
    for name in [*own, *own["a.mp4"], *own["a.1.mkv"], "._a.srt", "b.srt", "a.txt"]:
        Path(name).touch()
    assert {video: [Path(file).name for file in Sidecars().of(f"{tmp_path}/{video}")] for video in own} == own


@pytest.mark.skipif(int(av.__version__.split(".")[0]) < 14, reason="an older PyAV cannot copy a subtitle stream")
@pytest.mark.parametrize(("name", "text"), [("a.srt", SRT), ("a.ass", ASS)], ids=["srt", "ass"])
def test_an_embedded_track_gives_what_its_file_gives(name, text):
    Path(name).write_text(text, encoding="utf-8")
    videos.write(Path("a.mp4"), 50, options={"bf": "0"})
    with av.open("a.mp4") as video, av.open(name) as subtitles, av.open("a.mkv", "w") as out:
        copies = {one: out.add_stream_from_template(one.streams[0]) for one in (video, subtitles)}
        for source, copy in copies.items():
            for packet in (packet for packet in source.demux() if packet.size):
                packet.pts += int(Fraction(7) / packet.time_base)  # Times count from the first frame.
                packet.dts, packet.stream = packet.pts, copy
                out.mux(packet)
    assert list(map(cleaned, Reader().subtitle_tracks("a.mkv"))) == [CUES]


@pytest.mark.shared
def test_real_files():
    found = {path.name: read_subtitle_file(str(path)) for path in (SHARED / "data/speech/subtitles").iterdir()}
    assert {name for name, cues in found.items() if not cues} == {"aegisub.ass", "no_captions.vtt"}, "which have none"
    assert found["invalid_timeframe.srt"] == found["sample.srt"] == found["using_identifiers.vtt"][:5]
    assert [cue.text for cue in found["youtube_dl.vtt"]] == ["yeah", "what", "this will happen is I'm telling"]
    assert found["cue_tags.vtt"][1] == (18.5, 20.5, "Like a big-a pizza pie")
    assert not any(mark in cue.text for cues in found.values() for cue in cues for mark in ("<", "NOTE", "-->"))
