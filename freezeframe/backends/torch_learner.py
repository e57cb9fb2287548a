"""Weight updates in plain torch."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor

from freezeframe.backends import tuning
from freezeframe.backends.base import INPUTS, STORED, BatchLayout, Learner
from freezeframe.backends.distributed import DistributedContext
from freezeframe.backends.gradients import Gradients
from freezeframe.backends.parameter_groups import parameter_groups
from freezeframe.backends.precision import resolve
from freezeframe.backends.settings import StepSettings
from freezeframe.datasets.clips import Batch
from freezeframe.models.objective import MIX, Objective

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class TorchLearner(Learner):
    def __init__(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        arithmetic: BatchLayout,
        distributed: DistributedContext,
        device: torch.device,
        products: list[str] | None,
    ) -> None:
        self._objective, self._network = objective.to(device), objective.network
        self._settings, self._arithmetic, self._distributed = settings, arithmetic, distributed
        objective.frozen_rows = settings.frozen_batch
        width = self._network.architecture.video.width
        self.precision = resolve(settings.precision, device, width)
        self._kernels = tuning.for_training(tuning.kernels_for(device, self.precision, width, products), settings)
        self.products = tuning.describe(self._kernels)
        groups = parameter_groups(self._network, new, settings)
        self._peak_rates = [group["lr"] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        self._fused = device.type == "cuda" or torch.__version__ >= "2.4"
        self._optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=self._fused or None)
        self._scaler = _grad_scaler(self.precision == "fp16")
        self._gradients = Gradients(objective, arithmetic, distributed, device, self.precision, settings.compile)

    def train(self, batch: Batch, seed: int, rate: float) -> float:
        self._objective.train()
        self._kernels.apply(self._network)  # An encoder may have applied its own.
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates):
            group["lr"] = peak * rate
        names = [name for name in (*INPUTS, *MIX, *STORED) if name in batch]
        inputs = (batch[name].split(self._arithmetic.micro_batch) for name in names)
        micro_batches = [dict(zip(names, rows)) for rows in zip(*inputs)]
        count = len(micro_batches) // self._arithmetic.steps_per_call
        losses = [
            self._step(micro_batches[start : start + count], seed + start * self._distributed.world_size)
            for start in range(0, len(micro_batches), count)
        ]
        return float(torch.stack(losses).mean())  # The only wait for the device.

    def _step(self, micro_batches: list[Batch], seed: int) -> Tensor:
        loss = self._gradients.accumulate(micro_batches, seed, self._scaler.scale)
        limit = self._settings.clip_norm
        if self._scaler.is_enabled():  # An overflow is then routine: the scaler skips that step and lowers its scale.
            self._scaler.unscale_(self._optimizer)
            if limit is not None:
                torch.nn.utils.clip_grad_norm_(self._parameters, limit)
        elif limit is not None:
            loss = loss + 0 * self._clip(limit)  # So that a gradient that is not finite shows.
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._objective.clamp_logit_scale()
        self._optimizer.zero_grad(set_to_none=True)
        return loss

    def _clip(self, limit: float) -> Tensor:
        if not self._fused:
            return torch.nn.utils.clip_grad_norm_(self._parameters, limit)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = torch.stack(torch._foreach_norm(gradients)).norm()
        # The fused update divides by this as it reads each gradient, which saves a pass over them all.
        self._optimizer.grad_scale = ((norm + 1e-6) / limit).clamp(min=1)  # type: ignore[attr-defined]
        return norm

    def state(self) -> dict[str, Tensor]:
        state = {
            f"{moment}/{name}": self._optimizer.state[parameter][moment]
            for name, parameter in self._network.named_parameters()
            if self._optimizer.state.get(parameter)
            for moment in _MOMENTS
        }
        state.update(self._queue_buffers())
        scaler = self._scaler.state_dict()
        if scaler:
            state["loss_scale"] = torch.tensor([scaler["scale"], scaler["_growth_tracker"]], dtype=torch.float64)
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        names = {parameter: name for name, parameter in self._network.named_parameters()}
        moments = {
            number: {moment: state[f"{moment}/{names[parameter]}"].clone() for moment in _MOMENTS}
            for number, parameter in enumerate(self._parameters)
            if f"step/{names[parameter]}" in state
        }
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": moments})
        for name, buffer in self._queue_buffers().items():
            buffer.copy_(state[name])
        if "loss_scale" in state and self._scaler.is_enabled():
            scale, streak = state["loss_scale"].tolist()
            self._scaler.load_state_dict({**self._scaler.state_dict(), "scale": scale, "_growth_tracker": int(streak)})

    def _queue_buffers(self) -> dict[str, Tensor]:
        return {
            f"queue/{n}/{name}": b
            for n, queue in enumerate(self._gradients.queues)
            for name, b in queue.named_buffers()
        }

    def close(self) -> None:
        self._optimizer.state.clear()


def _grad_scaler(enabled: bool) -> Any:
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cuda", enabled=enabled)
    return torch.cuda.amp.GradScaler(enabled=enabled)
