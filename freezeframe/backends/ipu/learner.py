"""Weight updates inside PopTorch's compiled call."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Mapping

import torch
from torch import Tensor

from freezeframe.backends.base import Learner, Shape
from freezeframe.backends.costs import measure
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.options import Target
from freezeframe.backends.ipu.placement import Pipeline
from freezeframe.backends.ipu.staging import Trained
from freezeframe.backends.parameter_groups import parameter_groups
from freezeframe.backends.settings import StepSettings
from freezeframe.core.console import logger
from freezeframe.datasets.clips import Batch
from freezeframe.models.objective import Objective

_OPTIMIZER_PARTS = ("ipu_state", "ipu_param")
_QUEUE = "queue/0/"
_LOGIT_SCALE, _EXCESS = "cap/logit_scale", "cap/excess"


class IpuLearner(Learner):
    def __init__(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: Shape,
        target: Target,
        state: Mapping[str, Tensor] | None,
    ) -> None:
        self.precision, self._host = target.ipu.weights, objective.network
        self._recipe = (objective, new, settings, target)
        self._compile(shape, state)

    def _compile(self, shape: Shape, state: Mapping[str, Tensor] | None) -> None:
        objective, new, settings, target = self._recipe
        poptorch, ipu, self._shape = sdk.poptorch(), target.ipu, shape
        pipeline = Pipeline(measure(self._host, settings.batch_size, shape), ipu, target.local_replicas)
        module = Trained(objective, ipu, pipeline.ipu_of_layer)
        self._copy, self._inputs = module.objective, module.names

        groups = parameter_groups(self._copy.network, new, settings)
        self._peak_rates = [group["lr"] for group in groups]
        self._optimizer = poptorch.optim.AdamW(
            # Restoring state also restores the old rates, and PopTorch sends new ones only if they differ from
            # these. No step's rate is zero, so the first is always sent.
            [{**group, "lr": 0.0} for group in groups],
            lr=0.0,
            betas=tuple(settings.betas),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            loss_scaling=ipu.loss_scaling or (1024.0 if ipu.weights == "fp16" else 1.0),
            accum_type=torch.float32,
            max_grad_norm=settings.clip_norm,
        )
        if state is not None:
            self._load(state)

        options = target.training_options(settings.accumulation)
        self._micro_batches = ipu.device_iterations * options.Training.gradient_accumulation * target.local_replicas
        example = shape.blank(self._micro_batches * settings.batch_size)
        logger.info("Compiling the training step. The first time, that can take many minutes.")
        with sdk.explained("compiling the training step"):
            self._executor = poptorch.trainingModel(module, options, self._optimizer)
            self._executor.compile(*(example[name] for name in self._inputs))

    def train(self, batch: Batch, seed: int, rate: float) -> float:
        if batch["video"].shape[1] != self._shape.frames:  # The next phase of a curriculum is another program.
            self.sync()
            state = self.state()
            self.close()
            self._compile(replace(self._shape, frames=batch["video"].shape[1]), state)
        executor = self._executor
        with sdk.explained("training"):
            # Attaching uploads the optimizer as it was, rates included, so the new rates must come after.
            if not executor.isAttachedToDevice():
                executor.attachToDevice()
            for group, peak in zip(self._optimizer.param_groups, self._peak_rates):
                group["lr"] = peak * rate
            executor.setOptimizer(self._optimizer)
            executor.rng_state = [seed]
            totals = executor(*(batch[name] for name in self._inputs))
        return float(totals.float().sum()) / self._micro_batches

    def sync(self) -> None:
        if not self._executor.isAttachedToDevice():
            return  # Nothing has changed since `pause`.
        with sdk.explained("fetching the weights"):
            self._executor.copyWeightsToHost()
        for ours, theirs in zip(self._host.parameters(), self._copy.network.parameters()):
            if ours.requires_grad:
                ours.data.copy_(theirs.data)
        if (cap := self._copy.cap) is not None:
            self._host.logit_scale.data.sub_(cap.excess.data).clamp_(max=cap.maximum)

    def pause(self) -> None:
        self.sync()
        if self._executor.isAttachedToDevice():
            with sdk.explained("giving up the device"):
                self._executor.detachFromDevice()

    def state(self) -> dict[str, Tensor]:
        with sdk.explained("fetching the optimizer"):
            saved = self._optimizer.state_dict()
        state = {f"{part}/{name}": value for part in _OPTIMIZER_PARTS for name, value in (saved[part] or {}).items()}
        if self._copy.cap is not None:  # The host has only their difference, which would round otherwise.
            state[_LOGIT_SCALE] = self._copy.network.logit_scale.data.clone()
            state[_EXCESS] = self._copy.cap.excess.data.clone()
        # PopTorch fetches the buffers of the first replica only.
        queue = self._copy.queue.named_buffers() if self._copy.queue is not None else ()
        return {**state, **{_QUEUE + name: value.data.clone() for name, value in queue}}

    def _load(self, state: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name[len(prefix) :]: value.clone() for name, value in state.items() if name.startswith(prefix)}

        parts = {part: under(f"{part}/") for part in _OPTIMIZER_PARTS}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), **parts})
        if self._copy.queue is not None:
            self._copy.queue.load_state_dict(under(_QUEUE))
        if self._copy.cap is not None and _EXCESS in state:
            self._copy.network.logit_scale.data.copy_(state[_LOGIT_SCALE])
            self._copy.cap.excess.copy_(state[_EXCESS])

    def close(self) -> None:
        # After a device error this fails too, and must not hide the first.
        with suppress(sdk.poptorch().Error):
            self._executor.destroy()
