"""Making an index, and opening one, which imports nothing that only making one needs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from freezeframe.core.paths import expand
from freezeframe.core.remote.urls import is_url

if TYPE_CHECKING:
    from freezeframe.config.loading import Overrides
    from freezeframe.search.index import Index


def make_index(
    model: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    overwrite: bool = False,
    prune: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Embeds the videos and pictures of `folder` into the index `out`, or brings that up to date.

    `folder` may also be a table or shards, and a URL.
    Files that are away, or have been replaced by others of their names, keep their windows, out of results, until a
    run with `prune`. `replace` drops only those of the replaced files. With `overwrite`, the old index stays until the
    new one is finished.
    """
    from freezeframe.api.loading import inference_backend, inference_config
    from freezeframe.datasets.library import Library
    from freezeframe.preprocess.table_builder import UpdatePolicy
    from freezeframe.runs.remote import local_model

    model, target = local_model(model), expand(out)
    config = inference_config(model, overrides, "index")
    library = Library.find(os.fspath(folder), config.data).around_its_files()
    from freezeframe.search.index_builder import IndexBuilder

    backend = inference_backend(config, use_torchrun=True)
    return IndexBuilder(os.fspath(model), library, target, config, config.index, backend).run(
        overwrite, UpdatePolicy(prune, replace)
    )


def open_index(
    index: str | os.PathLike[str],
    *,
    library: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    exact: bool = False,
    rescore: str = "none",
    rerank: int | None = None,
    unfinished: bool = False,
    backend: str = "auto",
) -> Index:
    """An object with `search(text, k)`, `search_many(texts, k)`, `search_like(path, k)` and `save_clip(hit, out)`.

    `library` and `model` say where those are now, if they have moved. `exact` leaves FAISS aside. `rescore="bank"`
    orders hits by QB-Norm. `rerank` is how many windows the model's reranker reorders: by default 20, if it has one.
    `unfinished` accepts an index that lacks some of its files. `backend` is the device that embeds the queries.
    """
    from freezeframe.search.manifest import IndexManifest

    IndexManifest.read(expand(index))
    from freezeframe.search.index import Index, SearchOptions

    if is_url(model):
        from freezeframe.runs.remote import local_model

        model = local_model(model)
    library, model = (None if path is None else os.fspath(path) for path in (library, model))
    return Index(os.fspath(index), SearchOptions(library, model, exact, rescore, rerank, unfinished, backend))
