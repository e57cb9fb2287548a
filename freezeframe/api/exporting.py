"""Exporting a model, with its scores for the model card."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any, Mapping

from freezeframe.api.loading import inference_config
from freezeframe.api.scoring import evaluate
from freezeframe.config.loading import Overrides, config_of_run
from freezeframe.core.errors import FreezeframeError
from freezeframe.core.paths import expand
from freezeframe.evaluation.comparison import read_results
from freezeframe.exporting import export_model, require_exportable, require_target
from freezeframe.models.revisions import pin_model
from freezeframe.runs.folder import RunFolder, run_of
from freezeframe.runs.remote import local_model


def export(
    model: str | os.PathLike[str],
    to: str,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    data: str | os.PathLike[str] | None = None,
    query_bank: bool = False,
) -> dict[str, Any]:
    """Writes `model` into the folder `out` for `onnx`, `transformers` or `sentence-transformers`, with a model card.

    The card has its scores on `data`, or by default those of its run. `query_bank` adds the embeddings of training
    captions, with which anyone can test guesses of those captions.
    """
    model = local_model(model)
    config = inference_config(model, overrides, "export" if data is None else "eval")
    require_target(to, expand(out))
    from freezeframe.exporting.card import Origin
    from freezeframe.models.building import build_model

    name = pin_model(os.fspath(model))
    built = build_model(config.model.model_copy(update={"init": name}), config.seed)
    require_exportable(built, to, query_bank)
    run = run_of(expand(name))
    run_config = None if run is None else config_of_run(run)
    results: Mapping[str, Any] | None = None
    if data is not None:
        results = evaluate(name, data, overrides)
    elif run is not None and not config.model.model_fields_set:
        with suppress(FreezeframeError):
            saved = read_results(RunFolder(str(run)).results)
            if saved["protocol"].get("model_fingerprint") == built.fingerprint():  # A checkpoint has other weights.
                results = saved
    files = export_model(built, to, expand(out), Origin(name, run_config, results), query_bank)
    return {"exported": os.fspath(out), "to": to, "files": files}
