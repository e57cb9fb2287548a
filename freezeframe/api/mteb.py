"""Any of our models as an encoder for the tasks of `mteb`, the Massive Text Embedding Benchmark."""

from __future__ import annotations

import json
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from freezeframe.api.loading import load
from freezeframe.config.loading import Overrides
from freezeframe.core.errors import DataError
from freezeframe.core.fingerprints import fingerprint_text
from freezeframe.core.plugins import require
from freezeframe.runs.remote import shown_name

if TYPE_CHECKING:
    from freezeframe.inference.loaded import LoadedModel

_CLIPS_AT_ONCE = 256  # Each call starts the loader's workers anew, and holds its clips' bytes.


def load_for_mteb(model: str | os.PathLike[str], overrides: Overrides = ()) -> MtebEncoder:
    """What `mteb.evaluate` takes as its model. The arguments are those of `load`."""
    require("mteb", "freezeframe.load_for_mteb", extra="mteb")
    return MtebEncoder(load(model, overrides))


class MtebEncoder:
    """It follows `mteb.EncoderProtocol`. Videos go through our reader, so their vectors are those of `encode_video`."""

    def __init__(self, model: LoadedModel) -> None:
        from mteb.models import ModelMeta
        from mteb.models.model_meta import ScoringFunction

        self.model = model
        embedder = model.embedder
        # mteb reuses any result that it has for a name and a revision, so this must change with all that counts.
        settings = {**embedder.spec.for_index(), **embedder.spec.for_results(), "offsets": embedder.settings.offsets}
        known = {
            "name": "freezeframe/"
            + re.sub(r"[^\w.-]+", "_", shown_name(model.name).partition("@")[0]).strip("_.")[-100:],
            "revision": fingerprint_text([json.dumps(settings, sort_keys=True)]),
            "modalities": ["text", "image", "video"],
            "embed_dim": model.dim,
            "n_parameters": sum(parameter.numel() for parameter in model.module.parameters()),
            "similarity_fn_name": ScoringFunction.COSINE,
            "framework": ["PyTorch"],
            "use_instructions": False,
        }
        self.mteb_model_meta = ModelMeta.create_empty(known)

    def encode(self, inputs: Any, **options: Any) -> np.ndarray:
        """(N, E) for the rows of a DataLoader. One with several modalities gets the normalised sum of their vectors."""
        rows = inputs.dataset
        vectors = [self._encode_media(rows, name) for name in ("video", "image") if name in rows.column_names]
        if "text" in rows.column_names:
            vectors.append(self.model.encode_text(list(rows["text"])).numpy())
        if not vectors:
            raise DataError(f"This task's rows have no text, image or video, only {', '.join(rows.column_names)}.")
        return _normalised(np.sum(vectors, axis=0))

    def _encode_media(self, rows: Any, name: str) -> np.ndarray:
        import datasets

        undecoded = datasets.Video(decode=False) if name == "video" else datasets.Image(decode=False)
        batches = rows.select_columns([name]).cast_column(name, undecoded).iter(_CLIPS_AT_ONCE)
        return np.concatenate([self.model.encode_video(batch[name]).numpy() for batch in batches])

    def similarity(self, first: Any, second: Any) -> Any:
        """(N, M) cosines."""
        import torch

        return torch.from_numpy(_normalised(first) @ _normalised(second).T)

    def similarity_pairwise(self, first: Any, second: Any) -> Any:
        """(N,) cosines."""
        import torch

        return torch.from_numpy((_normalised(first) * _normalised(second)).sum(axis=1))


def _normalised(vectors: Any) -> np.ndarray:
    rows = np.atleast_2d(np.asarray(vectors, np.float32))
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
