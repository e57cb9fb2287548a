"""Caption tables as people save them."""

import csv
import io
import json
from contextlib import nullcontext

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freezeframe.core.errors import DataError, MediaError
from freezeframe.datasets import Source
from freezeframe.datasets.catalogue import CHUNK_SIZE, collect_strings, factorize
from freezeframe.datasets.opening import open_first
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
    "caption",
    ["café", "größer, für 5 €", "a criação do coração", "¿qué año?", "l\u2019œuvre à £5", "a man\u2019s piñata"],
)
def test_windows_1252_is_read_and_shown(tmp_path, capsys, caption):
    (tmp_path / "t.csv").write_bytes(f'video,caption\na,"{caption}"'.encode("cp1252"))
    assert rows_in(tmp_path / "t.csv") == [("a", caption)]
    assert "read as Windows-1252" in capsys.readouterr().err


def test_a_refusal_shows_what_windows_1252_would_give(tmp_path):
    (tmp_path / "t.csv").write_bytes("video,caption\na.mp4,he pays £5\n".encode("cp1252"))
    with pytest.raises(DataError, match="As cp1252, it gives '£5'"):
        rows_in(tmp_path / "t.csv")


def test_a_mixture_of_encodings_is_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("video,caption\na,café\n".encode() + "b,café".encode("cp1252"))
    with pytest.raises(DataError, match=r"mixes encodings.*a,café.*data\.encoding"):
        rows_in(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1251", "собака бежит по пляжу"),
        ("cp1251", "a sign in the street that reads стоп in red letters"),
        ("cp1250", "pies biegnie po plaży za piłką"),
        ("cp1250", "pes běží přes řeku"),
        ("cp1254", "köpek sahilde koşuyor"),
        ("cp1253", "ένας σκύλος τρέχει"),
        ("gbk", "一只狗在海滩上奔跑"),
        ("shift_jis", "犬、走る"),
        ("utf-16-le", "a dog"),
    ],
)
def test_other_encodings_are_refused_until_stated(tmp_path, encoding, caption):
    (tmp_path / "t.csv").write_bytes(f"video,caption\na.mp4,{caption}\n".encode(encoding))
    with pytest.raises(DataError, match=r"data\.encoding"):
        rows_in(tmp_path / "t.csv")
    assert rows_in(tmp_path / "t.csv", encoding=encoding) == [("a.mp4", caption)]


@pytest.mark.parametrize(("encoding", "message"), [("cp1252", None), ("cp1251", "may be windows-1251")])
def test_one_late_line_shows_a_long_files_encoding(tmp_path, monkeypatch, encoding, message):
    monkeypatch.setattr("freezeframe.core.text._LINES_SAMPLED", 2)
    rows = [*((f"{number}.mp4", "a dog") for number in range(50)), ("z.mp4", "собака бежит" if message else "a café")]
    (tmp_path / "t.csv").write_bytes(delimited([COLUMNS, *rows]).encode(encoding))
    with pytest.raises(DataError, match=message) if message else nullcontext():
        assert rows_in(tmp_path / "t.csv") == rows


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


def test_merged_cells_line_breaks_and_formulas_in_a_sheet(tmp_path):
    book = openpyxl.Workbook()
    for row in (["caption", "video", "count"], ["x_x000D_\ny", "a"], ["z"], ["w", "b", "=1+1"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert rows_in(tmp_path / "t.xlsx") == [("a", "x\ny"), ("a", "z"), ("b", "w")]
    book.active.append(['="f"', '="c"'])
    book.save(tmp_path / "formulas.xlsx")
    with pytest.raises(DataError, match="formula in B5 was never computed"):
        rows_in(tmp_path / "formulas.xlsx")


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
    assert len(catalogue) == 3
    assert catalogue.path(0).endswith("cafe\u0301.mp4")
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


@pytest.mark.parametrize(
    ("rows", "lost"),
    [
        ("lonely.mp4,", ["1 video(s) have no caption: lonely.mp4"]),
        ("b,#N/A\nc,[]", ["2 video(s) have no caption: b, c"]),
        (",an orphan", ["1 caption(s) have no video: 'an orphan'"]),
        ("a,\n,", []),
    ],
)
def test_rows_that_are_left_out_are_recorded_as_lost(tmp_path, rows, lost):
    (tmp_path / "t.csv").write_text(f"video,caption\na,x\n{rows}\n")
    catalogue, _ = open_first(Source(path=str(tmp_path / "t.csv")), ["train"])
    assert catalogue.captions.to_pylist() == ["x"]
    assert [part.reason for part in catalogue.lost] == lost


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("id,film,caption\n1,a.mp4,x\n", "video is taken from 'id'"),
        ("video,caption,description\na.mp4,x,y\n", "not from 'description'"),
    ],
)
def test_a_choice_between_columns_is_pointed_out(tmp_path, capsys, text, warning):
    (tmp_path / "t.csv").write_text(text)
    assert [caption for _, caption in rows_in(tmp_path / "t.csv")] == ["x"]
    assert warning in capsys.readouterr().err


def test_an_unclosed_quote_is_told_from_a_caption_of_several_lines(tmp_path):
    (tmp_path / "t.csv").write_text('video,caption\n1,"a dog\n2,a screen of 40"\n')
    assert rows_in(tmp_path / "t.csv") == [("1", "a dog\n2,a screen of 40")]
    (tmp_path / "2.mp4").touch()
    with pytest.raises(DataError, match="swallowed other rows"):
        rows_in(tmp_path / "t.csv")


def test_rows_may_leave_out_their_last_cells(tmp_path):
    (tmp_path / "t.csv").write_text("video,caption,notes\na,x,blurred\nb,y\n")
    assert rows_in(tmp_path / "t.csv") == [("a", "x"), ("b", "y")]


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
        ("t.csv", "a.mp4,a dog\n", "has no header"),
        ("t.csv", "film;what\na.mp4;a dog\n", "columns are: film, what. Set data.video_column and data.caption_column"),
        (
            "t.csv",
            "My clips\nvideo_id,verb\na,b\n",
            "no column named 'caption'. Its columns are: video_id, verb. Set data.caption_col",
        ),
        ("t.csv", 'video,caption\na.mp4,"a dog\nb.mp4,a screen of 40"\n', "swallowed other rows"),
        ("t.csv", 'caption,video\n"a dog,1.mp4\na screen of 40",2.mp4\n', "swallowed other rows"),
        ("t.csv", "file,name,title\na.mp4,Bob,a dog\n", "'name' or 'title' could be the caption"),
        ("t.csv", "video,label\na.mp4,3\n", "numbers, not captions"),
        ("t.csv", "video,caption,notes\na.mp4,a dog, running\nb.mp4,a cat\n", "line 2: 'a dog, running' is split"),
        ("t.csv", "video,caption\na.mp4,\"['it's', 'y']\"\n", "looks like a list"),
        ("t.csv", "video,caption,split\n", "no captions"),
        ("t.csv", "video,caption\na.mp4,a dog, running\n", "line 2: 3 cells"),
        ("t.csv", 'video,caption\na.mp4,"a dog\nb.mp4,a cat\n', "line 2"),
        ("t.csv", "video,text,sentence\na,b,c\n", "data.caption_column"),
        ("t.csv", "video,caption,split\na,b,fold1\n", "fold1"),
        ("t.csv", "video,caption,set\na,b,train\nc,d,test\ne,f,spare\n", "spare"),
        ("t.csv", "video,caption\nscheme://a.mp4,b\n", "only what you name is fetched"),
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
