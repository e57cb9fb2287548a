"""Leaving out the segments whose words the starting model finds unrelated to their picture.

Much of what is said in a video is not about what it shows. Models differ in how their cosines spread, so a segment is
judged by its rank among others.
"""

from __future__ import annotations

from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from freezeframe.backends.choosing import choose_torch
from freezeframe.core.console import logger
from freezeframe.core.errors import DataError
from freezeframe.core.seeding import rng_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.inference.embedder import Embedder, encode_videos
from freezeframe.inference.settings import EmbedSettings
from freezeframe.models.building import build_model
from freezeframe.runs.settings import TrainConfig

_MOST_RIVALS = 2048
_CAPTIONS_AT_ONCE = 4096


def unrelated_segments(config: TrainConfig, train: Catalogue) -> np.ndarray:
    """(V,) bool. A clip that has any caption of people's is never among them. Every process calls it."""
    is_judged = np.bincount(train.video_of_caption[~train.is_model_labelled], minlength=len(train)) == 0
    unrelated = np.zeros(len(train), bool)
    if is_judged.sum() < 2 or not config.data.relatedness:
        return unrelated
    if not config.model.init:
        logger.info("No segment is left out as unrelated to its words, since there is no model.init to judge that.")
        return unrelated
    segments = train.select(is_judged)
    texts, videos = _embedded(config, segments)
    is_related = _shares_beaten(texts, videos, segments.video_of_caption) >= config.data.relatedness
    is_related |= ~videos.any(dim=1).numpy()[segments.video_of_caption]  # Training will name an unreadable one.
    unrelated[is_judged] = np.bincount(segments.video_of_caption[is_related], minlength=len(segments)) == 0
    if unrelated.all():
        raise DataError(f"{config.model.init} finds no words of {train.name} related to their pictures.")
    logger.info(f"Model-labelled: {unrelated.sum():,} of {len(segments):,} segments are left out as unrelated.")
    return unrelated


def _embedded(config: TrainConfig, segments: Catalogue) -> tuple[Tensor, Tensor]:
    """Captions (C, E), and segments (V, E) by their middle frames. An unreadable one is zeros."""
    model, backend = build_model(config.model, config.seed), choose_torch(config, use_torchrun=True)
    settings = EmbedSettings(
        precision=config.eval.precision, frames=None if model.network.video.has_fixed_frames else 1
    )
    with closing(Embedder(model, backend, settings, config.data)) as embedder:
        (embedded,) = encode_videos([embedder], segments, lambda video, error: None)
        return embedder.encode_captions(segments, np.arange(len(segments.captions))).vector, embedded.embeddings.vector


def _shares_beaten(texts: Tensor, videos: Tensor, video_of_caption: np.ndarray) -> np.ndarray:
    """(C,): the share of other segments that fit each caption no better than its own does."""
    rivals = torch.from_numpy(rng_for("relatedness").permutation(len(videos))[:_MOST_RIVALS])
    shares = []
    for own_texts, own in zip(texts.split(_CAPTIONS_AT_ONCE), torch.tensor(video_of_caption).split(_CAPTIONS_AT_ONCE)):
        is_other = rivals != own[:, None]
        is_beaten = own_texts @ videos[rivals].T <= (own_texts * videos[own]).sum(dim=1, keepdim=True)
        shares.append((is_beaten & is_other).sum(dim=1).double() / is_other.sum(dim=1))
    return torch.cat(shares).numpy()
