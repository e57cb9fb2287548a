"""The arguments of their `TextVideoDataLoader`, as our data settings."""

from __future__ import annotations

from typing import Any

from freezeframe.compat.foreign import Foreign

_KINDS = {"MSRVTT": "msrvtt", "WebVid": "webvid", "synthetic": "synthetic", "ConceptualCaptions3M": "table"}


def source_of(loader: Foreign) -> dict[str, Any]:
    kind = loader.choose("dataset_name", _KINDS, "")
    if kind == "table":
        loader.note("dataset_name", "read as pictures; the folder must hold one caption table (see docs/data.md).")
    share = float(loader.get("subsample", 1))
    if share > 1:
        loader.note("subsample", "1 or more means all of the data.")
    subsample = share if share < 1 else None
    if kind == "synthetic":
        return {"path": "synthetic", "subsample": subsample}
    return {
        "path": loader.get("data_dir"),
        "kind": kind,
        "metadata": loader.get("metadata_dir"),
        "cut": loader.get("cut"),
        "subsample": subsample,
    }


def reader_of(loader: Foreign) -> str:
    if loader.get("reader") in ("cv2", "av"):
        loader.note("reader", f"{loader.get('reader')} means PyAV.")
    elif "reader" not in loader:
        loader.notes.append(f"{loader.name}.reader: not given, so PyAV in place of decord.")
    return loader.choose("reader", {"cv2": "pyav", "av": "pyav", "decord": "decord"}, "av")


def is_strict(loader: Foreign) -> bool:
    video = loader.section("video_params")
    strict = video.choose("loading", {"strict": True, "lax": False}, "strict")
    if not strict:
        video.note("loading", "a bad clip is named and left out, not replaced by black frames.")
    return strict
