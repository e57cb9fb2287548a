"""Fine-tuning as a short script would do it: transformers' SigLIP 2, stock AdamW and torchcodec, in float32."""

from __future__ import annotations

import csv
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torchcodec.decoders import VideoDecoder
from torchvision.transforms import v2

from benchmarks.tuning_step import with_adapters

MODEL, FRAMES, SIZE, TOKENS = "google/siglip2-base-patch16-224", 4, 224, 64
BATCH, LEARNING_RATE, LORA_LEARNING_RATE, TEMPERATURE = 8, 3e-6, 1e-4, 0.02


def captions_by_video(table: Path) -> dict[Path, list[str]]:
    """The videos are in `videos`, beside the table."""
    captions = defaultdict(list)
    folder = table.parent / "videos"
    with table.open(newline="") as file:
        for row in csv.DictReader(file):
            captions[folder / Path(row["video"]).name].append(row["caption"].lower())
    return captions


class PlainTrainer:
    def __init__(self, train: Path, val: Path, lora: bool = False, bf16: bool = False) -> None:
        """It trains every weight, or with `lora` the adapters that `own-clips-fast` does."""
        torch.manual_seed(0)
        self._arithmetic = partial(torch.autocast, "cpu", torch.bfloat16, enabled=bf16)
        self._train, self._val = captions_by_video(train), captions_by_video(val)
        self._model = transformers.AutoModel.from_pretrained(MODEL)
        self._tokenize = transformers.AutoTokenizer.from_pretrained(MODEL)
        if lora:
            self._model = with_adapters(self._model, blocks=2)
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(
            weights, lr=LORA_LEARNING_RATE if lora else LEARNING_RATE, fused=bf16 or None
        )
        self.steps_per_epoch = len(self._train) // BATCH
        self.val_clips = len(self._val)

    def train(self, steps: int) -> None:
        """An epoch's at most."""
        self._model.train()
        videos = list(self._train)
        for indices in torch.randperm(len(videos)).split(BATCH)[:steps]:
            batch = [videos[index] for index in indices]
            captions = [self._train[video][torch.randint(len(self._train[video]), ())] for video in batch]
            logits = self._encode_text(captions) @ self._encode_video(batch).T / TEMPERATURE
            own = torch.arange(BATCH)
            (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)).backward()
            self._optimizer.step()
            self._optimizer.zero_grad()

    @torch.no_grad()
    def validate(self, clips: int) -> tuple[float, float]:
        """Text-to-video R@1 and R@10, among the first so many clips."""
        self._model.eval()
        videos = list(self._val)[:clips]
        gallery = torch.cat([self._encode_video(videos[at : at + BATCH]) for at in range(0, len(videos), BATCH)])
        ranks = []
        for number, video in enumerate(videos):
            scores = self._encode_text(self._val[video]) @ gallery.T
            ranks += (scores > scores[:, number, None]).sum(dim=1).tolist()
        return 100 * mean(rank < 1 for rank in ranks), 100 * mean(rank < 10 for rank in ranks)

    def _encode_text(self, captions: list[str]) -> Tensor:
        tokens = self._tokenize(captions, padding="max_length", max_length=TOKENS, truncation=True, return_tensors="pt")
        with self._arithmetic():
            vectors = self._model.text_model(tokens.input_ids).pooler_output
        return F.normalize(vectors.float())

    def _encode_video(self, videos: list[Path]) -> Tensor:
        pixels = torch.cat([self._frames(video) for video in videos]) / 127.5 - 1
        with self._arithmetic():
            vectors = F.normalize(self._model.vision_model(pixels).pooler_output.float())
        return F.normalize(vectors.unflatten(0, (-1, FRAMES)).mean(dim=1))

    def _frames(self, video: Path) -> Tensor:
        """uint8 (T, 3, S, S): a frame of each segment, at random in training and otherwise the middle one."""
        decoder = VideoDecoder(video, seek_mode="approximate")
        offsets: Any = torch.rand(FRAMES) if self._model.training else 0.5
        frames = decoder.get_frames_at(((torch.arange(FRAMES) + offsets) * len(decoder) / FRAMES).long().tolist())
        return v2.functional.resize(frames.data, [SIZE, SIZE])
