"""Every section together, with the checks that no one section can make."""

from __future__ import annotations

from pydantic import model_validator

from freezeframe.backends.ipu.rules import require_full_pipeline
from freezeframe.search.settings import IndexSettings
from freezeframe.training.settings import Job


class RunConfig(Job):
    index: IndexSettings = IndexSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> RunConfig:
        train = self.train
        if train.epochs is None and train.max_steps is None:
            raise ValueError("set train.epochs or train.max_steps, or the run would never end")
        if train.batch_size < 2 and not (train.cache_embeddings and train.accumulation > 1):
            raise ValueError("train.batch_size must be 2 or more: a batch of one gives the loss no negatives")
        if self.eval.bank and self.eval.rescore != "bank":
            raise ValueError("eval.bank has no effect without eval.rescore=bank")
        if self.eval.rescore == "bank" and not (train.bank_size or self.eval.bank):
            raise ValueError("eval.rescore=bank needs a train.bank_size above 0, or eval.bank")
        if self.backend == "cpu" and "fp16" in (train.precision, self.eval.precision):
            raise ValueError("fp16 needs a GPU; with backend=cpu use bf16, fp32 or auto")
        if self.ipu and train.cache_embeddings:
            raise ValueError("train.cache_embeddings is not for IPUs, nor for rehearsing them; use loss.queue")
        if self.backend.startswith("ipu"):
            if train.precision != "auto" or self.eval.precision not in ("auto", "fp32"):
                raise ValueError("IPUs take their precision from ipu.weights, not train.precision or eval.precision")
            if self.ipu and "train" in self.model_fields_set:
                require_full_pipeline(self.ipu, train.accumulation)
        if self.ipu and self.ipu.compile_only and self.backend not in ("auto", "ipu"):
            raise ValueError(f"ipu.compile_only compiles for hardware, so it needs backend=ipu, not {self.backend}")
        return self
