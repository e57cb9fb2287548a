"""What `freezeframe.load` gives. It is narrow, because each of its names is a promise."""

from __future__ import annotations

import os
from typing import Iterable

import torch
from torch import Tensor

from freezeframe.core.errors import ConfigError, DataError
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.hubs import popularity


class LoadedModel:
    """Embeds text and video in one space, where the dot product of two rows is their score."""

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder

    @property
    def dim(self) -> int:
        return self._embedder.dim

    def encode_text(self, texts: str | Iterable[str]) -> Tensor:
        """float32 unit rows (N, dim), on the CPU."""
        return self._embedder.text_rows(texts)[:, 0]

    def encode_video(self, paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> Tensor:
        """float32 unit rows (N, dim), on the CPU. Pictures work too. An unreadable file raises."""
        return self._embedder.encode_video(paths)

    def scores(self, texts: Tensor, videos: Tensor, rescore: str = "none") -> Tensor:
        """(N, M) from rows of `encode_text` and `encode_video`: cosines, or with `rescore="bank"` as `eval` does."""
        if not all(isinstance(rows, Tensor) and rows.shape[1:] == (self.dim,) for rows in (texts, videos)):
            raise DataError(f"scores takes what encode_text and encode_video give: tensors (N, {self.dim}).")
        bank = self._embedder.bank
        if rescore == "none":
            return texts @ videos.T
        if rescore != "bank" or bank is None:
            raise ConfigError("rescore must be 'none', or 'bank' for a model that was saved with a query bank.")
        hubs = popularity(videos.numpy(), bank.numpy(), self._embedder.temperature)
        return texts @ videos.T - torch.from_numpy(hubs).float()

    def close(self) -> None:
        """Frees the IPUs, if it holds any."""
        self._embedder.close()
