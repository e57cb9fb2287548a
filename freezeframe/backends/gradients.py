"""The gradient of one step: over micro-batches, over ranks, and with cached embeddings."""

from __future__ import annotations

import copy
from contextlib import nullcontext
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from freezeframe.backends.base import BatchLayout
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.precision import autocast
from freezeframe.backends.torchrun import Ranks
from freezeframe.datasets.clips import Batch
from freezeframe.models.objective import Objective, labels_of


class _Local(nn.Module):
    """What needs no rows but a micro-batch's own: both towers' vectors, and the reranker's loss."""

    def __init__(self, objective: Objective, precision: str, device: torch.device) -> None:
        super().__init__()
        self.network, self._precision, self._device = objective.network, precision, device
        # Not the objective itself, whose queue DistributedDataParallel would copy from rank to rank.
        self._embed, self._reranking_loss = objective.embed, objective.reranking_loss

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        with autocast(self._precision, self._device):
            captions, clips = self._embed(batch)
        reranks = self.network.reranker is not None
        loss = self._reranking_loss(captions, clips, *labels_of(batch)) if reranks else clips.new_zeros(())
        return captions[:, 0], clips[:, 0], loss


class Gradients:
    """Leaves a step's gradient in the parameters' `grad`, the same on every rank."""

    def __init__(
        self,
        objective: Objective,
        arithmetic: BatchLayout,
        distributed: DistributedContext,
        device: torch.device,
        precision: str,
        compiled: bool,
    ) -> None:
        self._objective, self._arithmetic, self._distributed, self._device = objective, arithmetic, distributed, device
        self._local: Any = _Local(objective, precision, device)
        if isinstance(distributed, Ranks):
            self._local = DistributedDataParallel(self._local, gradient_as_bucket_view=True)
        self._forward = torch.compile(self._local) if compiled else self._local
        count = (
            0
            if objective.queue is None
            else 1
            if arithmetic.gathered
            else arithmetic.replicas // distributed.world_size
        )
        self.queues: list[Any] = [copy.deepcopy(objective.queue) for _ in range(count)]

    def accumulate(self, micro_batches: list[Batch], seed: int, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """The step's loss. `scale` applies the loss scale of float16."""
        seeds = [
            seed + number * self._distributed.world_size + self._distributed.rank
            for number in range(len(micro_batches))
        ]
        if self._arithmetic.cached and len(micro_batches) > 1:
            return self._cached(micro_batches, seeds, scale)
        total = torch.zeros((), device=self._device)
        for number, micro_batch in enumerate(micro_batches):
            with self._exchanging(number == len(micro_batches) - 1):
                texts, videos, reranking = self._embed(micro_batch, seeds[number])
                loss = self._loss(number, texts, videos, *labels_of(micro_batch)) + reranking
                scale(loss / len(micro_batches)).backward()
            total += loss.detach() / len(micro_batches)
        return total

    def _cached(self, micro_batches: list[Batch], seeds: list[int], scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Embeds everything without a graph, takes the one loss's gradient for each embedding, and embeds again to
        carry that into the towers (Gao et al., 2021)."""
        count = len(micro_batches)
        with torch.no_grad():
            *vectors, rerankings = zip(*(self._embed(*pair) for pair in zip(micro_batches, seeds)))
        texts, videos = (torch.cat(parts).requires_grad_() for parts in vectors)
        loss = self._loss(0, texts, videos, *map(torch.cat, zip(*map(labels_of, micro_batches))))
        network = self._objective.network
        own = [weight for weight in (network.logit_scale, network.logit_bias) if weight.requires_grad]
        of_texts, of_videos, *of_own = torch.autograd.grad(scale(loss), [texts, videos, *own])
        for number, gradients in enumerate(zip(of_texts.chunk(count), of_videos.chunk(count))):
            with self._exchanging(number == count - 1):
                *vectors, reranking = self._embed(micro_batches[number], seeds[number])
                pairs = [*zip(vectors, gradients)]
                # The loss's own weights get their gradient once, not once for each micro-batch.
                pairs += zip(own, of_own) if number == count - 1 else []
                carried = torch.stack([(value * gradient).sum() for value, gradient in pairs]).sum()
                (carried + scale(reranking / count)).backward()
        return loss.detach() + torch.stack(rerankings).mean()

    def _embed(self, micro_batch: Batch, seed: int) -> Any:
        """The same seed gives the same dropout, and drops the same patches."""
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        return self._forward({name: rows.to(self._device, non_blocking=True) for name, rows in micro_batch.items()})

    def _loss(self, number: int, *rows: Tensor) -> Tensor:
        rows = tuple(tensor.to(self._device, non_blocking=True) for tensor in rows)
        if self._arithmetic.gathered and isinstance(self._distributed, Ranks):
            rows = tuple(map(self._distributed.joined, rows))
        if self.queues:
            self._objective.queue = self.queues[number % len(self.queues)]
        return self._objective.loss(*rows)

    def _exchanging(self, now: bool) -> ContextManager[object]:
        """Ranks exchange gradients only in a step's last backward pass."""
        return nullcontext() if now or self._distributed.world_size == 1 else self._local.no_sync()
