"""Embedding a whole collection into Parquet files."""

from __future__ import annotations

import os
from contextlib import closing
from typing import Any

from freezeframe.api.loading import inference_backend, inference_config
from freezeframe.config.loading import Overrides
from freezeframe.core.console import logger, quiet
from freezeframe.core.errors import ConfigError, did_you_mean
from freezeframe.core.remote import objects
from freezeframe.core.remote.paths import user_path
from freezeframe.datasets.library import Library
from freezeframe.embedding.folder import EmbeddingFolder
from freezeframe.inference.commits import Commits
from freezeframe.runs.remote import local_model, shown_name

_SUBJECTS = ("clips", "windows", "texts")


def embed(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    of: str = "clips",
    overwrite: bool = False,
    prune: bool = False,
) -> dict[str, Any]:
    """Writes the vectors of `data` as Parquet files into the folder or URL `out`, or brings that up to date.

    `of` is `clips`, `windows` or `texts`. `prune` drops the vectors of what the data no longer has, and `overwrite`
    starts afresh, as for another model.
    """
    if of not in _SUBJECTS:
        raise ConfigError(f"There are no embeddings of '{of}'. {did_you_mean(of, _SUBJECTS)}")
    objects.forget()
    name = os.fspath(local_model(model))
    config = inference_config(name, overrides, "embed")
    if config.index.model_fields_set & {"window", "stride"} and of != "windows":
        raise ConfigError("index.window and index.stride are for windows. Pass --of windows.")
    if config.eval.offsets > 1 and of != "clips":
        raise ConfigError(f"eval.offsets is for clips, not {of}.")
    folder = EmbeddingFolder(user_path(os.fspath(out)))
    earlier = folder.read_manifest()
    if of != "texts" and os.fspath(data).lower().endswith(".txt") and not config.data.video_column:
        raise ConfigError(
            f"For the lines of {data}, pass --of texts. If it is a table of clips, set data.video_column."
        )
    library = None if of == "texts" else Library.find(os.fspath(data), config.data)

    from freezeframe.embedding.job import EmbedJob
    from freezeframe.embedding.subjects import Clips, Subject, Texts, Windows
    from freezeframe.inference.embedder import Embedder
    from freezeframe.models.building import build_model

    subject: Subject
    if library is None:
        subject = Texts(os.fspath(data), config.data)
    else:
        subject = Clips(library.clips()) if of == "clips" else Windows(library.clips(), config.index)
    lost = library.dataset.lost if library and library.dataset else ()
    backend = inference_backend(config, use_torchrun=True, use_poprun=True)
    pinned = Commits([earlier.model] if earlier and not overwrite else []).pin(name)
    with backend.session(), quiet(not backend.distributed.is_main):
        logger.info(f"Back end: {backend.summary()}")
        built = build_model(config.model.model_copy(update={"init": pinned}), config.seed)
        with closing(Embedder(built, backend.alone(), config.eval, config.data)) as embedder:
            job = EmbedJob(shown_name(pinned), embedder, subject, folder, backend.distributed, lost)
            return job.run(overwrite, prune)
