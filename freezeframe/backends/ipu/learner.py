"""Training steps on IPUs, where one call to a compiled program runs the forward pass, the backward pass and AdamW."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Mapping, Sequence

import torch
from torch import Tensor, nn

from freezeframe.backends.base import (
    LOSS_STATE,
    Learner,
    Losses,
    SampleShape,
    parameter_groups,
    under_prefix,
    with_prefix,
)
from freezeframe.backends.devices import HostCopy
from freezeframe.backends.ipu import sdk
from freezeframe.backends.ipu.placement import pipeline_for
from freezeframe.backends.ipu.programs import LossModule, TrainingModule
from freezeframe.backends.settings import Placement, StepSettings
from freezeframe.batch import FlatBatch
from freezeframe.core.console import logger
from freezeframe.models.objective import Objective

# Keys of `Learner.state`.
_OPTIMIZER_PARTS = ("ipu_state", "ipu_param")
_MEMORY_BANK = "queue/0/"
_LOGIT_SCALE = "cap/logit_scale"
_EXCESS = "cap/excess"


class IpuLearner(Learner):
    """Each micro-batch has a loss of its own, which the IPUs compute."""

    _corrects_bias_on_device: ClassVar[bool] = True

    def __init__(
        self,
        objective: Objective,
        new: frozenset[str],
        settings: StepSettings,
        shape: SampleShape,
        target: sdk.Target,
        state: Mapping[str, Tensor] | None,
    ) -> None:
        self.precision = target.ipu.weights
        self._host = objective
        self._new = new
        self._settings = settings
        self._target = target
        self._term_names = objective.term_names()
        self._compile(shape, state)

    def _compile(self, shape: SampleShape, state: Mapping[str, Tensor] | None) -> None:
        settings, target, ipu = self._settings, self._target, self._target.ipu
        self._shape = shape
        self._memory_bank = self._host.new_memory_bank()
        pipeline = pipeline_for(self._host, settings, shape, ipu, target.local_replicas)
        options = self._options(pipeline.memory_proportion)
        self._micro_batches = ipu.device_iterations * options.Training.gradient_accumulation * target.local_replicas
        example = shape.example_batch(self._micro_batches * settings.batch_size)
        self._module = self._new_module(list(example), pipeline.placement)

        groups = parameter_groups(self._module.objective, self._new, settings)
        self._peak_lrs = [group["lr"] for group in groups]
        self._weight_decays = [group["weight_decay"] for group in groups]
        self._optimizer = sdk.poptorch().optim.AdamW(
            # Restoring state also restores the old learning rates, and PopTorch sends new ones only if they differ
            # from these. No step's rate is zero, so the first is always sent.
            [{**group, "lr": 0.0} for group in groups],
            lr=0.0,
            betas=tuple(settings.betas),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            loss_scaling=ipu.loss_scaling or (1024.0 if ipu.weights == "fp16" else 1.0),
            bias_correction=self._corrects_bias_on_device,
            accum_type=torch.float32,
            max_grad_norm=settings.clip_norm,
        )
        if state is not None:
            self._load_state(state)
        logger.info("Compiling the training step. The first time, that can take many minutes.")
        with sdk.explained("compiling the training step"):
            self._executor = sdk.poptorch().trainingModel(self._module, options, self._optimizer)
            self._executor.compile(*self._example_inputs(example))

    def _new_module(self, keys: list[str], placement: Placement) -> TrainingModule:
        return LossModule(self._host, keys, self._target.ipu, placement, memory_bank=self._memory_bank)

    def _options(self, memory_proportion: list[float] | None) -> Any:
        # The default output mode, Final, would hide all but the last micro-batch's loss, an overflow included.
        return self._target.training_options(self._settings.accumulation, memory_proportion, output_mode="Sum")

    def _example_inputs(self, batch: FlatBatch) -> list[Tensor]:
        return list(batch.values())

    def train(self, batch: FlatBatch, seed: int, lr_factor: float) -> Losses:
        frames = batch["frames"].shape[1]
        if frames != self._shape.frames:  # The next phase of a curriculum is another program.
            self.sync()
            state = self.state()
            self.close()
            self._compile(replace(self._shape, frames=frames), state)
        with sdk.explained("training"):
            # Attaching uploads the optimizer as it was, so the new learning rates must come after.
            if not self._executor.isAttachedToDevice():
                self._executor.attachToDevice()
            return Losses(self._term_names, HostCopy(self._step(batch, seed, lr_factor)))

    def _step(self, batch: FlatBatch, seed: int, lr_factor: float) -> Tensor:
        """Returns the loss, followed by its terms."""
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs):
            group["lr"] = peak * lr_factor
        loss, terms = self._call([batch[key] for key in self._module.keys], seed)
        # Each output is a sum over micro-batches, for each replica.
        sums = [loss.float().sum()[None], terms.float().reshape(-1, len(self._term_names)).sum(dim=0)]
        return torch.cat(sums) / self._micro_batches

    def _call(self, inputs: Sequence[Tensor], seed: int) -> Any:
        """Runs the program with the optimizer's present settings."""
        self._executor.setOptimizer(self._optimizer)
        self._executor.rng_state = [seed]
        return self._executor(*inputs)

    def sync(self) -> None:
        if not self._executor.isAttachedToDevice():
            return  # Nothing has changed since `pause`.
        with sdk.explained("fetching the weights"):
            self._executor.copyWeightsToHost()
        network, trained = self._host.network, self._module.objective
        fetched = trained.network.state_dict(keep_vars=True)
        for name, value in network.state_dict(keep_vars=True).items():
            # Frozen weights are left alone, since the copy's may have been rounded to 16 bits.
            if value.requires_grad or not isinstance(value, nn.Parameter):
                value.data.copy_(fetched[name].data)
        if trained.cap is not None:
            network.logit_scale.data.sub_(trained.cap.excess.data).clamp_(max=trained.cap.maximum)

    def pause(self) -> None:
        self.sync()
        if self._executor.isAttachedToDevice():
            with sdk.explained("giving up the device"):
                self._executor.detachFromDevice()

    def state(self) -> dict[str, Tensor]:
        trained, memory_bank = self._module.objective, self._memory_bank
        state = with_prefix(LOSS_STATE, trained.loss.state_dict(keep_vars=True))
        if trained.cap is not None:  # The host has only their difference, which would round otherwise.
            state[_LOGIT_SCALE] = trained.network.logit_scale
            state[_EXCESS] = trained.cap.excess
        if memory_bank is not None:  # PopTorch fetches the buffers of the first replica only.
            state.update(with_prefix(_MEMORY_BANK, memory_bank.state()))
        state = {name: value.data.clone() for name, value in state.items()}
        with sdk.explained("fetching the optimizer"):
            saved = self._optimizer.state_dict()
        for part in _OPTIMIZER_PARTS:
            state.update(with_prefix(f"{part}/", saved[part] or {}))
        return state

    def _load_state(self, state: Mapping[str, Tensor]) -> None:
        trained, memory_bank = self._module.objective, self._memory_bank
        parts = {part: under_prefix(f"{part}/", state) for part in _OPTIMIZER_PARTS}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), **parts})
        trained.loss.load_state_dict(under_prefix(LOSS_STATE, state))
        if memory_bank is not None:
            memory_bank.restore(under_prefix(_MEMORY_BANK, state))
        if trained.cap is not None and _EXCESS in state:
            trained.network.logit_scale.data.copy_(state[_LOGIT_SCALE])
            trained.cap.excess.copy_(state[_EXCESS])

    def close(self) -> None:
        self._target.destroy(self._executor)
