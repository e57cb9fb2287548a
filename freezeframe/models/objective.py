"""The module that every back end trains: a dual encoder together with its loss."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any, Callable, Iterator, Mapping, NamedTuple

import torch
from torch import Tensor, nn

from freezeframe.batch import Batch, Features, Mix, Targets, concatenate, map_tensors, overlap, split
from freezeframe.core.errors import ModelError
from freezeframe.core.plugins import validate_options
from freezeframe.core.seeding import seed_for
from freezeframe.models.backbones import Backbone
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.layers import l2_normalize
from freezeframe.models.losses import Direction, Loss, LossInputs, LossTerms, losses
from freezeframe.models.settings import LossSettings


class Pairs(NamedTuple):
    """The embeddings of a batch. Those of several micro-batches or ranks can be concatenated."""

    text: Tensor  # (B, E)
    video: Tensor  # (B, E)
    targets: Targets
    negatives: Tensor | None = None  # (B, E): hard negative captions


class Encoded(NamedTuple):
    pairs: Pairs
    local_terms: LossTerms  # The loss terms that compare samples only within their own micro-batch.


class MemoryBank(nn.Module):
    """A queue of the latest embeddings, which serve as further negatives and get no gradient."""

    texts: Tensor
    videos: Tensor
    video_id: Tensor
    caption_id: Tensor
    span: Tensor

    def __init__(self, size: int, embed_dim: int) -> None:
        super().__init__()
        for name in ("texts", "videos"):
            self.register_buffer(name, torch.zeros(size, embed_dim))
        for name in ("video_id", "caption_id"):
            self.register_buffer(name, torch.full((size,), -1, dtype=torch.int32))  # -1 marks an empty slot.
        self.register_buffer("span", torch.zeros(size, 3, dtype=torch.int32))

    def forward(self, pairs: Pairs) -> Pairs:
        """Returns the batch followed by the bank, and pushes the batch into the bank."""
        targets = pairs.targets
        ids = Targets(self._push(self.video_id, targets.video_id), self._push(self.caption_id, targets.caption_id))
        if targets.span is not None:
            ids = ids._replace(span=self._push(self.span, targets.span))
        return Pairs(self._push(self.texts, pairs.text), self._push(self.videos, pairs.video), ids)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Version 1 kept no spans. Empty ones overlap nothing, which is right, because it had no segments."""
        self.load_state_dict({"span": self.span, **state})

    @staticmethod
    def _push(queue: Tensor, new: Tensor) -> Tensor:
        # A ring buffer would need an index that changes, and an IPU's buffers can only be copied whole.
        joined = torch.cat([new.to(queue.dtype), queue])
        queue.copy_(joined[: len(queue)].detach())
        return joined


