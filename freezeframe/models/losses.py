"""Contrastive losses, and the module that a back end trains."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import MASKED, unit
from freezeframe.models.settings import LossSettings


def false_negatives(video_id: Tensor, caption_id: Tensor) -> Tensor:
    """(B, B) bool: pairs of different rows that share a video or a caption."""
    rows = torch.arange(len(video_id), device=video_id.device)
    related = (video_id[:, None] == video_id[None, :]) | (caption_id[:, None] == caption_id[None, :])
    return related & (rows[:, None] != rows[None, :])


def softmax_loss(logits: Tensor, ignored: Tensor) -> Tensor:
    """Cross-entropy of (B, B) captions by videos; the sum of both directions, as in Frozen in Time."""
    logits = logits.masked_fill(ignored, MASKED)
    own = torch.arange(len(logits), device=logits.device)
    return F.cross_entropy(logits, own) + F.cross_entropy(logits.t(), own)


def sigmoid_loss(logits: Tensor, ignored: Tensor) -> Tensor:
    """SigLIP's loss (Zhai et al., 2023): each pair of (B, B) is a question of yes or no."""
    rows = torch.arange(len(logits), device=logits.device)
    wrong = torch.where(rows[:, None] == rows[None, :], -logits, logits)
    return F.softplus(wrong).masked_fill(ignored, 0.0).sum() / len(logits)


class Objective(nn.Module):
    """The network and its loss in one call, which is the form that PopTorch compiles."""

    def __init__(self, network: DualEncoder, settings: LossSettings) -> None:
        super().__init__()
        self.network, self.kind = network, settings.kind
        self.learn_temperature = settings.learn_temperature
        self.max_logit_scale = -math.log(settings.min_temperature)
        network.logit_scale.requires_grad_(settings.learn_temperature)
        network.logit_bias.requires_grad_(settings.kind == "sigmoid")

    def forward(self, video: Tensor, tokens: Tensor, mask: Tensor, video_id: Tensor, caption_id: Tensor) -> Tensor:
        """The loss of one micro-batch."""
        texts = self.network.text(tokens, mask)
        return self.loss(texts, self.network.video(video), video_id, caption_id)

    def loss(self, texts: Tensor, videos: Tensor, video_id: Tensor, caption_id: Tensor) -> Tensor:
        """From the towers' outputs (B, E), in float32 whatever they were computed in."""
        logits = unit(texts) @ unit(videos).t() * self._scale()
        ignored = false_negatives(video_id, caption_id)
        if self.kind == "sigmoid":
            return sigmoid_loss(logits + self.network.logit_bias.float(), ignored)
        return softmax_loss(logits, ignored)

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
