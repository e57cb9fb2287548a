"""What `freezeframe.load` returns, and the forms in which it takes videos."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Iterable, Mapping, Sequence, Union

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from freezeframe.batch import Processed, Text
from freezeframe.core.clips import ClipRef
from freezeframe.core.errors import ConfigError, DataError
from freezeframe.core.paths import escape_name
from freezeframe.core.remote import objects
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.catalogue import Catalogue, strings
from freezeframe.datasets.locating import require_allowed
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.inputs import eval_transform
from freezeframe.inference.rescoring import query_bank_scorers
from freezeframe.media.frames import segments_of
from freezeframe.media.pictures import to_rgb
from freezeframe.models.dual_encoder import DualEncoder

Times = Union[float, str, Iterable[Union[float, str, None]], None]  # One time for all videos, or one for each.


class LoadedModel:
    """What `freezeframe.load` returns. It embeds text and video in one space, where a dot product is a score."""

    def __init__(self, embedder: Embedder, name: str) -> None:
        self.embedder = embedder
        self.name = name

    @property
    def dim(self) -> int:
        return self.embedder.dim

    def encode_text(self, texts: str | Iterable[str]) -> Tensor:
        """L2-normalised float32 embeddings (N, dim), on the CPU."""
        return self.embedder.encode_text(texts).vector

    def encode_video(self, paths: Any, start: Times = None, end: Times = None) -> Tensor:
        """L2-normalised float32 embeddings (N, dim), on the CPU, of one video or of a list. An unreadable one raises.

        A video is the path or the bytes of a video or picture file, RGB frames (T, H, W, 3) or (T, 3, H, W) as an
        array or a tensor, or a list of pictures. `start` and `end`, in seconds or as clock times, make segments of
        files: one time for all, or one for each.
        """
        objects.forget()
        listed = _listed(paths)
        times = zip(_one_each(start, len(listed), "start"), _one_each(end, len(listed), "end"))
        with TemporaryDirectory(prefix="freezeframe-") as folder:
            videos = _Videos(self.embedder, Path(folder))
            keys = [
                escape_name(videos.add(number, video, *own)) for number, (video, own) in enumerate(zip(listed, times))
            ]
            return self.embedder.encode_catalogue(
                Catalogue.from_rows("the given videos", keys, [""] * len(keys), videos)
            )

    @property
    def module(self) -> DualEncoder:
        """The `nn.Module`. `module(frames, text)` takes what `preprocess` and `tokenize` give, on its own device."""
        return self.embedder.model.network

    def tokenize(self, texts: Sequence[str]) -> Text | Processed:
        """`input_ids` and `attention_mask`, each (B, L); or what the model's own processor gives."""
        return self.embedder.model.tokenizer.encode_batch([texts] if isinstance(texts, str) else texts)

    def preprocess(self, frames: Any) -> Tensor:
        """uint8 (T, 3, S, S): all of one video's frames, resized as the model needs. It normalises them itself."""
        if isinstance(frames, (str, os.PathLike, bytes)):
            raise DataError("preprocess takes frames. Read a file's with freezeframe.read_frames.")
        transform = eval_transform(self.embedder.model)
        return transform(torch.tensor(_shrunk(_as_frames(frames, "frames"), transform.decode_side)).permute(0, 3, 1, 2))

    def scores(self, texts: Tensor, videos: Tensor, rescore: str = "none") -> Tensor:
        """(N, M) from the results of `encode_text` and `encode_video`: cosines, or with `rescore="bank"` QB-Norm."""
        if not all(isinstance(rows, Tensor) and rows.shape[1:] == (self.dim,) for rows in (texts, videos)):
            raise DataError(f"scores takes what encode_text and encode_video give: tensors (N, {self.dim}).")
        model = self.embedder.model
        if rescore == "none":
            return texts @ videos.T
        if rescore != "bank" or model.bank is None:
            raise ConfigError("rescore must be 'none', or 'bank' for a model that was saved with a query bank.")
        scorers = query_bank_scorers(texts.numpy(), videos.numpy(), model.bank.numpy(), model.temperature)
        return torch.from_numpy(scorers.t2v(slice(None), slice(None)))

    def close(self) -> None:
        """Frees the IPUs, if it holds any."""
        self.embedder.close()


