"""Every section together, with the checks that no one section can make."""

from __future__ import annotations

from pydantic import model_validator

from freezeframe.training.settings import Job


class RunConfig(Job):
    @model_validator(mode="after")
    def _sections_agree(self) -> RunConfig:
        train = self.train
        if train.epochs is None and train.max_steps is None:
            raise ValueError("set train.epochs or train.max_steps, or the run would never end")
        if train.batch_size < 2:
            raise ValueError("train.batch_size must be 2 or more: a batch of one gives the loss no negatives")
        if self.backend == "cpu" and "fp16" in (train.precision, self.eval.precision):
            raise ValueError("fp16 needs a GPU; with backend=cpu use bf16, fp32 or auto")
        return self
