"""Inputs past the limits of docs/limits.md, and inputs that try to run code or reach the network."""

import json
import pickle
import re
import shutil
import socket
import struct
import zipfile
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import freezeframe
from freezeframe.config.loading import load_config
from freezeframe.core import limits
from freezeframe.core.errors import DataError, FreezeframeError, MediaError
from freezeframe.media import containers
from freezeframe.media.reading import Reader
from freezeframe.preprocess import make_extractor
from tests import apart, videos
from tests.test_tables import rows_in


def refusal(function, *arguments):
    """The error message of a call, which must come within 10 s of processor time and 500 MB."""
    error = apart.call(apart.cap, function, *arguments)
    assert isinstance(error, FreezeframeError), error
    return str(error)


def _with_huge_header(marker, offset, layout):
    """A small picture whose header claims the largest size that it can."""

    def make(path):
        Image.new("RGB", (8, 8)).save(path)
        data = bytearray(path.read_bytes())
        struct.pack_into(layout, data, data.index(marker) + offset, 65000, 65000)
        path.write_bytes(data)

    return make


def _wide_pixels(path):
    videos.write(path, 2, prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(40)))


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("a.png", lambda path: Image.new("1", (8193, 8192)).save(path), "8192 x 8192"),
        ("a.jpg", _with_huge_header(b"\xff\xc0", 5, ">HH"), "16384 x 16384"),
        ("a.gif", _with_huge_header(b"GIF8", 6, "<HH"), "8192 x 8192"),
        ("a.mkv", lambda path: path.write_bytes(b"YUV4MPEG2 W16000 H16000 F1:1\nFRAME\n" + bytes(999)), "8192 x 8192"),
        ("a.png", lambda path: Image.new("1", (60000, 1)).save(path), "64:1"),
        ("a.mp4", _wide_pixels, "64:1"),
    ],
)
def test_frames(tmp_path, name, make, limit):
    make(tmp_path / name)
    assert f"past the limit of {limit}" in refusal(freezeframe.read_frames, name, 4)


def test_a_phones_largest_photo_is_within_the_limits(tmp_path):
    Image.new("L", (16320, 12240), 90).save("a.jpg")
    assert (Reader().read("a.jpg", [0.5], 24) == np.full((1, 24, 32, 3), 90)).all()


def test_a_stream_that_grows_past_the_limit_midway(tmp_path, monkeypatch):
    small = videos.write(tmp_path / "a.ts", 100).read_bytes()
    large = videos.write(tmp_path / "b.ts", [videos.numbered(0, 480, 960)] * 100, times=range(100, 200)).read_bytes()
    Path("both.ts").write_bytes(small + large)
    assert videos.decode("both.ts", [0.1, 0.9]).shape == (2, 48, 96, 3)
    monkeypatch.setitem(containers._DECODER_LIMITS, "max_pixels", "100000")
    with pytest.raises(MediaError, match="cannot be decoded"):
        videos.decode("both.ts", [0.1, 0.9])


@pytest.mark.parametrize("length", [limits.CAPTION_CHARACTERS + 1, 20_000_000])
@pytest.mark.parametrize("name", ["t.csv", "t.json"])
def test_captions(tmp_path, name, length):
    def save(caption):
        (tmp_path / name).write_text(f"video,caption\na,{caption}" if "csv" in name else json.dumps({"a": caption}))

    save("é" * limits.CAPTION_CHARACTERS)
    assert len(rows_in(tmp_path / name)) == 1
    save("x" * length)
    assert "20,000" in refusal(rows_in, tmp_path / name)


def _search(*arguments):
    return freezeframe.open_index("index").search(*arguments)


def _encode(model, text):
    return freezeframe.load(model).encode_text(text)


def test_queries_and_results(trained, clips):
    freezeframe.make_index(trained, clips.parent, "index")
    assert len(_search("x" * limits.QUERY_CHARACTERS, limits.HITS)) == 24
    assert "2,000 characters" in refusal(_search, "x " * 10**7)
    assert "1 to 1,000" in refusal(_search, "x", 10**9)
    assert "20,000" in refusal(_encode, trained, "x " * 10**7)
    assert "4,096" in refusal(freezeframe.read_frames, clips.with_name("clip00.mp4"), 10**9)