class LogitScaleCap(nn.Module):
    """Gives the logit scale that clamping its parameter after every update would have left.

    PopTorch makes many updates in one call, and nothing can clamp a parameter between them. So a buffer adds up what
    those clamps would have taken off. AdamW's steps do not depend on the parameter's value, which makes the two the
    same. On back ends that do clamp the parameter, the buffer stays at zero.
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
    """`objective(objective.encode(batch))` gives the loss terms.

    It has two steps so that a back end can gather embeddings from other ranks and micro-batches in between.
    """

    def __init__(
        self,
        network: DualEncoder,
        settings: LossSettings,
        patch_dropout: float = 0.0,
        mixes_features: bool = False,
        seed: int = 0,
    ) -> None:
        """`mixes_features` applies mixup to the video features. Otherwise the loader has mixed the inputs."""
        super().__init__()
        self.network = network
        self.patch_dropout = patch_dropout
        self.mixes_features = mixes_features
        self.memory_bank_size = settings.queue
        self.cap = LogitScaleCap(-math.log(settings.min_temperature)) if settings.learn_temperature else None
        kind = losses[settings.kind]
        options = validate_options(kind.config_type, settings.options, settings.kind)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed_for("loss", seed))
            self.loss = kind(options, network.architecture.embed_dim)
        network.logit_scale.requires_grad_(settings.learn_temperature)
        network.logit_bias.requires_grad_(kind.uses_logit_bias)
        self.clamp_logit_scale()

    def trainable_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """By their names in checkpoints."""
        named = [*self.network.named_parameters(), *self.loss.named_parameters(prefix="loss")]
        return ((name, parameter) for name, parameter in named if parameter.requires_grad)

    def term_names(self) -> list[str]:
        """The keys of `forward`'s result without a reranker, found by running a copy of the loss on a dummy batch."""
        ones, embeddings = torch.ones(2, 2), torch.ones(2, self.network.architecture.embed_dim)
        direction = Direction(ones, torch.eye(2), ones < 0)
        inputs = LossInputs(direction, direction, embeddings, embeddings, torch.ones(()), torch.zeros(()))
        return list(_checked_terms(copy.deepcopy(self.loss), inputs))

    def new_memory_bank(self) -> MemoryBank | None:
        """One replica's, if the settings ask for any."""
        size = self.memory_bank_size
        return MemoryBank(size, self.network.architecture.embed_dim) if size else None

    def clamp_logit_scale(self) -> None:
        """Puts a learned temperature back within its bound, so that all who read it see what the loss does."""
        if self.cap is not None:
            self.network.logit_scale.data.clamp_(max=self.cap.maximum)

    def encode(self, batch: Batch, frozen_batch_size: int | None = None) -> Encoded:
        """A frozen backbone runs on `frozen_batch_size` samples at a time, if that is given."""
        network = self.network
        text_features = partial(network.text_features, with_tokens=True)
        # A pipeline of IPUs can run a backbone only once, so hard negatives join the captions.
        captions = batch.text if batch.negatives is None else concatenate([batch.text, batch.negatives])
        text = network.text_heads(_extract(text_features, network.text, captions, frozen_batch_size), with_tokens=True)
        negatives = None
        if batch.negatives is not None:
            text, (negatives, *_) = split(text, len(batch.targets.video_id))

        patch_dropout = self.patch_dropout if network.training else 0.0
        video_features = partial(network.video_features, with_tokens=True, patch_dropout=patch_dropout)
        features = _extract(video_features, network.video, batch.video, frozen_batch_size)
        if self.mixes_features and batch.targets.mix is not None:
            features = map_tensors(partial(_mixed, batch.targets.mix), features)
        video = network.video_heads(features, batch.audio, with_tokens=True)

        pairs = Pairs(text.vector, video.vector, batch.targets, negatives)
        if network.reranker is None:
            return Encoded(pairs, {})
        # Every clip is conditioned on every caption, so the reranker meets far more wrong pairs than right ones.
        with torch.autocast(text.vector.device.type, enabled=False):
            similarity = text.vector @ video.vector.t() + network.rerank_all_pairs(text, video)
            terms = self._loss_terms(pairs._replace(negatives=None), pairs.targets, similarity, similarity.t())
        return Encoded(pairs, {f"reranker/{name}": term for name, term in terms.items()})

    def forward(self, encoded: Encoded, memory_bank: MemoryBank | None = None) -> LossTerms:
        # They are unit vectors already. Normalising here as well keeps the rounding that released runs resume with.
        pairs = encoded.pairs._replace(text=l2_normalize(encoded.pairs.text), video=l2_normalize(encoded.pairs.video))
        candidates = pairs if memory_bank is None else memory_bank(pairs)
        t2v = pairs.text @ candidates.video.t()
        v2t = pairs.video @ candidates.text.t()
        return {**self._loss_terms(pairs, candidates.targets, t2v, v2t), **encoded.local_terms}

    def _loss_terms(self, pairs: Pairs, candidates: Targets, t2v: Tensor, v2t: Tensor) -> LossTerms:
        """`t2v` and `v2t` are the cosines (B, K) of the pairs with the candidates."""
        related = _related(pairs.targets, candidates)
        if pairs.targets.mix is None:
            # An IPU has no `eye`.
            own = _indices(t2v)[:, None] == _indices(candidates.video_id)[None, :]
            by_text = Direction(t2v, own.float(), related & ~own)
            by_video = by_text._replace(similarity=v2t)
        else:
            targets = _soft_targets(pairs.targets.mix)
            # A mixed clip is no negative for anything that is related to either of its sources.
            false_negatives = (targets @ related.float() > 0) & (targets == 0)
            by_text = Direction(t2v, targets.t(), false_negatives.t())
            by_video = Direction(v2t, targets, false_negatives)
        if pairs.negatives is not None:
            by_video = _with_hard_negatives(by_video, pairs)
        logit_scale = self.network.logit_scale.float()
        if self.cap is not None:
            logit_scale = self.cap(logit_scale)
        logit_bias = self.network.logit_bias.float()
        inputs = LossInputs(by_text, by_video, pairs.text, pairs.video, logit_scale.exp(), logit_bias)
        return _checked_terms(self.loss, inputs)


