"""GradCache (Gao et al., 2021) on IPUs: one exact loss over all micro-batches, replicas and instances of a step.

IPUs have no all-gather, and swapping programs takes seconds. So one training program is called twice in a step:

1. At a learning rate of 0, it returns the embeddings.
2. The host computes the loss over all pairs, and that loss's gradient for each embedding.
3. With the same random state, the program minimises the dot product of the embeddings with those gradients. By the
   chain rule, that gives every weight the gradient of the host's loss.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from freezeframe.backends.ipu import sdk
from freezeframe.backends.settings import Placement
from freezeframe.batch import Batch, FlatBatch, Pairs, concatenate, map_tensors
from freezeframe.core.errors import DeviceError
from freezeframe.models.objective import Encoded, total_loss
from freezeframe.training.learners.base import PairVectors, trained_vectors
from freezeframe.training.learners.ipu_learner import AdamSettings, IpuLearner
from freezeframe.training.learners.ipu_programs import TrainingModule

MOST_DRIFT = 0.01  # Between the two passes, in a coordinate of a unit vector. Other dropout masks move one further.


class GradCacheModule(TrainingModule):
    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Takes a batch's tensors and then a gradient for its outputs. Returns their dot product, and the outputs.

        The outputs are one row (1, N): the embeddings of captions, clips and any hard negatives, and then the loss's
        own parameters, such as the temperature. Those train here too, so that gradient clipping covers them.
        """
        objective = self.objective
        outputs = trained_vectors(self.encode(inputs[:-1]).pairs)
        outputs += [parameter.float() for parameter in objective.loss_parameters()]
        row = torch.cat([output.reshape(1, -1) for output in outputs], dim=1)
        return sdk.poptorch().identity_loss((row * inputs[-1]).sum(), "none"), row.detach()


class GradCacheLearner(IpuLearner):
    drift = 0.0  # The largest difference so far between the outputs of a step's two calls.

    def _new_module(self, keys: list[str], placement: Placement) -> TrainingModule:
        return GradCacheModule(self._host, keys, self._target.ipu, placement)

    def _adam_settings(self) -> AdamSettings:
        """Those under which a step's two calls together make one step of the AdamW that the config names.

        PopART updates the moments, and counts a step for its bias correction, in every call. The first call has a
        zero gradient, so with the betas' square roots both the decay and the correction come out right. But a gradient
        then enters a moment times 1 - √β, and not 1 - β. That makes the moment 1 + √β times too small, which the rate
        and epsilon make up for.
        """
        first, second = map(math.sqrt, self._settings.betas)
        root = math.sqrt(1 + second)
        return AdamSettings((first, second), self._settings.eps / root, rate_factor=(1 + first) / root)

    def _example_inputs(self, batch: FlatBatch) -> list[Tensor]:
        return [*batch.values(), self._zero_gradient()]

    def _zero_gradient(self) -> Tensor:
        parameters = sum(parameter.numel() for parameter in self._host.loss_parameters())
        return torch.zeros(self._micro_batches, math.prod(self._embeddings_shape) + parameters)

    @property
    def _embeddings_shape(self) -> tuple[int, int, int]:
        """Of one micro-batch: (captions, clips and any hard negatives; B; E)."""
        kinds = 3 if self._shape.has_negatives else 2
        return kinds, self._task.layout.micro_batch, self._host.network.architecture.embed_dim

    def _step(self, batch: FlatBatch, seed: int, lr_factor: float) -> Tensor:
        inputs = [batch[key] for key in self._module.keys]
        outputs = self._seeded_call([*inputs, self._zero_gradient()], seed, lr_factor=0.0)
        losses, gradient = self._loss_and_gradient(outputs, batch)
        if not losses.isfinite().all():
            return losses
        repeated = self._seeded_call([*inputs, gradient], seed, lr_factor)
        drift = (repeated - outputs).abs().max().item()
        if not math.isfinite(drift):  # The first call has spoilt the weights.
            return torch.full_like(losses, math.nan)
        if drift > MOST_DRIFT:
            raise DeviceError(
                f"GradCache's two calls gave embeddings that differ by {drift:.2g}, so its gradient would be wrong on "
                "these IPUs. Set train.cache_embeddings=false."
            )
        self.drift = max(self.drift, drift)
        return losses

    def _seeded_call(self, inputs: list[Tensor], seed: int, lr_factor: float) -> Tensor:
        self._executor.rng_state = [seed]
        _, outputs = self._call(inputs, lr_factor)
        return outputs.clone()  # PopTorch may write the next call's outputs to the same memory.

    def _loss_and_gradient(self, outputs: Tensor, batch: FlatBatch) -> tuple[Tensor, Tensor]:
        """The loss followed by its terms, and the program's gradient input. Every instance computes the whole loss."""
        count = math.prod(self._embeddings_shape)
        parameters = self._host.loss_parameters()
        self._set_host_parameters(outputs[0, count:])
        embeddings = outputs[:, :count].reshape(-1, *self._embeddings_shape).requires_grad_()
        text, video, *negatives = (kind.flatten(0, 1) for kind in embeddings.unbind(dim=1))
        self._embeddings = PairVectors(text.detach(), video.detach())
        own = Pairs(text, video, Batch.from_flat(batch).targets, negatives=negatives[0] if negatives else None)
        terms = self._host.train()(Encoded(self._with_other_instances(own), {}), self._memory_bank)
        loss = total_loss(terms)
        gradients = torch.autograd.grad(loss, [embeddings, *parameters], allow_unused=True)
        of_embeddings, *of_parameters = (
            torch.zeros_like(value) if gradient is None else gradient
            for value, gradient in zip([embeddings, *parameters], gradients)
        )
        # The IPUs average over all micro-batches. Each holds a share of the embeddings, but all of the parameters.
        columns = [of_embeddings.flatten(1) * self._micro_batches * self._target.distributed.world_size]
        if parameters:
            columns.append(parameters_to_vector(of_parameters).expand(len(outputs), -1))
        return torch.stack([loss, *terms.values()]).detach(), torch.cat(columns, dim=1)

    def _set_host_parameters(self, values: Tensor) -> None:
        if not values.isfinite().all():  # The host's weights are those to go back to after an overflow.
            return
        parameters = self._host.loss_parameters()
        for parameter, value in zip(parameters, values.split([parameter.numel() for parameter in parameters])):
            parameter.data.copy_(value.reshape(parameter.shape))
        self._host.clamp_logit_scale()

    def _with_other_instances(self, own: Pairs) -> Pairs:
        """A step's pairs, in the order that a single instance would have them."""
        distributed = self._target.distributed
        instances = distributed.all_gather_object(map_tensors(lambda tensor: tensor.detach().clone(), own))
        instances[distributed.rank] = own
        sizes = (distributed.world_size, self._task.layout.accumulation, -1)
        return map_tensors(lambda rows: rows.unflatten(0, sizes).transpose(0, 1).flatten(0, 2), concatenate(instances))
