"""Weight updates in plain torch."""

from __future__ import annotations

import copy
import math
from typing import Any, Mapping

import torch
from torch import Tensor

from freezeframe.backends.base import INPUTS, SOUND, Arithmetic, Learner
from freezeframe.backends.parameter_groups import parameter_groups
from freezeframe.backends.precision import autocast, resolve
from freezeframe.backends.settings import StepSettings
from freezeframe.datasets.clips import Batch
from freezeframe.models.losses import Objective

_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


class TorchLearner(Learner):
    def __init__(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        arithmetic: Arithmetic,
        device: torch.device,
    ) -> None:
        self._objective, self._network = objective.to(device), objective.network
        self._settings, self._arithmetic, self._device = settings, arithmetic, device
        self.precision = resolve(settings.precision, device, self._network.architecture.video.width)
        groups = parameter_groups(self._network, new, settings)
        self._peak_rates = [group["lr"] for group in groups]
        self._parameters = [parameter for group in groups for parameter in group["params"]]
        fused = device.type == "cuda" or torch.__version__ >= "2.4"
        self._optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused or None)
        self._scaler = _grad_scaler(self.precision == "fp16")
        queue = objective.queue
        self._queues = [] if queue is None else [copy.deepcopy(queue) for _ in range(arithmetic.replicas)]

    def train(self, batch: Batch, seed: int, rate: float) -> float:
        self._objective.train()
        torch.default_generator.manual_seed(seed)
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        for group, peak in zip(self._optimizer.param_groups, self._peak_rates):
            group["lr"] = peak * rate
        steps = zip(*(batch[name].split(self._arithmetic.rows_per_step) for name in (*INPUTS, *SOUND) if name in batch))
        return sum(self._step(rows) for rows in steps) / self._arithmetic.steps_per_call

    def _step(self, rows: tuple[Tensor, ...]) -> float:
        micro_batches = list(zip(*(tensor.split(self._arithmetic.micro_batch) for tensor in rows)))
        total = torch.zeros((), device=self._device)
        for number, micro_batch in enumerate(micro_batches):
            video, tokens, mask, video_id, caption_id, *sound = (
                tensor.to(self._device, non_blocking=True) for tensor in micro_batch
            )
            if self._queues:
                self._objective.queue = self._queues[number % len(self._queues)]
            with autocast(self.precision, self._device):
                texts, videos = self._network.text(tokens, mask), self._network.video(video, *sound)
            loss = self._objective.loss(texts, videos, video_id, caption_id) / len(micro_batches)
            self._scaler.scale(loss).backward()
            total += loss.detach()
        self._scaler.unscale_(self._optimizer)
        if self._settings.clip_norm is not None:
            norm = torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.clip_norm)
            # In float16 an overflow is routine: the scaler skips that step and lowers its scale.
            if not self._scaler.is_enabled():
                total += 0 * norm
        result = float(total)
        if math.isfinite(result):
            self._scaler.step(self._optimizer)
            self._scaler.update()
        self._optimizer.zero_grad(set_to_none=True)
        return result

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
        return {f"queue/{n}/{name}": b for n, queue in enumerate(self._queues) for name, b in queue.named_buffers()}

    def close(self) -> None:
        self._optimizer.state.clear()


def _grad_scaler(enabled: bool) -> Any:
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler("cuda", enabled=enabled)
    return torch.cuda.amp.GradScaler(enabled=enabled)
