"""Training steps on IPUs, where one call to a compiled program runs the forward pass, the backward pass and AdamW."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ContextManager, Iterator, NamedTuple, Sequence, Sized

import numpy as np
import torch
from torch import Tensor, nn

from freezeframe.backends.base import SampleShape
from freezeframe.backends.costs import layer_costs
from freezeframe.backends.devices import DTYPES, HostCopy
from freezeframe.backends.ipu import IpuBackend, sdk
from freezeframe.backends.ipu.constants import fingerprint_constants
from freezeframe.backends.ipu.loader import load_batches
from freezeframe.backends.ipu.memory import MemoryEstimate
from freezeframe.backends.ipu.placement import Pipeline, plan_pipeline
from freezeframe.backends.settings import IpuSettings, Placement
from freezeframe.batch import Batch, FlatBatch, example_extras
from freezeframe.core.console import logger
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.core.seeding import seed_for
from freezeframe.datasets.loader import Samples
from freezeframe.training.learners.base import (
    LOSS_STATE,
    Learner,
    PairVectors,
    PendingLosses,
    State,
    parameter_groups,
    under_prefix,
    with_prefix,
)
from freezeframe.training.learners.ipu_programs import LossModule, TrainingModule
from freezeframe.training.learners.loss_scale import LossScale
from freezeframe.training.task import Task

_MOST_EMULATED_WEIGHTS = 20_000_000
# Keys of `Learner.state_dict`.
_OPTIMIZER_PARTS = ("ipu_state", "ipu_param")
_MEMORY_BANK = "queue/0/"
_LOGIT_SCALE = "unbounded_logit_scale"
_LOSS_SCALE = "loss_scale"


class AdamSettings(NamedTuple):
    """What PopART's AdamW is given. `rate_factor` multiplies the learning rate, and divides the weight decay."""

    betas: tuple[float, float]
    eps: float
    rate_factor: float = 1.0


def pipeline_for(task: Task, ipu: IpuSettings, local_replicas: int) -> Pipeline:
    settings = task.config.train
    costs = layer_costs(task.model.network, settings.batch_size, task.shape, task.objective.patch_dropout)
    return plan_pipeline(costs, MemoryEstimate(ipu, local_replicas, settings.clip_norm is not None))


