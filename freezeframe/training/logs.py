"""`metrics.jsonl`, and the dashboards that mirror it."""

from __future__ import annotations

import json
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Iterable, Iterator, TypeVar

from freezeframe.core.errors import StorageError, TrainingError, first_line
from freezeframe.core.files import write_text
from freezeframe.core.paths import native_path
from freezeframe.training.settings import Job

Item = TypeVar("Item")


def read_history(path: Path) -> list[dict[str, Any]]:
    """The rows of a log, less any that a crash, a full disk or a power cut left broken."""
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        with suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict) and "step" in row]


class MetricLog:
    def __init__(self, path: Path, job: Job, step: int) -> None:
        """Drops the rows after `step`: a resumed run is about to take those steps again."""
        self._path = path
        kept = [row for row in read_history(path) if step and row["step"] <= step]
        write_text(path, "".join(json.dumps(row) + "\n" for row in kept))
        self._board = self._wandb = None
        self._held = ExitStack()
        if job.log.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            folder = self._held.enter_context(native_path(path.parent))
            self._board = SummaryWriter(f"{folder}/tensorboard", purge_step=step + 1 if step else None)
        if job.log.wandb:
            self._wandb = _start_wandb(path.parent, job, resuming=step > 0)

    def write(self, row: dict[str, Any]) -> None:
        try:
            with self._path.open("a") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise StorageError(f"Cannot write {self._path}: {error.strerror}.") from None
        values = {name: value for name, value in row.items() if name != "step"}
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(name, value, row["step"])
        if self._wandb is not None:
            self._wandb.log(values, step=row["step"])

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
        if self._wandb is not None:
            self._wandb.finish()
        self._held.close()


def _start_wandb(folder: Path, job: Job, resuming: bool) -> Any:
    import wandb

    known = folder / ".wandb-id"
    if not (resuming and known.is_file()):
        write_text(known, f"{zlib.crc32(bytes(folder.resolve())):08x}{time.time_ns():x}")
    try:
        return wandb.init(
            project=job.log.wandb,
            name=folder.name,
            dir=str(folder),
            id=known.read_text(),
            resume="allow",
            config=job.model_dump(mode="json"),
        )
    except wandb.Error as error:
        raise TrainingError(
            f"Weights & Biases did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None


class Meter:
    """Loss, speed and waiting for data since the last reading. Validating and saving are not counted."""

    def __init__(self) -> None:
        self._losses: list[float] = []
        self._clips, self._waiting, self._working, self._arrived = 0, 0.0, 0.0, 0.0

    def timed(self, batches: Iterable[Item]) -> Iterator[Item]:
        asked = time.perf_counter()
        for batch in batches:
            self._arrived = time.perf_counter()
            self._waiting += self._arrived - asked
            yield batch
            asked = time.perf_counter()

    def add(self, loss: float, clips: int) -> None:
        self._working += time.perf_counter() - self._arrived
        self._losses.append(loss)
        self._clips += clips

    def reading(self) -> dict[str, float]:
        seconds = self._waiting + self._working
        return {
            "loss": sum(self._losses) / len(self._losses),
            "clips_per_second": round(self._clips / seconds, 3),
            "data_wait": round(self._waiting / seconds, 4),
        }

    def note(self) -> str:
        return "loss {loss:.3f}  {clips_per_second:.1f} clips/s  {data_wait:.0%} waiting for data".format(
            **self.reading()
        )

    def reset(self) -> None:
        self._losses, self._clips, self._waiting, self._working = [], 0, 0.0, 0.0
