"""Models for other runtimes: ONNX, transformers and sentence-transformers. None of them needs freezeframe."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

from freezeframe.core.errors import ConfigError, StorageError, did_you_mean
from freezeframe.core.files import replacing

if TYPE_CHECKING:
    from freezeframe.models.dual_encoder import Model
    from freezeframe.training.settings import Job

TARGETS = ("onnx", "transformers", "sentence-transformers")
CARD = "README.md"


def require_target(target: str, out: Path) -> None:
    if target not in TARGETS:
        raise ConfigError(f"There is no export target '{target}'. {did_you_mean(target, TARGETS)}")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise StorageError(f"{out} exists and is not empty. Choose another folder, or delete it first.")


def describe_training(job: Job) -> dict[str, Any]:
    """What a model card says of a run."""
    model, train = job.model, job.train
    parts = [model.init] if model.init else [model.video, model.text]
    start = dict.fromkeys(part if isinstance(part, str) else "random weights" for part in parts)
    method = "the backbones"
    if model.lora:
        method = f"LoRA adapters of rank {model.lora.rank}, since merged"
    elif train.freeze_video == train.freeze_text == "all":
        method = "heads on frozen backbones"
    data = [source.path for source in job.data.train]
    return {"start": " and ".join(start), "data": data, "method": method, "loss": job.loss.kind}


def export_model(model: Model, target: str, out: Path, origin: Mapping[str, Any]) -> None:
    """Writes the folder whole or not at all. `origin` has the model's `name`, and any `config` and `results`."""
    import numpy as np

    from freezeframe.core.console import logger
    from freezeframe.exporting import card, huggingface, onnx

    writers = {
        "onnx": onnx.write,
        "transformers": huggingface.write_transformers,
        "sentence-transformers": huggingface.write_sentence_transformers,
    }
    if model.network.video.is_external:
        source = model.architecture.video.options["source"]
        raise ConfigError(
            f"No target takes a model that another library runs. Use {source} there, which lacks any heads."
        )
    with replacing(out) as draft:
        draft.mkdir()
        writers[target](model, draft)
        if model.bank is not None:
            np.save(draft / "query_bank.npy", model.bank.numpy())
        (draft / CARD).write_text(card.model_card(model, target, origin), encoding="utf-8")
    if model.network.reranker is not None:
        logger.warning("no target takes the reranker, so the export gives the embeddings from before reranking.")
