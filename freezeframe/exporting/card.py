"""An export's model card: where the model came from, how it scored, and how to run it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, Mapping

import jinja2

from freezeframe import __version__
from freezeframe.evaluation.report import columns_of, headline, tasks_in
from freezeframe.evaluation.tables import markdown_text
from freezeframe.models.dual_encoder import Model

_FOLDERS = re.compile(r"(?<!\S)/(?:[^/\s]+/)+")  # A card is published, so an absolute path keeps only its name.


def model_card(model: Model, target: str, origin: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["text"] = lambda value: markdown_text(_FOLDERS.sub("", " ".join(str(value).split())))
    results = origin.get("results") or {}
    return environment.get_template("card.md.jinja").render(
        target=target,
        version=__version__,
        name=origin["name"],
        config=origin.get("config"),
        model=model,
        architecture=model.architecture,
        results=results,
        headline=headline(results) if results else "",
        tasks=tasks_in(results),
        columns=columns_of(results),
    )
