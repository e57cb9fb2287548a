"""Caption tables as people save them."""

import csv
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freezeframe.core.errors import DataError, MediaError
from freezeframe.datasets import Source
from freezeframe.datasets.catalogue import CHUNK_SIZE, collect_strings, factorize
from freezeframe.datasets.registry import open_first
from freezeframe.media.containers import inspect_file

ROWS = [("007", "NA"), ("b", 'a café, "open"; late'), ("b", "2024"), ("c", "two\nlines"), ("c", "null")]
RECORDS = [{"video": video, "caption": caption} for video, caption in ROWS]
COLUMNS = dict(zip(("video", "caption"), zip(*ROWS)))
COCO = {
    "images": [{"id": number, "file_name": video} for number, (video, _) in enumerate(ROWS)],
    "annotations": [{"id": 9, "image_id": number, "caption": caption} for number, (_, caption) in enumerate(ROWS)],
}


def rows_in(path, split="train", **options):
    catalogue, _ = open_first(Source(path=str(path), **options), [split])
    return [
        (catalogue.path(video)[len(str(path.parent)) + 1 :], catalogue.caption(row))
        for row, video in enumerate(catalogue.video_of_caption)
    ]


def delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_text_in_any_dialect(tmp_path, encoding, delimiter, ending):
    rows = [["My clips"], [], ["File", "Sentence"], *ROWS[:2], ["", ""], *ROWS[2:]]
    text = delimited(rows, delimiter=delimiter, lineterminator="\n").replace("\n", ending)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert rows_in(tmp_path / "t.csv") == ROWS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("caption", ["é", "5 €", "собака бежит", "一只狗", "🐶🐶🐶", "!!! ??? ###"])
@pytest.mark.parametrize("count", [1, 200])
def test_unicode_is_never_taken_for_another_encoding(tmp_path, capsys, encoding, caption, count):
    rows = [(f"clip{number}.mp4", caption) for number in range(count)]
    (tmp_path / "t.csv").write_bytes(delimited([COLUMNS, *rows]).encode(encoding))
    assert rows_in(tmp_path / "t.csv") == rows
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "example"),
    [("a,café".encode("cp1252"), "a,café"), ("a,café\n".encode() + "b,café".encode("cp1252"), "a,cafÃ©")],
    ids=["Windows-1252", "mixed"],
)
def test_a_guess_at_windows_1252_shows_what_it_gives(tmp_path, capsys, content, example):
    (tmp_path / "t.csv").write_bytes(b"video,caption\n" + content)
    rows_in(tmp_path / "t.csv")
    warning = capsys.readouterr().err
    assert example in warning and "data.encoding" in warning


@pytest.mark.parametrize(
    ("encoding", "caption"), [("cp1251", "собака бежит по пляжу"), ("shift_jis", "犬、走る"), ("utf-16-le", "a dog")]
)
def test_other_encodings_are_refused_until_stated(tmp_path, encoding, caption):
    (tmp_path / "t.csv").write_bytes(f"video,caption\na.mp4,{caption}\n".encode(encoding))
    with pytest.raises(DataError, match=r"data\.encoding"):
        rows_in(tmp_path / "t.csv")
    assert rows_in(tmp_path / "t.csv", encoding=encoding) == [("a.mp4", caption)]


@pytest.mark.parametrize("sample_bytes", range(40, 44))
def test_a_large_file_is_detected_from_a_sample_and_checked_whole(tmp_path, monkeypatch, sample_bytes):
    monkeypatch.setattr("freezeframe.core.serialization._SAMPLE_BYTES", sample_bytes)
    rows = [(f"{number}.mp4", "一只狗" * 9) for number in range(5)]
    for encoding in ("utf-8", "utf-16"):
        (tmp_path / f"{encoding}.csv").write_bytes(delimited([COLUMNS, *rows]).encode(encoding))
        assert rows_in(tmp_path / f"{encoding}.csv") == rows
    (tmp_path / "t.csv").write_bytes(delimited([COLUMNS, *rows]).encode() + "z.mp4,café".encode("cp1252"))
    with pytest.raises(DataError, match=r"one encoding throughout.*data\.encoding"):
        rows_in(tmp_path / "t.csv")


def test_a_stated_encoding_is_checked(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps(RECORDS, ensure_ascii=False), encoding="utf-8-sig")
    assert rows_in(tmp_path / "t.json", encoding="UTF8") == ROWS
    for encoding, message in (("ascii", "not text in ascii"), ("klingon", "no text encoding"), ("hex", "no text")):
        with pytest.raises(DataError, match=message):
            rows_in(tmp_path / "t.json", encoding=encoding)


