"""`ipu.compile_only`: filling the executable cache on a machine with no IPU."""

from __future__ import annotations

import time
from contextlib import closing
from typing import Any

from freezeframe.backends.base import Backend
from freezeframe.datasets.splits import open_splits
from freezeframe.inference.embedder import Embedder
from freezeframe.training import preparation
from freezeframe.training.settings import Job


def compile_programs(job: Job, backend: Backend) -> dict[str, Any]:
    """The training step and both towers. No run folder is written."""
    backend.arithmetic(job.train)
    # Only a new text tower's vocabulary depends on the data, which may well be on another machine.
    needs_words = not (job.model.init or job.model.tokenizer or isinstance(job.model.text, str))
    model = preparation.new_model(
        job, open_splits(job.data, job.seed).train if needs_words else preparation.synthetic(1)
    )
    objective, start = preparation.objective_for(model, job), time.perf_counter()
    backend.require_room(model.network, job.train, preparation.training_shape(model, job))
    with closing(Embedder(model, backend, job.eval, job.data, job.model.grow_frames)) as embedder:
        embedder.prepare()
    backend.learner(objective, model.new, job.train, preparation.training_shape(model, job)).close()
    return {"compiled": {"seconds": time.perf_counter() - start, "cache": job.ipu and job.ipu.executable_cache}}
