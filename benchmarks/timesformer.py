"""The training baseline: transformers' TimeSformer and DistilBERT under stock AdamW, in float32."""

from __future__ import annotations

import torch
import torch.nn.functional as F
import transformers
from torch import nn

FRAMES, SIZE, TOKENS = 4, 224, 36


class Baseline:
    """ViT-B/32's sizes. The weights are random, which changes no product's cost."""

    def __init__(self, device: str, batch: int) -> None:
        video = transformers.TimesformerConfig(image_size=SIZE, patch_size=32, num_frames=FRAMES)
        self.parts = nn.ModuleDict(
            {
                "video": transformers.TimesformerModel(video),
                "text": transformers.DistilBertModel(transformers.DistilBertConfig()),
                "video_projection": nn.Linear(768, 256),
                "text_projection": nn.Sequential(nn.ReLU(), nn.Linear(768, 256)),
            }
        ).to(device)
        self.optimizer = torch.optim.AdamW(self.parts.parameters(), lr=3e-5)
        self.frames = torch.randn(batch, FRAMES, 3, SIZE, SIZE, device=device)
        self.tokens = torch.randint(1000, 30000, (batch, TOKENS), device=device)
        self.mask = (torch.arange(TOKENS) < torch.randint(10, 19, (batch, 1))).long().to(device)

    def step(self) -> float:
        parts = self.parts
        videos = parts["video_projection"](parts["video"](self.frames).last_hidden_state[:, 0])
        texts = parts["text_projection"](parts["text"](self.tokens, self.mask).last_hidden_state[:, 0])
        logits = F.normalize(texts) @ F.normalize(videos).T / 0.05
        own = torch.arange(len(logits), device=logits.device)
        loss = F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
