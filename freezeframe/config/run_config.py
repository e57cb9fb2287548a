"""Every section together, with the checks that no one section can make."""

from __future__ import annotations

from pydantic import model_validator

from freezeframe.backends.ipu.rules import require_full_pipeline
from freezeframe.core.files import expand
from freezeframe.models.formats.locating import find_model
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
        if self.eval.rerank and self.eval.rescore == "dual-softmax":
            raise ValueError("eval.rerank adds to cosines, which eval.rescore=dual-softmax does not give. Choose one")
        if self.backend == "cpu" and "fp16" in (train.precision, self.eval.precision):
            raise ValueError("fp16 needs a GPU; with backend=cpu use bf16, fp32 or auto")
        if self.ipu and train.cache_embeddings:
            raise ValueError("train.cache_embeddings is not for IPUs, nor for rehearsing them; use loss.queue")
        if self.backend.startswith("ipu"):
            if self.model.reranker:
                raise ValueError("model.reranker cannot train on IPUs. Set backend=cpu or cuda")
            if train.precision != "auto" or self.eval.precision not in ("auto", "fp32"):
                raise ValueError("IPUs take their precision from ipu.weights, not train.precision or eval.precision")
            if self.ipu and "train" in self.model_fields_set:
                require_full_pipeline(self.ipu, train.accumulation)
        if self.ipu and self.ipu.compile_only and self.backend not in ("auto", "ipu"):
            raise ValueError(f"ipu.compile_only compiles for hardware, so it needs backend=ipu, not {self.backend}")
        return self

    @model_validator(mode="after")
    def _mixup_can_work(self) -> RunConfig:
        train, mixup = self.train, self.train.mixup
        if mixup is None:
            return self
        if train.batch_size < 2:
            raise ValueError("train.mixup takes partners from the micro-batch, so train.batch_size must be 2 or more")
        if self.loss.queue:
            raise ValueError(
                "loss.queue keeps one video for each entry, and train.mixup makes clips of two. Choose one"
            )
        # A run or model folder may hear of itself, which shows only when it is loaded.
        if mixup.modality != "video" and not (self.model.audio or find_model(expand(self.model.init or "-"))):
            raise ValueError(f"train.mixup.modality={mixup.modality} needs a model that hears. Set model.audio={{}}")
        extractors = self.preprocess.extractors
        if (
            mixup.mixes_pixels
            and self.data.store
            and "frames" not in (extractors or ["frames"] * (train.freeze_video != "all"))
        ):
            raise ValueError(
                "train.mixup.domain=data mixes pixels, but data.store will hold only vectors. Set domain=embedding, "
                "or add frames to preprocess.extractors"
            )
        return self