BILLION_LAUGHS = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "#" * (limits.CONFIG_BYTES + 1), "1 MiB"),
        ("c.yaml", BILLION_LAUGHS, "100,000 values"),
        ("c.yaml", MERGES, "100,000 values"),
        ("c.yaml", "a: &a {b: {<<: *a}}", "100,000 values"),
        ("c.yaml", "a: [" + "x," * 500_000 + "]", "100,000 values"),
        ("c.yaml", "[" * 1_000_000, "32 levels"),
        ("c.yaml", "- " * 400_000, "32 levels"),
        ("c.json", '{"a":' * 40 + "1" + "}" * 40, "32 levels"),
        ("c.json", "[" * 1_000_000, "nested"),
    ],
    ids=lambda value: value[:12],
)
def test_configs(name, text, message):
    Path(name).write_text(text)
    assert message in refusal(load_config, name)


def test_configs_that_are_deep_in_other_ways():
    for number in range(40):
        Path(f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    assert "more than 32" in refusal(load_config, "0.yaml")
    assert "32 levels" in refusal(load_config, None, ["a." * 5000 + "a=1"])
    circle = {}
    circle["train"] = circle
    assert "32 levels" in refusal(load_config, circle)


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    for row in (("video", "caption"), ("a", "b")):
        book.active.append(row)
    book.save("t.xlsx")
    with zipfile.ZipFile("t.xlsx") as plain, zipfile.ZipFile("far.xlsx", "w") as far:
        for name in plain.namelist():
            far.writestr(name, plain.read(name).replace(b'<row r="2"', b'<row r="2000000000"'))
    assert "more rows" in refusal(rows_in, tmp_path / "far.xlsx")
    data = bytearray(Path("t.xlsx").read_bytes())
    struct.pack_into("<I", data, data.index(b"PK\x01\x02") + 24, 2 << 30)  # One part's unpacked size.
    Path("large.xlsx").write_bytes(data)
    assert "1 GiB" in refusal(rows_in, tmp_path / "large.xlsx")


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            spellings = [f"{value:,}", f"{value / 2**20:g} MiB", f"{value / 2**30:g} GiB"]
            assert re.search(rf"\b({'|'.join(spellings)})\b", page), name


@pytest.mark.parametrize("library", ["pyav", "decord"])
def test_no_file_or_name_makes_the_reader_open_an_address(tmp_path, library):
    pytest.importorskip(library.replace("py", ""))
    with socket.create_server(("127.0.0.1", 0)) as trap:
        place = f"127.0.0.1:{trap.getsockname()[1]}"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nhttp://{place}/a.ts\n#EXT-X-ENDLIST\n"
        disguised = {
            "a.mp4": playlist,
            "b.m3u8": "ID3\3\0\0\0\0\0\1\0" + playlist,  # FFmpeg skips such a tag, and our header check does not.
            "c.mp4": f"ffconcat version 1.0\nfile http://{place}/a.ts\n",
            "d.mp4": f'x<MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>http://{place}/</BaseURL></MPD>',
            "e.jpg": playlist,
        }
        for name, text in disguised.items():
            Path(name).write_text(text)
        reader = Reader(library, deadline=10)
        for name in [*disguised, f"http://{place}/a.mp4", f"tcp:{place}", f"concat:tcp://{place}|a.mp4"]:
            for read in (partial(reader.read, positions=[0.5]), partial(reader.read_audio, seconds=1), reader.duration):
                with pytest.raises(MediaError):
                    read(name)
        with pytest.raises(DataError, match="only what you name is fetched"):
            rows_in(videos.write_table(tmp_path / "t.csv", [(f"http://{place}/a.mp4", "x")]))
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def test_a_speech_model_runs_nothing_that_its_files_name(speech, tmp_path):
    path = str(videos.write_with_audio(tmp_path / "a.mkv", np.sin(np.arange(4000) / 5)[None]))
    folder = shutil.copytree(speech, tmp_path / "speech")
    torch.save({**load_file(folder / "model.safetensors"), "extra": Trap()}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "own.py").write_text("open('sprung', 'w')")
    config = json.loads((folder / "config.json").read_text())
    config.update(auto_map={"AutoModel": "own.Model", "AutoConfig": "own.Config"}, _attn_implementation="./own")
    (folder / "config.json").write_text(json.dumps(config))
    plain, disguised = (make_extractor("audio", {"model": name})(path)["features"] for name in (speech, str(folder)))
    assert (plain == disguised).all()
    assert not Path("sprung").exists()
    pickle.loads(pickle.dumps(Trap())).close()
    assert Path("sprung").exists(), "the trap should work"
