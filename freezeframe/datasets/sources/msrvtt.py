"""MSR-VTT (Xu et al., 2016), in the four layouts in which it is distributed."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, NamedTuple

import pyarrow.compute as pc

from freezeframe.core.errors import DataError, did_you_mean, reported_as, some_of
from freezeframe.core.pickles import DataUnpickler
from freezeframe.core.remote.paths import user_path
from freezeframe.core.text import read_json, read_text
from freezeframe.datasets.catalogue import Catalogue, Size, strings, texts_of
from freezeframe.datasets.registry import register_dataset
from freezeframe.datasets.settings import Source, Split
from freezeframe.datasets.sources.table import catalogue_of, option_folder
from freezeframe.datasets.split_lists import rows_of_split, split_in_name
from freezeframe.datasets.tables import from_records, read_table
from freezeframe.datasets.tables.cells import Table, rows_where
from freezeframe.datasets.tables.columns import CAPTION, VIDEO, Column

_VIDEO_FOLDERS = ("videos/all", "videos", "MSRVTT_Videos", "TrainValVideo", "TestVideo", "video", ".")
_LIST_FOLDER = "high-quality/structured-symlinks"
_FULL_LISTS = {"train": "train_list_full.txt", "val": "val_list_full.txt"}
_FROZEN_CUTS = {
    "jsfusion": {"train": "train_list_jsfusion.txt", "test": "val_list_jsfusion.txt"},
    "miech": {"train": "train_list_miech.txt", "test": "test_list_miech.txt"},
    "full-val": _FULL_LISTS,
    "full-test": {**_FULL_LISTS, "test": "test_list_full.txt"},
    "val": {"train": "train_list.txt", "val": "val_list.txt"},
    "public_server_val": {"train": "train_list.txt", "val": "public_server_val.txt"},
    "public_server_test": {"train": "train_list.txt", "test": "public_server_test.txt"},
}
_TEST_SIZES = {**dict.fromkeys(["jsfusion", "jsfusion-7k", "miech"], Size(1000, 1000)), "full-test": Size(2990, 59_800)}
_TRAINING_SIZE = {"jsfusion": "9k", "jsfusion-7k": "7k"}


def _read_frozen_in_time(folder: Path, cut: str, split: Split) -> Table | None:
    list_file = folder / _LIST_FOLDER / _FROZEN_CUTS[cut].get(split, "")
    if not list_file.is_file():
        return None
    annotations = read_table(_require_file(folder / "annotation/MSR_VTT.json"), [VIDEO, CAPTION])
    table = _select_videos(annotations, read_text(list_file).split(), list_file)
    if split != "test" or cut not in ("jsfusion", "miech"):
        return table
    # The two 1k benchmarks have one query a video: a listed one for 1k-A, the first for 1k-B.
    captions: dict[str, list[str]] = {}
    for video, caption in zip(table["video"].to_pylist(), table["caption"].to_pylist()):
        captions.setdefault(video, []).append(caption)
    index_file = list_file.with_name("jsfusion_val_caption_idx.pkl")
    index = _caption_index(_require_file(index_file)) if cut == "jsfusion" else dict.fromkeys(captions, 0)
    wrong = [video for video, texts in captions.items() if index.get(video) not in range(len(texts))]
    if wrong:
        raise DataError(f"{index_file} names no existing caption for {some_of(wrong)}.")
    chosen = [texts[index[video]] for video, texts in captions.items()]
    return {"video": strings(list(captions)), "caption": strings(chosen)}


def _read_challenge(folder: Path, cut: str, split: Split) -> Table | None:
    if split == "test" and cut == "full-val":
        return None
    for path in [*sorted(folder.glob("*videodatainfo*.json")), *folder.glob("MSRVTT_data.json")]:
        if (table := _read_challenge_file(path, split)) is not None:
            return table
    return None


def _read_challenge_file(path: Path, split: Split) -> Table | None:
    content = read_json(path)
    if not isinstance(content, dict) or not content.get("sentences"):
        return None  # The challenge first gave out its test videos without their sentences.
    columns = [VIDEO.named("video_id"), Column.called("split")]
    videos = rows_of_split(from_records(content.get("videos"), columns, path), split, path)["video"]
    return _captions_with_groups(content, path, videos.to_pylist(), path) if len(videos) else None


def _captions_with_groups(content: Any, path: Path, videos: list[str], list_file: Path) -> Table:
    """The captions of those clips, from the challenge's JSON. Clips of one YouTube video share its address."""
    if not isinstance(content, dict):
        raise DataError(f"{path} is not in the format of MSR-VTT: it has no list 'sentences'.")
    table = _select_videos(from_records(content.get("sentences"), [VIDEO, CAPTION], path), videos, list_file)
    if not content.get("videos"):
        return table
    clips = from_records(content["videos"], [VIDEO.named("video_id"), Column.called("url", required=False)], path)
    if "url" not in clips:
        return table
    addresses = dict(zip(texts_of(clips["video"]), texts_of(clips["url"])))
    return {**table, "group": strings([addresses.get(video, "") for video in texts_of(table["video"])])}


