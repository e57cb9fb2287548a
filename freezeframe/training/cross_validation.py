"""Grouped cross-validation of `auto` settings on stored features, in which the untouched starting model competes."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from freezeframe.backends.base import Backend
from freezeframe.core.console import logger, quiet
from freezeframe.core.seeding import seed_for
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import file_probes
from freezeframe.datasets.holdout import Groups
from freezeframe.evaluation.comparison import Difference, paired_test
from freezeframe.evaluation.evaluator import Evaluator
from freezeframe.evaluation.scoring import Evaluation, files_of_queries
from freezeframe.inference.embedder import Embedder
from freezeframe.inference.inputs import InputPlanner
from freezeframe.training.automatic import changed, with_sizes
from freezeframe.training.data import TrainingData
from freezeframe.training.learners import batch_layout, make_learner
from freezeframe.training.preparation import start_heads
from freezeframe.training.task import Task, build_task
from freezeframe.training.teacher import Teacher

FOLDS = 3
FEWEST_FILES, _MOST_FILES = 12, 2000
_LOWER_RATE, _HIGHER_RATES = 2e-5, (1.2e-4, 3e-4, 8e-4, 2e-3, 5e-3)  # Around the one that `auto` holds at first.
# A gain must pass one standard error. Beating chance must be beyond doubt, since the best of several candidates would
# often beat the start by luck alone where the captions say nothing.
_P_OF_A_GAIN, _P_ABOVE_CHANCE = 0.32, 0.01
_BANK_SIZE = 2048
_METRICS = ("R1", "R5", "R10", "MRR")


class Candidate(NamedTuple):
    lr: float  # With 0, it is the starting model.
    focus: bool

    def __str__(self) -> str:
        return f"lr {self.lr:g}{', focus' if self.focus else ''}" if self.lr else "the starting model"


class _Scores(NamedTuple):
    """Over the files of all folds, each scored among its own fold by a model that was trained on the others."""

    sums: dict[str, np.ndarray]  # (F,) by metric, over each file's queries. `chance` is the MRR of a random order.
    queries: np.ndarray  # (F,)

    @classmethod
    def of(cls, folds: list[Evaluation]) -> _Scores:
        parts = []
        for fold in folds:
            files = files_of_queries(fold.catalogue)
            chance = np.full(len(files), np.mean(1 / np.arange(1, len(fold.videos) + 1)))
            values = {**fold.by_query, "chance": chance, "queries": np.ones(len(files))}
            parts.append({name: np.bincount(files, each) for name, each in values.items()})
        sums = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return cls(sums, sums.pop("queries"))

    def mean(self, metric: str = "MRR") -> float:
        return 100 * float(self.sums[metric].sum() / self.queries.sum())

    def against(self, other: _Scores) -> Difference:
        return paired_test(other.sums["MRR"], self.sums["MRR"], self.queries)

    def beats(self, other: _Scores) -> bool:
        gain = self.against(other)
        return gain.difference > 0 and gain.p < _P_OF_A_GAIN

    def beats_chance(self) -> bool:
        gain = paired_test(self.sums["chance"], self.sums["MRR"], self.queries)
        return gain.difference > 0 and gain.p < _P_ABOVE_CHANCE


class Choice(NamedTuple):
    candidate: Candidate
    record: dict[str, Any] | None  # As `results.json` has it, under `cross_validation`.


def cross_validate(
    task: Task, backend: Backend, planner: InputPlanner, train: Catalogue, teacher: Teacher | None
) -> Choice:
    """Decides the rate and the focus, where they are `auto`. The model's weights end as they began.

    Every process calls it.
    """
    config, model = task.config, task.model
    tries_rates = "lr" in config.train.auto and config.train.lr_new is None  # `lr_new` would set the heads' rate.
    tries_focus = config.model.focus == "auto" and "focus" in model.added
    untried = Choice(Candidate(config.train.lr, model.network.video.focuses and not tries_focus), None)
    if not (tries_rates or (tries_focus and config.train.lr)):
        return untried
    fold_of_video = folds_of(train)
    if fold_of_video is None:
        logger.info(f"Cross-validation needs {FEWEST_FILES} captioned files, so {untried.candidate} is used untried.")
        return untried
    with closing(_Trials(task, backend, planner, train, teacher, fold_of_video)) as trials:
        start = Candidate(0.0, trials.had_focus)
        trials.scores(start)
        best = Candidate(config.train.lr, trials.has_focus)
        if tries_focus and not trials.scores(best).beats(trials.scores(best._replace(focus=False))):
            best = best._replace(focus=False)  # Focus makes indexing slower, and so must earn its place.
        best = _at_best_rate(trials, best) if tries_rates else best
        scores = trials.scores(best)
        is_better = scores.beats(trials.scores(start)) and scores.beats_chance()
        chosen = start if tries_rates and not is_better else best
        rows = [
            {"setting": str(candidate), **{metric: round(own.mean(metric), 4) for metric in _METRICS}}
            for candidate, own in trials.tried.items()
        ]
        record = {
            "folds": FOLDS,
            "videos": int((fold_of_video >= 0).sum()),
            "rows": rows,
            "chosen": str(chosen),
            "kept_the_start": chosen == start,
            "gain": {"MRR": scores.against(trials.scores(start)).as_json()},
        }
    return Choice(chosen, record)


def _at_best_rate(trials: _Trials, first: Candidate) -> Candidate:
    """Follows the rates upwards for as long as they do better. If none does, it tries a lower one."""
    best = first
    trials.scores(first)
    for lr in _HIGHER_RATES:
        if trials.scores(first._replace(lr=lr)).mean() > trials.scores(best).mean():
            best = first._replace(lr=lr)
        elif trials.scores(best).beats_chance():  # Until then, a lower score is noise, and no sign of overfitting.
            break
    if best != first:
        return best
    return max(first, first._replace(lr=_LOWER_RATE), key=lambda candidate: trials.scores(candidate).mean())


def folds_of(train: Catalogue) -> np.ndarray | None:
    """(V,): the fold in which each clip is scored, or -1. A group is in one fold, unless there are too few groups."""
    file_of_video, probes = train.files[1], file_probes(train)
    is_scored = np.zeros(len(train), bool)
    is_scored[train.is_captioned] = train.select(train.is_captioned).draw(_MOST_FILES, "folds", 0)
    files = np.bincount(file_of_video[is_scored], minlength=len(probes)) > 0
    if files.sum() < FEWEST_FILES:
        return None
    for catalogue in (train, replace(train, groups=None)):
        groups = Groups.of(catalogue, probes)
        fold_of_group, totals = _dealt(groups.sizes(files), groups.in_order(0, np.zeros_like(files)))
        if totals.min() >= FEWEST_FILES // FOLDS:
            break
        logger.warning(f"{train.name} has too few groups for {FOLDS} folds, so cross-validation splits them.")
    return np.where(is_scored, fold_of_group[groups.of_file[file_of_video]], -1)


def _dealt(sizes: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each group's fold (G,), and each fold's size. The largest groups go first, each to the smallest fold."""
    fold_of_group, totals = np.zeros(len(sizes), np.int64), np.zeros(FOLDS, np.int64)
    for group in order[np.argsort(-sizes[order], kind="stable")][: np.count_nonzero(sizes)]:
        fold_of_group[group] = totals.argmin()
        totals[fold_of_group[group]] += sizes[group]
    return fold_of_group, totals