class IpuLearner(Learner[IpuBackend]):
    """Each micro-batch has a loss of its own, which the IPUs compute.

    The host's weights are always finite. After an overflow in float16, the IPUs go back to them.
    """

    optimizer_format = "PopTorch"

    def __init__(self, task: Task, backend: IpuBackend, frames: int, state: State | None) -> None:
        target, ipu = backend.target, backend.target.ipu
        self.precision = ipu.weights
        self.weight_dtype = DTYPES[ipu.weights]
        self.rounds_stochastically = ipu.rounds_stochastically and not target.emulated
        self._task = task
        self._host = task.objective
        self._settings = task.config.train
        self._target = target
        self._term_names = self._host.term_names()
        self._loss_scale = LossScale(ipu.largest_loss_scale)
        self._can_overflow = ipu.weights == "fp16" and not ipu.synthetic_data
        self._steps_on_host = 0
        self._steps_only_on_device = 0
        self._last_state: dict[str, Tensor] | None = None  # The optimizer's and the memory bank's, to go back to.
        self._compile(replace(task.shape, frames=frames), state)

    @staticmethod
    def require_fit(task: Task, backend: IpuBackend) -> None:
        target = backend.target
        weights = sum(parameter.numel() for parameter in task.model.network.parameters())
        if target.emulated and backend.reason and weights > _MOST_EMULATED_WEIGHTS:
            raise ConfigError(
                "PopTorch finds no IPU, and this model is too large to emulate in useful time. Check `gc-monitor` and "
                "the V-IPU partition; or set backend=cpu to rehearse, or backend=ipu-model to emulate it anyway."
            )
        pipeline = pipeline_for(task, target.ipu, target.local_replicas)
        if target.instances and target.ipu.ipus_per_replica > min(map(len, pipeline.costs.values())):
            raise ConfigError("Under poprun each backbone alone must fill a replica, so lower ipu.ipus to its layers.")
        if overflow := pipeline.overflow():
            # The estimate may be wrong, but not by half.
            if pipeline.fullness() > 1.5:
                raise ConfigError(f"{overflow} `freezeframe plan` shows each IPU; backend=cpu needs none.")
            logger.warning(f"compiling may fail. {overflow}")
        elif caution := pipeline.caution():
            logger.warning(caution)

    @staticmethod
    def batches(
        task: Task, backend: IpuBackend, samples: Samples, keys: Sized, workers: int
    ) -> ContextManager[Iterator[FlatBatch]]:
        options, mode = backend.target.training_options(task.layout.accumulation), backend.target.ipu.loader
        return load_batches(options, samples, keys, task.layout.micro_batch, workers, mode)

    def _compile(self, shape: SampleShape, state: State | None) -> None:
        target, ipu = self._target, self._target.ipu
        self._shape = shape
        self._memory_bank = self._host.new_memory_bank()
        pipeline = pipeline_for(replace(self._task, shape=shape), ipu, target.local_replicas)
        options = target.training_options(self._task.layout.accumulation, pipeline.memory_proportion)
        options.randomSeed(seed_for("ipu", self._host.seed))
        target.cache_executable(options, self._fingerprint_constants)
        self._micro_batches = ipu.device_iterations * options.Training.gradient_accumulation * target.local_replicas
        example = self._example_batch(self._micro_batches * self._task.layout.micro_batch)
        self._module = self._new_module(list(example), pipeline.placement)
        self._optimizer = self._new_optimizer()
        if state is not None:
            self._load_state(state)
        logger.info("Compiling the training step. The first time, that can take many minutes.")
        with sdk.explained("compiling the training step"):
            self._executor = sdk.poptorch().trainingModel(self._module, options, self._optimizer)
            self._executor.compile(*self._example_inputs(example))
            random_state = (state or {}).get(self._random_state_key(target.distributed.rank))
            if random_state is not None:
                self._executor.rng_state = random_state.numpy().view(np.uint64).tolist()

    def _new_module(self, keys: list[str], placement: Placement) -> TrainingModule:
        return LossModule(self._host, keys, self._target.ipu, placement, memory_bank=self._memory_bank)

    def _example_batch(self, size: int) -> FlatBatch:
        return {**self._shape.example_batch(size), **example_extras(self._host.needs, size)}

    def _example_inputs(self, batch: FlatBatch) -> list[Tensor]:
        return list(batch.values())

    def _fingerprint_constants(self) -> str:
        flat = self._example_batch(self._task.layout.micro_batch)
        batch, bank = Batch.from_flat(flat), self._host.new_memory_bank()
        return fingerprint_constants(self._host, flat.values(), lambda probe: probe.train()(probe.encode(batch), bank))

    def _adam_settings(self) -> AdamSettings:
        return AdamSettings(self._settings.betas, self._settings.eps)

    def _new_optimizer(self) -> Any:
        adam = self._adam_settings()
        groups = parameter_groups(self._module.objective, self._task.model.new_parameters, self._settings)
        self._peak_lrs = [group["lr"] * adam.rate_factor for group in groups]
        for group, peak in zip(groups, self._peak_lrs):
            # Restoring state may also restore old rates, and PopTorch sends new ones only if they differ from these.
            # No call has twice the peak, so the first call's are always sent.
            group["lr"] = 2 * peak
            group["weight_decay"] /= adam.rate_factor
        # PopTorch compiles a setting that is not given here as a constant.
        return sdk.poptorch().optim.AdamW(
            groups,
            lr=self._settings.lr,
            betas=tuple(adam.betas),
            eps=adam.eps,
            weight_decay=self._settings.weight_decay,
            loss_scaling=self._loss_scale.value,
            accum_type=torch.float32,
            max_grad_norm=self._settings.clip_norm,
        )

    def train(self, batch: FlatBatch, seed: int, lr_factor: float) -> PendingLosses:
        frames = batch["frames"].shape[1]
        if frames != self._shape.frames:  # The next phase of a curriculum is another program.
            self.sync()
            state = self.state_dict()
            self.close()
            self._compile(replace(self._shape, frames=frames), state)
        with sdk.explained("training"):
            if not self._executor.isAttachedToDevice():
                self._executor.attachToDevice()
            if self._can_overflow and self._last_state is None:
                self._last_state = self._fetch_state()
            losses = self._step(batch, seed, lr_factor)
        steps = self._target.ipu.device_iterations
        self._steps_only_on_device += steps
        if self._can_go_back and self._target.distributed.all_reduce_max([int(not losses.isfinite().all())])[0]:
            self._go_back()
            return PendingLosses.of_lost_steps()
        self._loss_scale.count(steps)
        if self._can_go_back and self._steps_only_on_device >= self._target.ipu.snapshot_every:
            self.sync()
        return PendingLosses(self._term_names, HostCopy(losses))

    def _step(self, batch: FlatBatch, seed: int, lr_factor: float) -> Tensor:
        """Returns the loss, followed by its terms. The IPUs keep their own random state, and so need no `seed`."""
        *losses, embeddings = self._call([batch[key] for key in self._module.keys], lr_factor)
        self._embeddings = PairVectors(*embeddings.chunk(2, dim=1))
        return torch.stack([each_micro_batch.float().mean() for each_micro_batch in losses])

    def _call(self, inputs: Sequence[Tensor], lr_factor: float) -> Any:
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs):
            group["lr"] = peak * lr_factor
        self._optimizer.loss_scaling = self._loss_scale.value
        self._executor.setOptimizer(self._optimizer)
        return self._executor(*inputs)

    @property
    def _can_go_back(self) -> bool:
        return self._can_overflow and self._loss_scale.can_fall

    def _go_back(self) -> None:
        """Returns the IPUs to the host's weights, by the path that a resumed run takes. It leaves them detached."""
        assert self._last_state is not None
        self._loss_scale.fall(self._steps_only_on_device)
        logger.warning(
            f"float16 overflowed, so the last {self._steps_only_on_device} step(s) are undone, "
            f"and the loss scale is now {self._loss_scale.value:g}."
        )
        self._steps_only_on_device = 0
        sdk.detach(self._executor)
        self._restore_optimizer_and_bank(self._last_state)
        self._module.objective.load_state_dict(self._host.state_dict())

    def last_embeddings(self) -> PairVectors:
        return self._embeddings

    def overflow_metrics(self) -> dict[str, float]:
        scale = self._loss_scale
        return {"loss_scale": scale.value, "steps_undone": scale.steps_undone} if self._can_overflow else {}

    def count_updates(self) -> int:
        return self._steps_on_host + self._steps_only_on_device

    def sync(self) -> None:
        if not self._steps_only_on_device:
            return
        with sdk.explained("fetching the weights"):
            self._executor.copyWeightsToHost()
        fetched = self._module.objective.state_dict(keep_vars=True)
        # Frozen weights are left alone, since the copy's may have been rounded to 16 bits.
        changing = {
            name: value
            for name, value in self._host.state_dict(keep_vars=True).items()
            if value.requires_grad or not isinstance(value, nn.Parameter)
        }
        spoilt = [name for name in changing if not fetched[name].data.isfinite().all()]
        if spoilt and self._can_go_back:
            self._go_back()
            return
        if spoilt:
            raise TrainingError(
                f"The IPUs' last update left {len(spoilt)} tensor(s) that are not finite, such as {spoilt[0]}. They "
                "were not saved. Lower train.lr, or check the IPUs with `freezeframe doctor`."
            )
        for name, value in changing.items():
            value.data.copy_(fetched[name].data)
        self._host.clamp_logit_scale()
        self._steps_on_host += self._steps_only_on_device
        self._steps_only_on_device = 0

    def pause(self) -> None:
        self.sync()
        sdk.detach(self._executor)

    def state_dict(self) -> dict[str, Tensor]:
        trained = self._module.objective
        state = self._fetch_state()
        if self._can_overflow:
            self._last_state = dict(state)
        state.update(with_prefix(LOSS_STATE, self._host.loss.state_dict()))
        state[_LOGIT_SCALE] = trained.network.logit_scale.data.clone()  # The host's has been clamped.
        state[_LOSS_SCALE] = self._loss_scale.state()
        with sdk.explained("fetching the random state"):
            own = np.array(self._executor.rng_state, np.uint64)
        for rank, random_state in enumerate(self._target.distributed.all_gather_object(own)):
            state[self._random_state_key(rank)] = torch.from_numpy(random_state.view(np.int64))
        return state

    def _fetch_state(self) -> dict[str, Tensor]:
        """Copies of the optimizer's state and of the memory bank."""
        with sdk.explained("fetching the optimizer"):
            saved = self._optimizer.state_dict()
        state = {}
        for part in _OPTIMIZER_PARTS:
            state.update(with_prefix(f"{part}/", saved[part] or {}))
        if self._memory_bank is not None:  # PopTorch fetches the buffers of the first replica only.
            state.update(with_prefix(_MEMORY_BANK, self._memory_bank.state()))
        return {name: value.clone() for name, value in state.items()}

    def _random_state_key(self, rank: int) -> str:
        """A state has words for every tile, so a run that resumes on other IPUs starts from its seed again."""
        target = self._target
        kind = "emulated" if target.emulated else f"version-{target.ipu.version}"
        return f"random_state/{kind}/{target.local_replicas}x{target.ipu.ipus_per_replica}/{rank}"

    def _load_state(self, state: State) -> None:
        trained = self._module.objective
        self._restore_optimizer_and_bank(state)
        for objective in (self._host, trained):
            objective.loss.load_state_dict(under_prefix(LOSS_STATE, state))
        if _LOGIT_SCALE in state:
            trained.network.logit_scale.data.copy_(state[_LOGIT_SCALE])
        if _LOSS_SCALE in state:
            self._loss_scale.restore(state[_LOSS_SCALE])

    def _restore_optimizer_and_bank(self, state: State) -> None:
        parts = {part: under_prefix(f"{part}/", state) for part in _OPTIMIZER_PARTS}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), **parts})
        if self._memory_bank is not None:
            self._memory_bank.restore(under_prefix(_MEMORY_BANK, state))

    def close(self) -> None:
        self._target.destroy(self._executor)
