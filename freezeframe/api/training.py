"""Training, and filling the stores that it reads."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Iterable

from freezeframe.config import RunConfig, require_data, require_models
from freezeframe.config.loading import ConfigLike, Overrides, load_config
from freezeframe.core.errors import ConfigError, TrainingError
from freezeframe.core.paths import expand
from freezeframe.preprocess.table_builder import UpdatePolicy
from freezeframe.runs.folder import RunFolder, is_run_config
from freezeframe.runs.remote import run_folder

if TYPE_CHECKING:
    from freezeframe.training.callbacks import Callback


def train(
    config: ConfigLike,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    overwrite: bool = False,
    callbacks: Iterable[Callback] = (),
) -> dict[str, Any]:
    """Trains into a run folder, and returns what its `results.json` holds.

    `config` is a file, a recipe's name or a nested dict. `overrides` is a list of `key=value` strings,
    or a dict by dotted key. `callbacks` are instances of `freezeframe.Callback`.

    With a list as `seed`, it returns each run's results under `runs`, beside what `compare` gives for them.
    """
    return train_checked(load_config(config, overrides, "train"), resume, overwrite, callbacks)


def train_checked(
    run_config: RunConfig, resume: bool, overwrite: bool, callbacks: Iterable[Callback] = ()
) -> dict[str, Any]:
    """`train`, for a caller that has read the config already."""
    if resume and overwrite:
        raise ConfigError("Pass either --resume or --overwrite, not both.")
    if not (run_config.ipu and run_config.ipu.compile_only):  # The data may then be on another machine.
        require_data(run_config)
    if not resume:  # A checkpoint holds its own model.
        require_models(run_config)
    from freezeframe.backends.distributed import torchrun_launch
    from freezeframe.training.callbacks import checked_callbacks
    from freezeframe.training.run import run_training

    checked = checked_callbacks(callbacks)
    if not run_config.seeds:
        return run_training(run_config, resume, overwrite, checked)
    configs = each_seed(run_config)
    folders = [run_folder(config.output) for config in configs]
    if is_run_config(RunFolder(run_config.output).config):
        raise TrainingError(
            f"{run_config.output} holds a single run, which would be taken for these seeds' result. "
            "Set another output, or delete that run."
        )
    if torchrun_launch() is None:  # Under torchrun, the main process may have begun its first run already.
        for folder in folders:
            folder.require_permission(resume, overwrite)
    runs = [
        run_training(config, resume, overwrite, checked, like=folders[0] if number else None)
        for number, config in enumerate(configs)
    ]
    return _over_seeds(run_config, runs) if runs[0].get("run") else runs[0]


def each_seed(config: RunConfig) -> list[RunConfig]:
    """The config of each run that it stands for."""
    changes = [{"seed": seed, "output": f"{config.output}/seed-{seed}"} for seed in config.seeds]
    return [config.model_copy(update=own) for own in changes] or [config]


def _over_seeds(config: RunConfig, runs: list[dict[str, Any]]) -> dict[str, Any]:
    from freezeframe.evaluation.comparison import compare_results
    from freezeframe.evaluation.grouping import Entry

    entries = [Entry(run["run"]["output"], run, config.output) for run in runs if "protocol" in run]
    if "zero_shot" in runs[0]:
        entries.insert(0, Entry("the starting model", runs[0]["zero_shot"]))
    return {"seeds": list(config.seeds), "runs": runs, **(compare_results(entries) if entries else {})}


def make_stores(
    config: ConfigLike,
    out: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    prune: bool = False,
    replace: bool = False,
) -> dict[str, Any]:
    """Fills stores for the config's data under `out`, and returns what was kept, read, written and rejected.

    `prune` drops the rows of videos and captions that the data no longer lists, and of files that have been
    replaced. `replace` drops only the latter.
    """
    run_config = load_config(config, overrides, "preprocess")
    require_data(run_config)
    from freezeframe.backends.choosing import choose_torch
    from freezeframe.training.precomputing import preprocess

    distributed = choose_torch(run_config, use_torchrun=True).distributed
    report = preprocess(run_config, expand(out), distributed, UpdatePolicy(prune, replace))
    return report if distributed.is_main else {}