def _checked_terms(loss: Loss, inputs: LossInputs) -> LossTerms:
    terms = loss(inputs)
    shapes = {getattr(term, "shape", None) for term in terms.values()} if isinstance(terms, dict) else None
    if shapes != {()}:
        raise ModelError(f"{type(loss).__name__} must return a dict of scalar tensors, such as {{'t2v': loss}}.")
    return terms


def total_loss(terms: LossTerms) -> Tensor:
    first, *others = terms.values()
    return sum(others, first)


def _extract(extract: Callable[[Any], Features], backbone: Backbone, inputs: Any, size: int | None) -> Features:
    """A frozen backbone needs no graph, and so no more than `size` samples in memory at a time."""
    if size is None or isinstance(inputs, Features) or not backbone.is_frozen():
        return extract(inputs)
    with torch.no_grad():
        return concatenate([extract(part) for part in split(inputs, size)])


def _indices(rows: Tensor) -> Tensor:
    return torch.arange(len(rows), device=rows.device)


def _related(queries: Targets, candidates: Targets) -> Tensor:
    """(B, K) bool: true for candidates that overlap a query's clip or have its caption, and for empty slots."""
    same_video = queries.video_id[:, None] == candidates.video_id[None, :]
    if queries.span is not None and candidates.span is not None:
        same_video = same_video | overlap(queries.span[:, None], candidates.span[None, :])
    same_caption = queries.caption_id[:, None] == candidates.caption_id[None, :]
    return same_video | same_caption | (candidates.video_id[None, :] < 0)


def _with_hard_negatives(v2t: Direction, pairs: Pairs) -> Direction:
    """Every clip gets all the batch's hard negatives as further candidates, except any that is its own caption."""
    ids = pairs.targets.negative_id
    assert pairs.negatives is not None and ids is not None
    similarity = pairs.video @ pairs.negatives.t()
    unusable = (ids[None, :] < 0) | (ids[None, :] == pairs.targets.caption_id[:, None])
    further = Direction(similarity, torch.zeros_like(similarity), unusable)
    return Direction(*(torch.cat(columns, dim=1) for columns in zip(v2t, further)))


def _mixed(mix: Mix, features: Tensor) -> Tensor:
    """Blends each sample's features (B, ...) with its partner's."""
    weight = mix.weight.reshape(-1, *(1 for _ in features.shape[1:])).to(features.dtype)
    return weight * features + (1 - weight) * features.index_select(0, _indices(features) + mix.partner)


def _soft_targets(mix: Mix) -> Tensor:
    """(B, B): how much of clip i caption j describes."""
    samples = _indices(mix.weight)
    own = (samples[None, :] == samples[:, None]).float()
    partner = (samples[None, :] == (samples + mix.partner)[:, None]).float()
    return mix.weight[:, None] * own + (1 - mix.weight[:, None]) * partner
