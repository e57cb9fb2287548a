"""Mixup: the step that prepares a loaded batch for the loss. It runs in the loader's workers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from freezeframe.core.seeding import rng_for
from freezeframe.datasets.sampler import SampleKey
from freezeframe.datasets.settings import MixupSettings
from freezeframe.datasets.transforms import resize


@dataclass(frozen=True)
class Mixup:
    """Pairs each sample with another of its micro-batch, and mixes the inputs that the settings name.

    Each sample gains `weight`, its own share, and `partner`, how many rows on the other lies. Being relative, that
    stays true when micro-batches are joined. Video features are mixed later, by the objective.
    """

    settings: MixupSettings
    micro_batch: int

    def __call__(self, samples: list[dict[str, Any]], draws: Sequence[SampleKey]) -> list[dict[str, Any]]:
        mixed = []
        for start in range(0, len(samples), self.micro_batch):
            # By what the micro-batch holds, so that neither workers nor ranks nor resuming change the draw.
            rng, rows = rng_for("mixup", *draws[start]), samples[start : start + self.micro_batch]
            order = rng.permutation(len(rows))
            partners = np.roll(order, 1)[np.argsort(order)]  # One cycle: nobody is left with itself.
            for row, partner in enumerate(partners.tolist()):
                mixed.append({**self._mixed(rows[row], rows[partner], rng), "partner": np.int32(partner - row)})
        return mixed

    def _mixed(self, own: dict[str, Any], other: dict[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        settings, sample = self.settings, dict(own)
        weight = settings.weight or rng.beta(settings.alpha, settings.alpha)
        # Without both sounds nothing of the partner would be in the clip, so its caption must not be a target.
        lacking = settings.modality == "audio" and not (own["heard"] and other["heard"])
        # Both captions would be wholly true of such a pair, and shared targets would say half true.
        kin = any(own[name] == other[name] for name in ("video_id", "caption_id"))
        if rng.random() >= settings.probability or lacking or kin:
            weight = 1.0
        if settings.mixes_pixels and settings.video == "split":
            sample["video"], weight = split_screen(own["video"], other["video"], weight, rng.random() < 0.5)
        elif settings.mixes_pixels and weight < 1:
            sample["video"] = torch.lerp(other["video"].float(), own["video"].float(), weight).round_().byte()
        if settings.modality != "video":
            shares = np.array([weight * own["heard"], (1 - weight) * other["heard"]], np.float32)
            sample["heard"] = bool(shares.any())
            shares /= shares.sum() or 1  # The one sound that there is keeps its strength.
            sample["sound"] = shares[0] * own["sound"] + shares[1] * other["sound"]
            if settings.mixes_waveforms:
                sample["waveform"] = overlaid([own["waveform"], other["waveform"]] if shares.all() else [], shares)
        return {**sample, "weight": np.float32(weight)}


def split_screen(own: Tensor, other: Tensor, weight: float, own_left: bool) -> tuple[Tensor, float]:
    """Two clips (T, 3, S, S) side by side, and the first's exact share. Squeezed, not cut, both keep all that their
    captions describe."""
    height, width = own.shape[-2:]
    columns = round(weight * width)
    panes = [resize(clip, height, count) for clip, count in ((own, columns), (other, width - columns)) if count]
    return torch.cat(panes if own_left else panes[::-1], dim=-1), columns / width


def overlaid(waveforms: Sequence[np.ndarray], shares: np.ndarray) -> np.ndarray:
    """(n,), as long as the longest. Each is first brought to one loudness, or the louder would drown the other."""
    mixed = np.zeros(max(map(len, waveforms), default=0), np.float32)
    levels = [float(np.sqrt(np.mean(np.square(waveform)))) for waveform in waveforms]
    for waveform, share, level in zip(waveforms, shares, levels):
        mixed[: len(waveform)] += waveform * (share * min(levels) / level)
    return mixed
