"""Contrastive losses, and the module that a back end trains."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import MASKED, unit
from freezeframe.models.queue import NegativeQueue
from freezeframe.models.settings import LossSettings


def own_pairs(rows: int, columns: int, device: torch.device) -> Tensor:
    """(rows, columns) bool, true on the diagonal. An IPU has no `eye`."""
    return torch.arange(rows, device=device)[:, None] == torch.arange(columns, device=device)[None, :]


def not_negatives(video_id: Tensor, caption_id: Tensor, rows: int) -> Tensor:
    """(rows, K) bool, from the ids (K,) of a batch and what follows it: empty slots, and others that share a
    row's video or caption."""
    related = (video_id[:rows, None] == video_id[None, :]) | (caption_id[:rows, None] == caption_id[None, :])
    return (related | (video_id[None, :] < 0)) & ~own_pairs(rows, len(video_id), video_id.device)


def softmax_loss(logits: Tensor, ignored: Tensor) -> Tensor:
    """Cross-entropy of one direction: (B, K) queries by candidates, with each query's own on the diagonal."""
    return F.cross_entropy(logits.masked_fill(ignored, MASKED), torch.arange(len(logits), device=logits.device))


def sigmoid_loss(logits: Tensor, ignored: Tensor) -> Tensor:
    """SigLIP's loss (Zhai et al., 2023): each pair of (B, K) is a question of yes or no."""
    wrong = torch.where(own_pairs(len(logits), logits.shape[1], logits.device), -logits, logits)
    return F.softplus(wrong).masked_fill(ignored, 0.0).sum() / len(logits)


class Objective(nn.Module):
    """The network and its loss in one call, which is the form that PopTorch compiles."""

    def __init__(self, network: DualEncoder, settings: LossSettings) -> None:
        super().__init__()
        self.network, self.kind = network, settings.kind
        self.learn_temperature = settings.learn_temperature
        self.max_logit_scale = -math.log(settings.min_temperature)
        self.queue = NegativeQueue(settings.queue, network.architecture.embed_dim) if settings.queue else None
        network.logit_scale.requires_grad_(settings.learn_temperature)
        network.logit_bias.requires_grad_(settings.kind == "sigmoid")

    def forward(self, video: Tensor, tokens: Tensor, mask: Tensor, video_id: Tensor, caption_id: Tensor) -> Tensor:
        """The loss of one micro-batch."""
        texts = self.network.text(tokens, mask)
        return self.loss(texts, self.network.video(video), video_id, caption_id)

    def loss(self, texts: Tensor, videos: Tensor, video_id: Tensor, caption_id: Tensor) -> Tensor:
        """From the towers' outputs (B, E), in float32 whatever they were computed in."""
        texts, videos, scale = unit(texts), unit(videos), self._scale()
        batch = (texts, videos, video_id, caption_id)
        all_texts, all_videos, video_id, caption_id = batch if self.queue is None else self.queue(*batch)
        ignored = not_negatives(video_id, caption_id, len(texts))
        directions = (texts @ all_videos.t() * scale, videos @ all_texts.t() * scale)
        if self.kind == "sigmoid":
            # The mean, because both directions hold each pair of the batch.
            there, back = (sigmoid_loss(logits + self.network.logit_bias.float(), ignored) for logits in directions)
            return (there + back) / 2
        there, back = (softmax_loss(logits, ignored) for logits in directions)
        return there + back  # The sum, as in Frozen in Time.

    def _scale(self) -> Tensor:
        scale = self.network.logit_scale.float()
        if self.learn_temperature:
            # A plain clamp has no gradient beyond the cap, and the temperature would stick there.
            scale = scale - (scale - self.max_logit_scale).clamp(min=0).detach()
        return scale.exp()


def start_temperature(network: DualEncoder, settings: LossSettings) -> None:
    """Sets the temperature of a run that is starting; a resumed one keeps what it had."""
    if settings.temperature is not None:
        network.logit_scale.data.fill_(-math.log(settings.temperature))
