"""The gradient of one step: over micro-batches, over ranks, and with cached embeddings."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any, Callable, ContextManager, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from freezeframe.backends.base import Arithmetic
from freezeframe.backends.precision import autocast
from freezeframe.backends.team import Team
from freezeframe.backends.torchrun import Ranks
from freezeframe.models.dual_encoder import DualEncoder
from freezeframe.models.losses import Objective

MicroBatch = Sequence[Tensor]  # `INPUTS`, then any `SOUND`.


class _Towers(nn.Module):
    def __init__(self, network: DualEncoder, precision: str, device: torch.device) -> None:
        super().__init__()
        self.network, self._precision, self._device = network, precision, device

    def forward(self, video: Tensor, tokens: Tensor, mask: Tensor, *sound: Tensor) -> tuple[Tensor, Tensor]:
        with autocast(self._precision, self._device):
            return self.network.text(tokens, mask).float(), self.network.video(video, *sound).float()


class Gradients:
    """Leaves a step's gradient in the parameters' `grad`, the same on every rank."""

    def __init__(
        self,
        objective: Objective,
        arithmetic: Arithmetic,
        team: Team,
        device: torch.device,
        precision: str,
        compiled: bool,
    ) -> None:
        self._objective, self._arithmetic, self._team, self._device = objective, arithmetic, team, device
        self._towers: Any = _Towers(objective.network, precision, device)
        if isinstance(team, Ranks):
            self._towers = DistributedDataParallel(self._towers, gradient_as_bucket_view=True)
        self._forward = torch.compile(self._towers) if compiled else self._towers
        count = 0 if objective.queue is None else 1 if arithmetic.gathered else arithmetic.replicas // team.size
        self.queues: list[Any] = [copy.deepcopy(objective.queue) for _ in range(count)]

    def accumulate(self, micro_batches: list[MicroBatch], seed: int, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """The step's loss. `scale` applies the loss scale of float16."""
        seeds = [seed + number * self._team.size + self._team.rank for number in range(len(micro_batches))]
        if self._arithmetic.cached and len(micro_batches) > 1:
            return self._cached(micro_batches, seeds, scale)
        total = torch.zeros((), device=self._device)
        for number, micro_batch in enumerate(micro_batches):
            with self._exchanging(number == len(micro_batches) - 1):
                loss = self._loss(number, *self._embed(micro_batch, seeds[number]), *micro_batch[3:5])
                scale(loss / len(micro_batches)).backward()
            total += loss.detach() / len(micro_batches)
        return total

    def _cached(self, micro_batches: list[MicroBatch], seeds: list[int], scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Embeds everything without a graph, takes the one loss's gradient for each embedding, and embeds again to
        carry that into the towers (Gao et al., 2021)."""
        with torch.no_grad():
            embedded = [self._embed(*pair) for pair in zip(micro_batches, seeds)]
        texts, videos = (torch.cat(parts).requires_grad_() for parts in zip(*embedded))
        loss = self._loss(0, texts, videos, *(torch.cat([batch[n] for batch in micro_batches]) for n in (3, 4)))
        network = self._objective.network
        own = [weight for weight in (network.logit_scale, network.logit_bias) if weight.requires_grad]
        of_texts, of_videos, *of_own = torch.autograd.grad(scale(loss), [texts, videos, *own])
        parts = zip(*(gradient.chunk(len(micro_batches)) for gradient in (of_texts, of_videos)))
        for number, gradients in enumerate(parts):
            last = number == len(micro_batches) - 1
            with self._exchanging(last):
                pairs = [*zip(self._embed(micro_batches[number], seeds[number]), gradients)]
                # The loss's own weights get their gradient once, not once for each micro-batch.
                pairs += zip(own, of_own) if last else []
                torch.stack([(value * gradient).sum() for value, gradient in pairs]).sum().backward()
        return loss.detach()

    def _embed(self, micro_batch: MicroBatch, seed: int) -> tuple[Tensor, Tensor]:
        """The same seed gives the same dropout, and drops the same patches."""
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self._forward(*(t.to(self._device, non_blocking=True) for t in (*micro_batch[:3], *micro_batch[5:])))

    def _loss(self, number: int, *rows: Tensor) -> Tensor:
        rows = tuple(tensor.to(self._device, non_blocking=True) for tensor in rows)
        if self._arithmetic.gathered and isinstance(self._team, Ranks):
            rows = tuple(map(self._team.joined, rows))
        if self.queues:
            self._objective.queue = self.queues[number % len(self.queues)]
        return self._objective.loss(*rows)

    def _exchanging(self, now: bool) -> ContextManager[object]:
        """Ranks exchange gradients only in a step's last backward pass."""
        return nullcontext() if now or self._team.size == 1 else self._towers.no_sync()