class _Videos:
    """A frame source for the videos of one call, each under a key: a file's own, or one made up for its frames."""

    def __init__(self, embedder: Embedder, folder: Path) -> None:
        self._reader = embedder.reader
        self._folder = folder
        self._frames: dict[str, np.ndarray] = {}

    def add(self, number: int, video: Any, start: Any, end: Any) -> str:
        if isinstance(video, Mapping):  # As Hugging Face's datasets give it.
            video = video.get("bytes") or video.get("path")
            if isinstance(video, str):  # A dataset has named it and not the user, so no variable is filled in either.
                require_allowed(f"Video {number}", strings([video]))
                return ClipRef.of(video, start, end).key
        if isinstance(video, io.IOBase):
            video = video.read()
        if isinstance(video, (bytes, bytearray, memoryview)):
            content, video = video, self._folder / f"bytes of video {number}{_suffix_of(bytes(video))}"
            video.write_bytes(content)
        if isinstance(video, (str, os.PathLike)):
            return ClipRef.of(str(user_path(os.fspath(video))), start, end).key
        if start is not None or end is not None:
            raise DataError(f"Video {number} is frames, which have no times. Slice them, in place of start and end.")
        frames = _as_frames(video, f"Video {number}")
        key = f"{self._folder}/frames of video {number}{'.jpg' if len(frames) == 1 else ''}"
        self._frames[key] = frames
        return key

    def read(self, path: str, positions: Sequence[float], short_side: int | None = None) -> np.ndarray:
        if path not in self._frames:
            return self._reader.read(path, positions, short_side)
        return _shrunk(self._frames[path][segments_of(positions, len(self._frames[path]))], short_side)

    def read_audio(self, path: str, seconds: float) -> np.ndarray:
        return np.empty(0, np.float32) if path in self._frames else self._reader.read_audio(path, seconds)


def _shrunk(frames: np.ndarray, short_side: int | None) -> np.ndarray:
    """uint8 (T, H, W, 3), downscaled as the reader does a file's. Resizing in one step would give sharper frames."""
    if short_side is None or min(frames.shape[1:3]) <= short_side:
        return frames
    return np.stack([to_rgb(Image.fromarray(frame), short_side) for frame in frames])


def _suffix_of(content: bytes) -> str:
    """The reader tells pictures from videos by their names, and the formats within each by their content."""
    with suppress(OSError, ValueError, Image.DecompressionBombError), Image.open(io.BytesIO(content)) as picture:
        return "" if picture.format in ("GIF", "MPEG") else ".png"
    return ".heic" if content[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1") else ""


def _is_picture(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, (np.ndarray, Tensor)) and value.ndim == 3)


def _listed(videos: Any) -> list[Any]:
    """A list of pictures is one video, and an array with five axes is several."""
    if isinstance(videos, (np.ndarray, Tensor)):
        is_numeric = isinstance(videos, Tensor) or videos.dtype.kind not in "OUS"
        return [videos] if is_numeric and videos.ndim < 5 else list(videos)
    if isinstance(videos, (str, os.PathLike, bytes, bytearray, memoryview, io.IOBase, Mapping)) or not isinstance(
        videos, Iterable
    ):
        return [videos]
    listed = list(videos)
    return [listed] if listed and all(map(_is_picture, listed)) else listed


def _as_frames(video: Any, which: str) -> np.ndarray:
    """uint8 (T, H, W, 3), from a picture, a list of pictures, or an array or a tensor."""
    if _is_picture(video):
        video = [video]
    if isinstance(video, (list, tuple)) and video and all(map(_is_picture, video)):
        pictures = [_as_array(picture) for picture in video]
        if len({picture.shape for picture in pictures}) > 1:
            raise DataError(f"{which} has pictures of different sizes. To embed each alone, give [[a], [b], ...].")
        video = np.stack(pictures)
    if not isinstance(video, (np.ndarray, Tensor)):
        raise DataError(f"{which} is a {type(video).__name__}, not a file's path, bytes, frames or pictures.")
    frames = _as_array(video)
    if frames.ndim != 4 or 3 not in (frames.shape[1], frames.shape[3]) or frames.size == 0:
        raise DataError(f"{which} has the shape {frames.shape}. Give RGB frames, as (T, H, W, 3) or (T, 3, H, W).")
    if frames.dtype.kind == "f" and frames.min() >= 0 and frames.max() <= 1:
        frames = (255 * frames).round().astype(np.uint8)
    if frames.dtype != np.uint8:
        raise DataError(f"{which} is {frames.dtype}. Give uint8, or floats from 0 to 1, without normalising them.")
    return np.ascontiguousarray(frames if frames.shape[3] == 3 else frames.transpose(0, 2, 3, 1))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Image.Image):
        return to_rgb(value, None)
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).detach().cpu().numpy()
    return value


def _one_each(times: Times, count: int, name: str) -> list[Any]:
    if isinstance(times, str) or not isinstance(times, Iterable):
        return [times] * count
    listed = times.tolist() if hasattr(times, "tolist") else list(times)
    if len(listed) != count:
        raise DataError(f"{name} has {len(listed)} times for {count} video(s). Give one, or one for each.")
    return listed