def _workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in (sheets or {"clips": ROWS}).items():
        sheet = book.create_sheet(name)
        for row in [("video", "caption"), *rows]:
            sheet.append(row)
    book.save(path)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("t.json", lambda path: path.write_text(json.dumps(RECORDS))),
        ("t.json", lambda path: path.write_text(json.dumps({"info": {}, "annotations": RECORDS}))),
        ("t.json", lambda path: path.write_text(json.dumps({v: [c for w, c in ROWS if w == v] for v, _ in ROWS}))),
        ("t.json", lambda path: path.write_text(json.dumps(COLUMNS))),
        ("t.json", lambda path: path.write_text(json.dumps({k: dict(enumerate(v)) for k, v in COLUMNS.items()}))),
        ("t.json", lambda path: path.write_text(json.dumps(COCO))),
        (
            "t.csv",
            lambda path: path.write_bytes(b"".join(delimited([COLUMNS, row]).encode("utf-8-sig") for row in ROWS)),
        ),
        ("t.jsonl", lambda path: path.write_text("\n".join(map(json.dumps, RECORDS)))),
        ("t.parquet", lambda path: pq.write_table(pa.Table.from_pylist(RECORDS), path)),
        ("t.xlsx", _workbook),
    ],
)
def test_other_formats(tmp_path, name, save):
    save(tmp_path / name)
    assert rows_in(tmp_path / name) == ROWS


def test_a_sheet_as_people_lay_it_out(tmp_path):
    book = openpyxl.Workbook()
    for row in (["My clips"], [], [None, "Video ID", "Text"], [None, 7, 2024], [], [None, "b", "NA"]):
        book.active.append(row)
    book.active["B4"].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    assert rows_in(tmp_path / "t.xlsx") == [("007", "2024"), ("b", "NA")]


def test_merged_cells_line_breaks_and_formulas_in_a_sheet(tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["caption", "video"], ["x_x000D_\ny", "a"], ["z"], ["w", "b"], ['="f"', '="c"']):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert rows_in(tmp_path / "t.xlsx") == [("a", "x\ny"), ("a", "z"), ("b", "w")]
    assert "formula in A5 was never computed" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("t.xlsx", [["video", "caption"], ["a", "a dog", "running"]], "line 2: 3 cells"),
        ("t.xlsx", [["video,caption"], ["a,x"]], "one cell"),
        ("t.csv", [["video", "caption"], ["a", "x"]], "name it .xlsx"),
    ],
)
def test_a_workbook_that_went_wrong(tmp_path, name, rows, message):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / name)
    with pytest.raises(DataError, match=message):
        rows_in(tmp_path / name)


def test_numbers_and_lists_in_json(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"video_id": 12, "captions": ["a", 2024]}]))
    assert rows_in(tmp_path / "t.json") == [("12", "a"), ("12", "2024")]


captions = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters="\n\t"), min_size=1)


@given(
    written=st.lists(captions.map(lambda text: f"a{text}z"), min_size=1, max_size=6), delimiter=st.sampled_from(",;\t")
)
def test_any_caption_survives_a_csv_writer(tmp_path, written, delimiter):
    rows = [(f"{number}.mp4", text) for number, text in enumerate(written)]
    path = tmp_path / f"{len(list(tmp_path.iterdir()))}.csv"
    path.write_bytes(delimited([("video", "caption"), *rows], delimiter=delimiter).encode())
    assert rows_in(path) == rows


@given(texts=st.lists(st.text(), max_size=6), copies=st.sampled_from([1, CHUNK_SIZE]))
def test_strings_survive_chunking_and_factorizing(texts, copies):
    distinct, indices = factorize(collect_strings(texts * copies))
    assert distinct.to_pylist() == list(dict.fromkeys(texts))
    assert distinct.take(indices).to_pylist() == texts * copies


def test_names_find_their_files(tmp_path):
    (tmp_path / "videos/sub").mkdir(parents=True)
    for name in ("007.mp4", "videos/b.MOV", "videos/sub/c.mp4"):
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text("video,caption\n007,x\nb,y\nvideos\\sub\\c.mp4,z\n")
    assert [video for video, _ in rows_in(tmp_path / "t.csv")] == ["007.mp4", "videos/b.MOV", "videos/sub/c.mp4"]
    assert rows_in(tmp_path / "t.csv", videos=str(tmp_path / "videos"))[1] == ("videos/b.MOV", "y")