class _Trials:
    """Trains and scores candidates as the run itself would, on the task's own network."""

    def __init__(
        self,
        task: Task,
        backend: Backend,
        planner: InputPlanner,
        train: Catalogue,
        teacher: Teacher | None,
        fold_of_video: np.ndarray,
    ) -> None:
        # All seeds of a recipe must come to the same choice, or they would not be runs of one experiment.
        self._config = task.config.model_copy(update={"seed": 0})
        self._model, self._backend, self._planner = task.model, backend, planner
        self._train, self._teacher, self._fold_of_video = train, teacher, fold_of_video
        network = task.model.network
        self._weights = {
            name: value.detach().clone() for name, value in network.named_parameters() if value.requires_grad
        }
        self.has_focus = network.video.focuses
        self.had_focus = self.has_focus and "focus" not in task.model.added
        self.tried: dict[Candidate, _Scores] = {}
        plain = {"runtime": backend.own_runtime, "rescore": "none"}
        settings = self._config.eval.for_one_score().model_copy(update=plain)
        self._embedder = Embedder(task.model, backend, settings, self._config.data, planner).for_training_clips(train)
        self._settings = settings.model_copy(update={"offsets": self._embedder.settings.offsets})

    def scores(self, candidate: Candidate) -> _Scores:
        if candidate not in self.tried:
            with quiet(warnings=True):  # The run itself will name any bad clip.
                folds = [self._score_fold(candidate, fold) for fold in range(FOLDS)]
            self.tried[candidate] = scores = _Scores.of(folds)
            recalls = "  ".join(f"R@{k} {scores.mean(f'R{k}'):.1f}" for k in (1, 5, 10))
            logger.info(f"Cross-validation: {recalls}  MRR {scores.mean():.1f}  ({candidate})")
        return self.tried[candidate]

    def _score_fold(self, candidate: Candidate, fold: int) -> Evaluation:
        self._restore(candidate.focus)
        held, settings, bank = self._fold_of_video == fold, self._settings, self._model.bank
        if candidate.lr:
            bank = self._fit(candidate.lr, (self._fold_of_video >= 0) & ~held)
        elif "query_scoring" in self._model.added:
            settings = settings.model_copy(update={"rerank": 0})
        return Evaluator(self._embedder, settings).score(self._train.select(held), bank)

    def _fit(self, lr: float, keep: np.ndarray) -> Tensor:
        """Trains on those clips, and returns their query bank."""
        train, backend = self._train.select(keep), self._backend
        replicas = backend.distributed.world_size
        config = with_sizes(self._config, len(train), replicas)
        most = max(1, len(train) // (config.train.accumulation * replicas))
        config = changed(config, train={"lr": lr, "batch_size": min(config.train.batch_size, most)})
        task = build_task(config, batch_layout(config.train, backend), train, self._model)
        teacher = self._teacher and self._teacher.select(self._train, keep)
        data = TrainingData(task, backend, train, planner=self._planner, teacher=teacher)
        start_heads(self._embedder, train, config)
        with closing(make_learner(task, backend)) as learner:
            for phase in data.schedule.phases(0, task.shape.frames):
                with data.batches(phase, workers=0) as batches:
                    for step, batch in zip(phase.steps, batches):
                        learner.train(batch, seed_for("dropout", 0, step), data.schedule.lr_factor(step))
        return self._embedder.encode_query_bank(train, _BANK_SIZE)

    def _restore(self, with_focus: bool) -> None:
        network = self._model.network
        if "focus" in self._model.added:
            network.set_focus(with_focus)
        for name, value in network.named_parameters():
            if name in self._weights:
                value.data.copy_(self._weights[name])

    def close(self) -> None:
        self._restore(self.has_focus)
        self._embedder.close()
