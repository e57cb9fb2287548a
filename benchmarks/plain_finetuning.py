"""Fine-tuning as a short script would do it: transformers' SigLIP 2, stock AdamW and torchcodec, in float32."""

from __future__ import annotations

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

MODEL, FRAMES, SIZE, TOKENS = "google/siglip2-base-patch16-224", 4, 224, 64
BATCH, LEARNING_RATE, TEMPERATURE = 8, 3e-6, 0.02


def captions_by_video(table: Path) -> dict[Path, list[str]]:
    captions = defaultdict(list)
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            captions[table.parent / row["video"]].append(row["caption"].lower())
    return captions


class PlainTrainer:
    def __init__(self, train: Path, val: Path) -> None:
        torch.manual_seed(0)
        self._train, self._val = captions_by_video(train), captions_by_video(val)
        self._model = transformers.AutoModel.from_pretrained(MODEL)
        self._tokenize = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=LEARNING_RATE)

    def train_epoch(self) -> None:
        self._model.train()
        videos = list(self._train)
        for indices in torch.randperm(len(videos)).split(BATCH)[: len(videos) // BATCH]:
            batch = [videos[index] for index in indices]
            captions = [self._train[video][torch.randint(len(self._train[video]), ())] for video in batch]
            logits = self._encode_text(captions) @ self._encode_video(batch).T / TEMPERATURE
            own = torch.arange(BATCH)
            (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    @torch.no_grad()
    def validate(self) -> float:
        """Text-to-video R@1."""
        self._model.eval()
        videos = list(self._val)
        gallery = torch.cat([self._encode_video(videos[at : at + BATCH]) for at in range(0, len(videos), BATCH)])
        found = [
            (self._encode_text(captions) @ gallery.T).argmax(dim=1) == number
            for number, captions in enumerate(self._val.values())
        ]
        return 100 * torch.cat(found).float().mean().item()

    def _encode_text(self, captions: list[str]) -> Tensor:
        tokens = self._tokenize(captions, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
        return F.normalize(self._model.text_model(tokens.input_ids).pooler_output)

    def _encode_video(self, videos: list[Path]) -> Tensor:
        pixels = torch.cat([self._frames(video) for video in videos]) / 127.5 - 1
        vectors = F.normalize(self._model.vision_model(pixels).pooler_output)
        return F.normalize(vectors.unflatten(0, (-1, FRAMES)).mean(dim=1))

    def _frames(self, video: Path) -> Tensor:
        """uint8 (T, 3, S, S): a frame of each segment, at random in training and otherwise the middle one."""
        decoder = VideoDecoder(video, seek_mode="approximate")
        offsets: Any = torch.rand(FRAMES) if self._model.training else 0.5
        frames = decoder.get_frames_at(((torch.arange(FRAMES) + offsets) * len(decoder) / FRAMES).long().tolist())
        return v2.functional.resize(frames.data, [SIZE, SIZE])