def _read_clip4clip(folder: Path, cut: str, split: Split) -> Table | None:
    if cut not in _TRAINING_SIZE:
        return _read_challenge(folder, cut, split)
    test = folder / "MSRVTT_JSFUSION_test.csv"
    list_file = folder / f"MSRVTT_train.{_TRAINING_SIZE[cut]}.csv"
    if split == "test" and test.is_file():
        return read_table(test, [VIDEO, CAPTION])
    if split == "train" and list_file.is_file() and (folder / "MSRVTT_data.json").is_file():
        path, videos = folder / "MSRVTT_data.json", read_table(list_file, [VIDEO])["video"].to_pylist()
        return _captions_with_groups(read_json(path), path, videos, list_file)
    return None


def _read_retrieval_json(folder: Path, cut: str, split: Split) -> Table | None:
    part = {"train": f"train{_TRAINING_SIZE[cut]}", "test": "test1k"}.get(split)
    path = folder / f"msrvtt_ret_{part}.json"
    return read_table(path, [VIDEO, CAPTION]) if path.is_file() else None


class _Layout(NamedTuple):
    pattern: str  # A glob that only this layout matches.
    cuts: tuple[str, ...]  # The first is the default.
    read: Callable[[Path, str, Split], Table | None]


_LAYOUTS = (
    _Layout(_LIST_FOLDER, tuple(_FROZEN_CUTS), _read_frozen_in_time),
    _Layout("MSRVTT_*.csv", (*_TRAINING_SIZE, "full-test", "full-val"), _read_clip4clip),
    _Layout("msrvtt_ret_*.json", tuple(_TRAINING_SIZE), _read_retrieval_json),
    _Layout("*videodatainfo*.json", ("full-test", "full-val"), _read_challenge),
    _Layout("MSRVTT_data.json", ("full-test", "full-val"), _read_challenge),
)


def _layouts_in(folder: Path) -> list[_Layout]:
    return [layout for layout in _LAYOUTS if any(folder.glob(layout.pattern))]


@register_dataset("msrvtt", detect=lambda folder: bool(_layouts_in(folder)), options=["videos", "metadata", "cut"])
def open_msrvtt(source: Source, split: Split) -> Catalogue | None:
    root = user_path(source.path)
    if root.is_file():
        return _open_file(root, source, split)
    folder = option_folder(source, "metadata") or root
    layouts = _layouts_in(folder)
    if not layouts:
        raise DataError(f"{folder} holds no MSR-VTT annotations. Set data.metadata to their folder.")
    cut = source.cut or layouts[0].cuts[0]
    layout = next((layout for layout in layouts if cut in layout.cuts), None)
    if layout is None:
        known = {name for layout in layouts for name in layout.cuts}
        raise DataError(f"The MSR-VTT annotations in {folder} have no cut '{cut}'. {did_you_mean(cut, known)}")
    table = layout.read(folder, cut, split)
    if table is None:
        return None
    catalogue = catalogue_of(f"MSR-VTT {cut} ({split})", table, _video_folders(source, root))
    return replace(catalogue, standard_size=_TEST_SIZES.get(cut) if split == "test" else None)


def _open_file(path: Path, source: Source, split: Split) -> Catalogue | None:
    """One annotation file, under any name. The challenge's JSON has all splits, and any other the one in its name."""
    content = read_json(path) if path.suffix == ".json" else None
    if isinstance(content, dict) and "videos" in content:
        if source.cut not in (None, "full-test"):
            raise DataError(f"{path} alone has no cut '{source.cut}'. Give the folder with the split lists.")
        table = _read_challenge_file(path, split)
    elif split == (source.split or split_in_name(path.name) or "train"):
        table = read_table(path, [VIDEO, CAPTION])
    else:
        return None
    if table is None:
        return None
    return catalogue_of(f"MSR-VTT {path.name} ({split})", table, _video_folders(source, path.parent))


def _video_folders(source: Source, root: Path) -> list[Path]:
    videos = option_folder(source, "videos") or root
    return [videos / name for name in _VIDEO_FOLDERS if (videos / name).is_dir()] or [videos]


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise DataError(f"{path} is missing; this cut of MSR-VTT needs it.")
    return path


def _select_videos(table: Table, videos: list[str], list_file: Path) -> Table:
    table = rows_where(table, pc.is_in(table["video"], value_set=strings(videos)))
    uncaptioned = sorted(set(videos) - set(pc.unique(table["video"]).to_pylist()))
    if uncaptioned:
        raise DataError(f"{list_file} lists videos that have no caption: {some_of(uncaptioned)}.")
    return table


class _IndexUnpickler(DataUnpickler):
    """Also reads NumPy integers, without calling any NumPy function that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name == "scalar":
            return lambda _, data: int.from_bytes(data.encode("latin1") if isinstance(data, str) else data, "little")
        if (module, name) == ("_codecs", "encode"):
            return lambda text, _: text
        return super().find_class(module, name)


def _caption_index(path: Path) -> dict[str, int]:
    # Damaged pickles raise nearly anything.
    with reported_as(DataError, f"{path} is not a mapping from video to index", Exception), path.open("rb") as file:
        return dict(_IndexUnpickler(file, encoding="latin1").load())