def test_names_that_differ_only_in_form_match_and_near_ones_are_named(tmp_path):
    for name in ("cafe\u0301.mp4", "007.mp4", "IMG.MOV", "~$t.xlsx"):
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text("video,caption\ncaf\xe9.mp4,x\ncaf\xe9,y\n7,z\nimg.mov,w\n", encoding="utf-8")
    catalogue, _ = open_first(Source(path=str(tmp_path)), ["train"])
    assert len(catalogue) == 3 and catalogue.path(0).endswith("cafe\u0301.mp4")
    for video, near in ((1, "007.mp4"), (2, "IMG.MOV")):
        with pytest.raises(MediaError, match=f"does not exist, but {near} does"):
            inspect_file(catalogue.path(video))


def test_a_name_that_fits_two_files_is_refused(tmp_path):
    for name in ("a.mp4", "a.mkv"):
        (tmp_path / name).touch()
    (tmp_path / "t.csv").write_text("video,caption\na,x\n")
    with pytest.raises(DataError, match=r"a\.mkv or a\.mp4"):
        rows_in(tmp_path / "t.csv")


@pytest.mark.parametrize("name", ["split", "Subset"])
def test_a_split_column_divides_the_table(tmp_path, name):
    (tmp_path / "t.csv").write_text(f"video,caption,{name}\na,x,train\nb,y,Validation\nc,z,test\n")
    assert [rows_in(tmp_path / "t.csv", split)[0][0] for split in ("train", "val", "test")] == ["a", "b", "c"]


def test_half_empty_rows_are_named(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("video,caption\na,x\nlonely.mp4,\n")
    assert rows_in(tmp_path / "t.csv") == [("a", "x")]
    assert "lonely.mp4" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ('video,caption\na.mp4,"a dog\nb.mp4,a screen of 40"\n', "unclosed quote"),
        ('video,caption\n1,"a dog\n2,a screen of 40"\n', "unclosed quote"),
        ('caption,video\n"a dog,1.mp4\na screen of 40",2.mp4\n', "unclosed quote"),
        ("file,name,title,set\na.mp4,Bob,a dog,B\n", "caption is taken from 'name', not from 'title'"),
        ("id,film,caption\n1,a.mp4,x\n", "video is taken from 'id'"),
        ("video,caption,notes\na.mp4,a dog, running\nb.mp4,\n", "may have been cut"),
        ("video,caption\na.mp4,#NAME?\n", "spreadsheet's error"),
        ("video,start_ms,end_ms,caption\na.mp4,1,2,x\n", "takes columns start and end"),
        ("video,start,duration,caption\na.mp4,1,2,x\n", "no 'end' column"),
        ("video,caption,caption_2\na.mp4,x,y\n", "not from 'caption_2'"),
        ("video,caption\na.mp4,\"['x', 'y']\"\n", "looks like a list"),
    ],
)
def test_likely_mistakes_are_pointed_out(tmp_path, capsys, text, warning):
    (tmp_path / "t.csv").write_text(text)
    assert len(rows_in(tmp_path / "t.csv")) == 1 and warning in capsys.readouterr().err


def test_columns_and_sheets_can_be_named(tmp_path):
    (tmp_path / "t.csv").write_text("film,what\na,x\n")
    assert rows_in(tmp_path / "t.csv", video_column="film", caption_column="what") == [("a", "x")]
    _workbook(tmp_path / "t.xlsx", one=ROWS[:1], two=ROWS[1:])
    with pytest.raises(DataError, match=r"data\.sheet"):
        rows_in(tmp_path / "t.xlsx")
    assert rows_in(tmp_path / "t.xlsx", sheet="two") == ROWS[1:]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "a.mp4,a dog\n", "data.video_column"),
        ("t.csv", "video,caption,split\n", "no captions"),
        ("t.csv", "video,caption\na.mp4,a dog, running\n", "line 2: 3 cells"),
        ("t.csv", 'video,caption\na.mp4,"a dog\nb.mp4,a cat\n', "line 2"),
        ("t.csv", "video,text,sentence\na,b,c\n", "data.caption_column"),
        ("t.csv", "video,caption,split\na,b,fold1\n", "fold1"),
        ("t.csv", "video,caption\nscheme://a.mp4,b\n", "Download it"),
        ("t.csv", "video,caption\nC:\\clips\\a.mp4,b\n", "Windows path"),
        ("t.json", '{"a.mp4": "one", "a.mp4": "another"}', "set twice"),
        ("t.json", '[{"video": "a",', "not valid JSON"),
        ("t.json", '[{"video": "a", "caption": {"en": "b"}}]', "row 1"),
        ("t.json", "[" * 100_000, "nested"),
        ("t.parquet", "video,caption\n", "Parquet"),
        ("t.xlsx", "video,caption\n", "workbook"),
        ("t.doc", "video,caption\n", "not a caption table"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_nothing_is_misread_in_silence(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8", errors="surrogateescape")
    with pytest.raises(DataError, match=message):
        rows_in(tmp_path / name)
