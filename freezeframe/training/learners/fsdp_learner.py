"""Training steps for a network that `ShardedWeights` has spread over the processes."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from freezeframe.backends.base import Backend
from freezeframe.backends.fsdp import is_shard, own_shard, whole_on_main_host
from freezeframe.models.layers import Kernels
from freezeframe.training.learners.torch_learner import ParallelModel, TorchLearner
from freezeframe.training.task import Task


class FsdpLearner(TorchLearner):
    """FSDP reduces the backbones' gradients. The heads and the loss are small, and stay whole in every process."""

    def _choose_kernels(self, task: Task, backend: Backend) -> Kernels:
        return Kernels()  # The CPU's other libraries keep packed copies of whole weights.

    def _parallelize(self, encode: nn.Module, compiles: bool) -> ParallelModel:
        # As DDP does. Each process has started the heads itself, and hosts may differ in rounding.
        for tensor in (*encode.parameters(), *encode.buffers()):
            if not is_shard(tensor):
                dist.broadcast(tensor.detach(), 0)
        # Every micro-batch is reduced, since putting that off would keep whole gradients.
        return ParallelModel(encode, nullcontext)

    def _parameter_groups(self, task: Task) -> list[dict[str, Any]]:
        """AdamW's kernels cannot take shards and whole tensors together."""
        parts = (
            {**group, "params": [parameter for parameter in group["params"] if is_shard(parameter) == sharded]}
            for group in super()._parameter_groups(task)
            for sharded in (True, False)
        )
        return [part for part in parts if part["params"]]

    def _update(self) -> Tensor:
        gradients: list[Any] = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        shards = [gradient.to_local() for gradient in gradients if is_shard(gradient)]
        whole = [gradient for gradient in gradients if not is_shard(gradient)]
        # One collective averages the whole gradients and adds up the shards' squares.
        world_size = self._distributed.world_size
        flat = torch.cat([self._squares(shards)[None], *(gradient.flatten() / world_size for gradient in whole)])
        dist.all_reduce(flat)
        for gradient, mean in zip(whole, flat[1:].split([gradient.numel() for gradient in whole])):
            gradient.copy_(mean.view_as(gradient))
        norm = (flat[0] + self._squares(whole)).sqrt()
        if self._clip_norm is not None:
            factor = (self._clip_norm / (norm + 1e-6)).clamp(max=1)  # As `clip_grad_norm_` has it.
            for gradient in (*shards, *whole):
                gradient.mul_(factor)
        self._optimizer.step()
        self._objective.clamp_logit_scale()
        self._optimizer.zero_grad(set_to_none=True)
        return norm

    def _squares(self, gradients: list[Tensor]) -> Tensor:
        return torch.nn.utils.get_total_norm(gradients).square().to(self._device.torch_device)

    def state_dict(self) -> dict[str, Tensor]:
        """Whole in the main process, as any other run's, and empty elsewhere."""
        return whole_on_main_host(super().state_dict())

    def _own_part(self, saved: Tensor, parameter: Tensor) -> Tensor:
        return own_shard(saved, parameter) if is_shard(parameter) and saved.ndim else saved.clone()
