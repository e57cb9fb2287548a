"""Where a run stands. It is saved with each checkpoint."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any, Mapping

from freezeframe.core.errors import MediaError, MediaErrorKind
from freezeframe.datasets.catalogue import Catalogue


@dataclass
class Progress:
    step: int = 0
    validated_at: int | None = None
    best_step: int | None = None
    best_score: float | None = None  # Signed so that more is better.
    best_on_schedule: float | None = None
    without_gain: int = 0
    skipped: dict[str, str] = field(default_factory=dict)  # Why each unreadable training video is so, by row.
    skipped_kinds: dict[str, str] = field(default_factory=dict)

    def record_skipped(self, errors: Mapping[int, MediaError]) -> None:
        self.skipped = {str(video): error.reason for video, error in errors.items()}
        self.skipped_kinds = {str(video): error.kind.value for video, error in errors.items()}

    def still_skipped(self, catalogue: Catalogue) -> dict[int, MediaError]:
        """The recorded errors, less those of files that were missing and are back."""
        errors = {}
        for row, reason in self.skipped.items():
            path = catalogue.path(int(row))
            # Version 1 recorded no kinds. A file that is there and still bad is found again when it is drawn.
            kind = MediaErrorKind(self.skipped_kinds.get(row, MediaErrorKind.MISSING))
            if not (kind is MediaErrorKind.MISSING and os.access(path, os.R_OK)):
                errors[int(row)] = MediaError(path, reason, kind)
        return errors

    def judge(self, results: Mapping[str, Any], monitor: str, scheduled: bool) -> bool:
        """Takes in a validation, and says whether this step is now the best.

        A tie goes to the later step, which has trained for longer, but is no gain. A validation outside
        the schedule, at a stop, has no bearing on patience: an unbroken run would not have had it.
        """
        direction, metric = monitor.split("/")
        score = results[direction][metric] * (-1 if metric in ("MedR", "MeanR") else 1)
        self.validated_at = self.step
        if scheduled and (self.best_on_schedule is None or score > self.best_on_schedule):
            self.best_on_schedule, self.without_gain = score, 0
        elif scheduled:
            self.without_gain += 1
        if self.best_score is None or score >= self.best_score:
            self.best_step, self.best_score = self.step, score
        return self.best_step == self.step
