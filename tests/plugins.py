"""Two backbones and a loss, written as another package would write them: with public names only."""

import torch
from torch import nn

from freezeframe.models import Features, Loss, Settings, TextBackbone, VideoBackbone, register_backbone, register_loss


class ConvNetOptions(Settings):
    channels: int = 4


@register_backbone("frame-convnet")
class FrameConvNet(VideoBackbone):
    config_type = ConvNetOptions
    per_frame = True

    def __init__(self, architecture):
        super().__init__(architecture)
        self.stem = nn.Conv2d(3, self.options.channels, 3, stride=2)
        self.norm = nn.GroupNorm(1, self.options.channels)
        self.projection = nn.Linear(self.options.channels, self.embed_dim)

    def forward(self, frames):
        maps = self.norm(self.stem(frames.flatten(0, 1) / 127.5 - 1)).relu()
        return Features(self.projection(maps.mean(dim=(2, 3))).unflatten(0, frames.shape[:2]))


@register_backbone("bag-of-words")
class BagOfWords(TextBackbone):
    def __init__(self, architecture):
        super().__init__(architecture)
        self.words = nn.Embedding(architecture.text.vocabulary, architecture.text.width)
        self.projection = nn.Linear(architecture.text.width, self.embed_dim)

    def forward(self, text):
        mask = text.attention_mask[:, :, None]
        return Features(self.projection((self.words(text.input_ids) * mask).sum(dim=1) / mask.sum(dim=1)))


class WeightedOptions(Settings):
    alignment: float = 1.0


@register_loss("weighted-infonce")
class WeightedInfoNCE(Loss):
    """InfoNCE with a learned weight for each direction, and a term that pulls true pairs together."""

    config_type = WeightedOptions

    def __init__(self, options, embed_dim):
        super().__init__(options, embed_dim)
        self.log_variances = nn.Parameter(torch.zeros(2))

    def forward(self, inputs):
        terms = {}
        for name, log_variance in zip(("t2v", "v2t"), self.log_variances):
            similarity, targets, false_negative_mask = getattr(inputs, name)
            logits = (inputs.logit_scale * similarity).masked_fill(false_negative_mask, -1e4)
            terms[name] = nn.functional.cross_entropy(logits, targets) * (-log_variance).exp() + log_variance
        distances = (inputs.text - inputs.video).square().sum(dim=1)
        return {**terms, "alignment": self.options.alignment * distances.mean()}
