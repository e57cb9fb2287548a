"""Searching what is said and written."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from freezeframe import make_index, open_index
from freezeframe.core.errors import ConfigError, ModelError
from freezeframe.media.reading import Reader
from freezeframe.search.ranking import Query
from tests import videos
from tests.conftest import SHARED

NASA = SHARED / "data/formats/nasa_13013.mp4"
TALK = [
    (1, 3, "A man walks into the café."),
    (5, 7.5, "The senate was discussing new"),
    (7.5, 9, "tariffs on steel"),
    (13, 15, "steel on tariffs, AND (so) on: x* -y"),
    (17, 19.5, "あなたの製品を購入します 서울에서 ΆΛΦΑ Ёлка"),
    (40, 42, "This lies past the end"),
]
needs_ocr = pytest.mark.skipif(not find_spec("rapidocr"), reason="needs the extra ocr")
needs_speech = pytest.mark.skipif(not find_spec("faster_whisper"), reason="needs the extra speech")


def update(model, settings=(), library="library", **options):
    return make_index(model, library, Path(library).with_name("index"), {"backend": "cpu", **dict(settings)}, **options)


def place(hit):
    return Path(hit["path"]).name, hit["start"], hit["end"]


def write_library(library):
    (library / "talks").mkdir(parents=True)
    for number in range(4):
        videos.write(library / f"{number}.mp4", 30 + number)
    videos.write(library / "talks/talk.mp4", 200)
    videos.write_subtitles(library / "talks/talk.en.srt", TALK)
    videos.write_subtitles(library / "0.vtt", [(0.5, 2, "Steel is an alloy")])


@pytest.fixture(scope="module")
def index(tmp_path_factory, trained):
    library = tmp_path_factory.mktemp("words") / "library"
    write_library(library)
    update(trained, library=library)
    return open_index(library.with_name("index"))


@pytest.mark.parametrize(
    ("query", "start", "end"),
    [
        ("CAFE", 1, 3),
        ("walking men's cafés", 1, 3),
        ("senate discussed", 5, 7.5),
        ('"new tariffs"', 5, 9),
        ("“tariffs on steel”", 7.5, 9),
        ('"steel on tariffs"', 13, 15),
        ("AND (so) x* -y", 13, 15),
        *((word, 17, 19.5) for word in ("製品を購入", "서울", "αλφα", "елка")),
    ],
)
def test_words_give_their_own_moment_first(index, query, start, end):
    assert place(index.search(query, 1, signals="subtitles")[0]) == ("talk.mp4", start, end)
    if query.endswith(('"', "”")):
        assert place(index.search(query, 1)[0]) == ("talk.mp4", start, end)


@pytest.mark.parametrize(
    ("query", "picture", "first"),
    [
        ("senate", 0.0, "subtitles"),
        ("senate", 0.1, "vision"),
        ("the senate is discussing tariffs", 0.1, "subtitles"),
        ("the senate building under a blue sky", 0.0, "vision"),
        ('"senate"', 1.0, "subtitles"),
    ],
)
def test_words_come_first_as_far_as_they_outweigh_the_best_picture(index, monkeypatch, query, picture, first):
    scores = np.linspace(0.02, -0.02, index.windows, dtype=np.float32)
    scores[0] += picture
    pictures = [Query(np.ones(1), {"vision": scores.__getitem__})]
    monkeypatch.setattr(index, "_by_picture", lambda texts: pictures)
    assert index.search(query, 1)[0]["signals"] == [first]


def test_a_hit_says_what_matched(index):
    first, *others = index.search('"senate"')
    assert first["signals"] == ["subtitles"]
    assert first["words"] == [{"signal": "subtitles", "start": 5, "end": 7.5, "text": TALK[1][2]}]
    assert {(*hit["signals"], *hit["words"]) for hit in others} == {("vision",)}


@pytest.mark.parametrize("query", ["a man plays the guitar on stage", '"steel tariffs"', "購製", "lies past"])
def test_a_few_of_the_words_change_nothing(index, query):
    assert index.search(query) == index.search(query, signals=["vision"])
    assert index.search(query, signals="subtitles") == []


@given(st.text(st.sampled_from("ab \"'*^:(){}-+,.\0\n\\“”购\u0301") | st.characters(), min_size=1).filter(str.strip))
def test_a_query_is_never_syntax(index, noise):
    assert isinstance(index.search(noise, signals="subtitles"), list)
    assert index.search(f"alloy {''.join(filter(lambda one: one in '*^:(){}-+', noise))}", signals="subtitles")


def test_filters_apply_to_words(index):
    assert {place(hit)[0] for hit in index.search("steel", signals="subtitles")} == {"0.mp4", "talk.mp4"}
    assert {place(hit)[0] for hit in index.search("steel", folder="talks")} == {"talk.mp4"}


@pytest.mark.parametrize(("signals", "message"), [("ocr", "Add it with index.signals"), ("subtitle", "subtitles")])
def test_a_signal_that_the_index_lacks_is_refused(index, signals, message):
    with pytest.raises(ConfigError, match=message):
        index.search("steel", signals=signals)


def test_the_command_prints_the_words(index, run):
    folder = index.library.with_name("index")
    status, output, _ = run("search", folder, "alloy", "--signals", "subtitles")
    assert status == 0
    assert output.splitlines()[-1].endswith("subtitles: Steel is an alloy")
    assert json.loads(run("search", folder, "alloy", "-k", 1, "--json", "-")[1]) == index.search("alloy", 1)


def test_words_follow_their_files_and_no_picture_is_embedded_again(trained, monkeypatch):
    def found(text):
        return [place(hit) for hit in open_index("index").search(text, signals="subtitles")]

    write_library(Path("library"))
    update(trained, {"index.signals": ["vision"]})
    assert open_index("index").signals == update(trained)["signals"] == ["vision"]
    monkeypatch.delattr("freezeframe.search.index_builder.build_model")
    update(trained, {"index.signals": ["subtitles", "vision"]})
    assert found("alloy") == [("0.mp4", 0.5, 2)]
    videos.write_subtitles(Path("library/0.vtt"), [(1, 2, "So is bronze")])
    Path("library/1.srt").write_text("<html>Not found</html>")
    for _ in range(2):
        (fault,) = update(trained)["words_left_out"]
        assert fault["path"].endswith("1.mp4")
        assert fault["reason"].startswith("its .srt cannot be read")
    assert (found("alloy"), found("bronze")) == ([], [("0.mp4", 1, 2)])
    Path("library/0.vtt").rename("library/2.vtt")
    update(trained)
    assert found("bronze") == [("2.mp4", 1, 2)]
    Path("index/lookup/words.sqlite").write_text("damaged")
    assert found("bronze") == [("2.mp4", 1, 2)]
    Path("library/2.vtt").unlink()
    update(trained)
    assert found("bronze") == []
    assert found("senate")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_earlier_versions_index_takes_new_signals(version):
    shutil.copytree(Path(__file__).with_name("released") / version, "stored")
    assert open_index("stored/index", library="stored/clips", model="stored/run").signals == ["vision"]
    videos.write_subtitles(Path("stored/clips/3.srt"), [(0.1, 0.3, "bronze")])
    update("stored/run", library="stored/clips")
    assert place(open_index("stored/index").search('"bronze"')[0]) == ("3.mkv", 0.1, 0.3)


def test_a_lead_in_is_discounted_and_a_subject_is_not(index):
    def coverage(query):
        return max((hit["score"] for hit in index.search(query, signals="subtitles")), default=0)

    assert coverage("the scene in the video where she says new tariffs on steel") > 0.75
    assert coverage("a red car that was discussing tariffs") < 0.6


def test_a_quoted_phrase_is_found_among_any_other_words(index):
    assert place(index.search('"alloy" president announcing press conference', 1)[0]) == ("0.mp4", 0.5, 2)


def test_cues_that_touch_are_one_hit_and_a_few_do_not_stand_in_for_speech(trained):
    write_library(Path("library"))
    videos.write(Path("library/long.mp4"), 2, times=[0, 600])
    videos.write_subtitles(Path("library/long.forced.srt"), [(1, 2, "one zebra"), (2, 4, "another zebra")])
    update(trained)
    (hit,) = open_index("index").search("zebra", signals="subtitles")
    assert (place(hit), hit["words"][0]["text"]) == (("long.mp4", 1, 4), "one zebra another zebra")
    rows = pq.read_table("index/subtitles").to_pylist()
    assert {row["key"] for row in rows if row["has_subtitles"]} == {"0.mp4", "talks/talk.mp4"}


def slide(text):
    picture = Image.new("RGB", (480, 270), "white")
    ImageDraw.Draw(picture).text((30, 100), text, "black", ImageFont.load_default(32))
    return np.asarray(picture)


@needs_ocr
def test_text_on_the_screen_is_read_when_it_changes(trained):
    from freezeframe.search.words.screen import ScreenReader

    Path("library").mkdir()
    texts = ["", "Revenue in 2023", "Revenue in 2024", "", "Hiring plan"]
    videos.write(Path("library/slides.mp4"), [slide(text) for text in texts for _ in range(40)], options={"g": "15"})
    Image.fromarray(slide("Emergency exit")).save("library/sign.png")
    reader = ScreenReader(Reader(), 1)
    assert reader.read("library/slides.mp4") == [(4, 8, texts[1]), (8, 12, texts[2]), (16, 20, texts[4])]
    assert reader.frames_read == 3
    update(trained, {"index.signals": ["vision", "ocr"]})
    hits = [hits[0] for hits in open_index("index").search_many(["2024 revenues", "exit"], signals="ocr")]
    assert list(map(place, hits)) == [("slides.mp4", 8, 12), ("sign.png", 0, 0)]


@needs_speech
def test_a_model_that_is_not_whisper_is_refused_before_anything_is_embedded(trained, siglip):
    write_library(Path("library"))
    with pytest.raises(ModelError, match="is not a Whisper model"):
        update(trained, {"index.signals": ["vision", "speech"], "index.speech_model": siglip})
    assert not Path("index/windows").exists()


@pytest.mark.shared
def test_the_nasa_clip_is_found_by_its_subtitles(trained):
    write_library(Path("library"))
    shutil.copy(NASA, "library")
    update(trained)
    assert place(open_index("index").search('"largest cleanroom"')[0]) == (NASA.name, 4.26, 8.35)


@needs_speech
@pytest.mark.shared
@pytest.mark.hub
def test_the_nasa_clip_is_found_by_its_sound_and_music_gives_no_words(trained):
    write_library(Path("library"))
    shutil.copy(NASA, "library/subtitled.mp4")
    with av.open(str(NASA)) as source, av.open("library/nasa.mp4", "w") as out:
        copies = {one: out.add_stream_from_template(one) for one in (source.streams.video[0], source.streams.audio[0])}
        for packet in (packet for packet in source.demux(*copies) if packet.size):
            packet.stream = copies[packet.stream]
            out.mux(packet)
    videos.write_with_tones(Path("library/music.mp4"), 100)
    videos.write_with_audio(Path("library/silence.mkv"), np.zeros((1, 32_000)))
    update(trained, {"index.signals": ["vision", "subtitles", "speech"]})
    index = open_index("index")
    hits = {
        place(hit)[0]: hit for hit in index.search("space flight center in Maryland", 2, signals="subtitles,speech")
    }
    assert {name: hit["signals"] for name, hit in hits.items()} == {
        "nasa.mp4": ["speech"],
        "subtitled.mp4": ["subtitles"],
    }
    assert hits["nasa.mp4"]["start"] == pytest.approx(hits["subtitled.mp4"]["start"], abs=2)
    everything = {Path(hit["path"]).name: index.transcript(hit["id"]) for hit in index.search("clip", 99)}
    assert everything["music.mp4"] == everything["silence.mkv"] == []
    assert {cue["signal"] for cue in everything["subtitled.mp4"]} == {"subtitles"}
