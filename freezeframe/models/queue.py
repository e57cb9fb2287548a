"""Recent embeddings as further negatives, for a loss that sees only a small micro-batch."""

from __future__ import annotations

import torch
from torch import Tensor, nn


class NegativeQueue(nn.Module):
    """The newest `size` pairs, newest first. It moves by copying, which is all that an IPU's buffers allow."""

    texts: Tensor
    videos: Tensor
    video_id: Tensor
    caption_id: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        for name in ("texts", "videos"):
            self.register_buffer(name, torch.zeros(size, width))
        for name in ("video_id", "caption_id"):
            self.register_buffer(name, torch.full((size,), -1, dtype=torch.int32))  # -1 is an empty slot.

    def forward(self, texts: Tensor, videos: Tensor, video_id: Tensor, caption_id: Tensor) -> list[Tensor]:
        """Each of (B, ...) followed by the queue's entries, (B + size, ...). The batch then joins the queue."""
        held = (self.texts, self.videos, self.video_id, self.caption_id)
        joined = [torch.cat([new.to(old.dtype), old]) for new, old in zip((texts, videos, video_id, caption_id), held)]
        for old, both in zip(held, joined):
            old.copy_(both[: len(old)].detach())
        return joined
