"""The module that a back end trains."""

from __future__ import annotations

import math
from typing import Callable, Literal, Mapping

import torch
from torch import Tensor, nn

from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import Tower, unit
from freezeframe.models.losses import mixed_targets, own_pairs, related, sigmoid_loss, softmax_loss
from freezeframe.models.queue import NegativeQueue
from freezeframe.models.settings import LossSettings

# What mixup adds to a batch: how many rows on each row's partner lies, and the weight of its own clip.
MIX = ("partner", "weight")


def labels_of(batch: Mapping[str, Tensor]) -> list[Tensor]:
    """What `Objective.loss` takes after the vectors. The labels of several micro-batches may be joined."""
    return [batch[name] for name in ("video_id", "caption_id", *MIX) if name in batch]


def _in_parts(encode: Callable[..., list[Tensor]], tower: Tower, rows: int | None, *inputs: Tensor) -> list[Tensor]:
    """A frozen tower needs no graph, and so no more than `rows` of a batch in memory."""
    if rows is None or tower.learns() or inputs[0].is_floating_point():
        return encode(*inputs)
    with torch.no_grad():
        parts = [encode(*part) for part in zip(*(tensor.split(rows) for tensor in inputs))]
    return [torch.cat(column) for column in zip(*parts)]


class LogitScaleCap(nn.Module):
    """Gives the logit scale that clamping its parameter after every update would have left.

    PopTorch makes many updates in one call, and nothing can clamp a parameter between them. So a buffer adds up what
    those clamps would have taken off. AdamW's steps do not depend on the parameter's value, which makes the two the
    same. Where the parameter is clamped, the buffer stays at zero.
    """

    excess: Tensor

    def __init__(self, maximum: float) -> None:
        super().__init__()
        self.maximum = maximum
        self.register_buffer("excess", torch.zeros(()))

    def forward(self, logit_scale: Tensor) -> Tensor:
        excess = self.excess + (logit_scale.detach() - self.excess - self.maximum).clamp(min=0)
        self.excess.copy_(excess)
        return logit_scale - excess


class Objective(nn.Module):
    """The network and its loss in one call, which is the form that PopTorch compiles."""

    frozen_rows: int | None = None  # A back end sets it, unless its pipeline forbids entering a tower twice.

    def __init__(
        self, network: DualEncoder, settings: LossSettings, mixup: Literal["inputs", "features"] | None = None
    ) -> None:
        """With `mixup`, batches have `MIX`. Their inputs come mixed, or else their video features are mixed here."""
        super().__init__()
        self.network, self.kind, self.mixup = network, settings.kind, mixup
        self.cap = LogitScaleCap(-math.log(settings.min_temperature)) if settings.learn_temperature else None
        self.queue = NegativeQueue(settings.queue, network.architecture.embed_dim) if settings.queue else None
        network.logit_scale.requires_grad_(settings.learn_temperature)
        network.logit_bias.requires_grad_(settings.kind == "sigmoid")
        self.clamp_logit_scale()

    def clamp_logit_scale(self) -> None:
        """Puts a learned temperature back within its bound, so that all who read it see what the loss does."""
        if self.cap is not None:
            self.network.logit_scale.data.clamp_(max=self.cap.maximum)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The loss of one micro-batch."""
        captions, clips = self.embed(batch)
        labels = labels_of(batch)
        loss = self.loss(captions[:, 0], clips[:, 0], *labels)
        return loss if self.network.reranker is None else loss + self.reranking_loss(captions, clips, *labels)

    def embed(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Captions and clips, as `DualEncoder` gives them."""
        network = self.network
        text, video, sound = (
            [batch[name] for name in names if name in batch]
            for names in (("tokens", "mask", "words"), ("video", "patches"), ("sound", "heard"))
        )
        captions = network.captions(_in_parts(network.read, network.text, self.frozen_rows, *text), batch["mask"])
        features = _in_parts(network.watch, network.video, self.frozen_rows, *video)
        if self.mixup == "features":
            partners = torch.arange(len(captions), device=captions.device) + batch["partner"]
            for number, own in enumerate(features):
                weight = batch["weight"].reshape(-1, *[1] * (own.ndim - 1)).to(own.dtype)
                features[number] = weight * own + (1 - weight) * own.index_select(0, partners)
        return captions, network.clips(features, *sound)

    def loss(self, texts: Tensor, videos: Tensor, video_id: Tensor, caption_id: Tensor, *mix: Tensor) -> Tensor:
        """From the towers' outputs (B, E), in float32 whatever they were computed in."""
        texts, videos = unit(texts), unit(videos)
        batch = (texts, videos, video_id, caption_id)
        all_texts, all_videos, video_id, caption_id = batch if self.queue is None else self.queue(*batch)
        return self._both_ways(texts @ all_videos.t(), videos @ all_texts.t(), video_id, caption_id, *mix)

    def reranking_loss(self, captions: Tensor, clips: Tensor, *labels: Tensor) -> Tensor:
        """Every clip is conditioned on every caption, so the reranker meets far more wrong pairs than right ones."""
        cosines = captions[:, 0] @ clips[:, 0].t() + self.network.gains(captions[None], clips[None])[0]
        return self._both_ways(cosines, cosines.t(), *labels)

    def _both_ways(self, t2v: Tensor, v2t: Tensor, video_id: Tensor, caption_id: Tensor, *mix: Tensor) -> Tensor:
        kin, scale = related(video_id, caption_id, len(t2v)), self._scale()
        if mix:
            targets = mixed_targets(*mix)
            # A mixed clip is no negative for the kin of either source.
            ignored = (targets @ kin.float() > 0) & (targets == 0)
            directions = [(t2v * scale, targets.t(), ignored.t()), (v2t * scale, targets, ignored)]
        else:
            own = own_pairs(len(t2v), t2v.shape[1], t2v.device)
            directions = [(cosines * scale, own.float(), kin & ~own) for cosines in (t2v, v2t)]
        if self.kind == "sigmoid":
            # The mean, because both directions hold each pair of the batch.
            bias = self.network.logit_bias.float()
            there, back = (sigmoid_loss(logits + bias, *rest) for logits, *rest in directions)
            return (there + back) / 2
        there, back = (softmax_loss(*direction) for direction in directions)
        return there + back  # The sum, as in Frozen in Time.

    def _scale(self) -> Tensor:
        scale = self.network.logit_scale.float()
        return (scale if self.cap is None else self.cap(scale)).exp()


def start_temperature(network: DualEncoder, settings: LossSettings) -> None:
    """Sets the temperature of a run that is starting; a resumed one keeps what it had."""
    if settings.temperature is not None:
        network.logit_scale.data.fill_(-math.log(settings.temperature))
