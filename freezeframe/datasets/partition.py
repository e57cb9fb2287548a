"""Which of a run's clips are copies, which are held out, and which must not be trained on because they are scored."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freezeframe.core.console import logger
from freezeframe.core.errors import DataError, some_of
from freezeframe.core.files import replacing
from freezeframe.core.probes import UNKNOWN
from freezeframe.datasets.catalogue import Catalogue
from freezeframe.datasets.content import Contents, are_no_videos, file_probes
from freezeframe.datasets.holdout import Groups, draw_groups
from freezeframe.datasets.splits import DataSets, Splits

_FILES_COMPARED_ON_RESUME = 10_000
_MOST_FILES_INSPECTED = 20_000


class Side(IntEnum):
    """Runs store these values."""

    TRAINED = 0
    HELD_OUT = 1
    LEFT_OUT = 2


@dataclass(frozen=True)
class Partition:
    """It depends on which files could be read, so a run keeps its own and does not draw it again when it resumes."""

    contents: Mapping[str, Contents]  # Of each split of `DataSets.whole`.
    sides: np.ndarray  # (V,): a `Side` for each training video, once copies are merged.

    @classmethod
    def draw(
        cls,
        sets: DataSets,
        holdout: float,
        seed: int = 0,
        allow_overlap: bool = False,
        was_trained_on: Callable[[Catalogue, np.ndarray], np.ndarray] | None = None,
    ) -> Partition:
        """`was_trained_on(catalogue, probes)` marks the files that the starting model knows. They are held out last."""
        whole = dict(sets.whole.items())
        contents: dict[str, Contents] = {split: Contents.of(part) for split, part in whole.items()}
        train = contents["train"].merged(whole.pop("train"))
        probes = contents["train"].probes[contents["train"].is_original]
        sides = np.full(len(train), Side.TRAINED, np.int8)
        if not allow_overlap:
            for split, scored in whole.items():
                sides[_overlaps(train, probes, scored, contents[split].probes)] = Side.LEFT_OUT
                _report_shared_groups(train, scored)
            _report_overlap(train, sides == Side.LEFT_OUT)
        if holdout and any(map(sets.needs_holdout, sets.training)):
            known = was_trained_on(train, probes) if was_trained_on else np.zeros(len(probes), bool)
            groups = Groups.of(train, probes)
            _hold_out(sets, train, sides, _seem_readable(train, probes), groups, groups.in_order(seed, known), holdout)
        return cls(contents, sides)

    def fits(self, sets: DataSets) -> bool:
        sizes = {split: len(part.files[0]) for split, part in sets.whole.items()}
        if sizes != {split: len(contents.probes) for split, contents in self.contents.items()}:
            return False
        return len(self.contents["train"].merged(sets.whole.train)) == len(self.sides)

    def apply(self, sets: DataSets) -> Splits:
        merged = {split: self.contents[split].merged(part) for split, part in sets.whole.items()}
        train, val = merged["train"].without_spare_placeholders(), merged.get("val")
        if (self.sides == Side.HELD_OUT).any():
            name = " + ".join(entry.train.name for entry in sets.training if sets.needs_holdout(entry))
            held = replace(train.select(self.sides == Side.HELD_OUT), name=f"{name} (held out)", lost=())
            val = Catalogue.join([val, held]) if val else held
        if (self.sides != Side.TRAINED).any():
            train = train.select(self.sides == Side.TRAINED)
        return Splits(train, val, merged.get("test"))

    def without(self, dropped: np.ndarray) -> Partition:
        """`dropped` is a bool for each video of the training split that it gives."""
        sides = self.sides.copy()
        sides[np.flatnonzero(sides == Side.TRAINED)[dropped]] = Side.LEFT_OUT
        return replace(self, sides=sides)

    def probes_of(self, sets: DataSets, catalogue: Catalogue) -> np.ndarray:
        """uint64 (F,): those that it was drawn by, for the files of one of its splits."""
        whole = dict(sets.whole.items())
        files = pa.concat_arrays([part.files[0] for part in whole.values()])
        probes = np.concatenate([self.contents[split].probes for split in whole])
        return probes[pc.index_in(catalogue.files[0], value_set=files).to_numpy()]

    @property
    def test_is_validated_on(self) -> bool:
        if not self.contents.keys() >= {"val", "test"}:
            return False
        return bool(np.setdiff1d(np.intersect1d(self.contents["val"].probes, self.contents["test"].probes), 0).size)

    def require_same_content(self, sets: DataSets) -> None:
        """Some files may have been mended or damaged since it was drawn. If most differ, they are other data."""
        for split, part in sets.whole.items():
            files, file_of_video = part.files
            chosen = np.arange(len(files)) % (len(files) // _FILES_COMPARED_ON_RESUME + 1) == 0
            before, now = self.contents[split].probes[chosen], file_probes(part.select(chosen[file_of_video]))
            comparable = (before != UNKNOWN) & (now != UNKNOWN)
            changed = files.filter(chosen).filter(comparable & (before != now))
            if len(changed) > comparable.sum() / 2:
                raise DataError(
                    f"Most files of {part.name} have other content than when the run began, such as {changed[0]}. "
                    "Put them back, or start from the run's model with model.init and another output."
                )
            if len(changed):
                logger.warning(f"going on with new content in {some_of(changed)}.")

    def save(self, path: Path) -> None:
        arrays = {"sides": self.sides}
        for split, contents in self.contents.items():
            arrays.update({f"{split}.{field}": value for field, value in contents._asdict().items()})
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)  # type: ignore[arg-type]

    @classmethod
    def load(cls, path: Path) -> Partition | None:
        """None if it is missing or damaged."""
        try:
            with np.load(path) as saved:
                splits = [name.partition(".")[0] for name in saved if name.endswith(".probes")]
                contents = {split: Contents(*(saved[f"{split}.{f}"] for f in Contents._fields)) for split in splits}
                return cls(contents, saved["sides"])
        except Exception:  # A damaged archive raises nearly anything.
            return None


def _overlaps(train: Catalogue, train_probes: np.ndarray, scored: Catalogue, scored_probes: np.ndarray) -> np.ndarray:
    """(V,) bool, true for the training clips that share any footage with a clip of `scored`."""
    (train_files, train_file_of), (scored_files, scored_file_of) = train.files, scored.files
    # Each file gets the number of the first scored file that has its path or its content.
    distinct, first, same_as = np.unique(scored_probes, return_index=True, return_inverse=True)
    scored_numbers = np.where(scored_probes == UNKNOWN, np.arange(len(scored_files)), first[same_as])
    places = np.searchsorted(distinct, train_probes).clip(max=len(distinct) - 1)
    numbers = np.where((distinct[places] == train_probes) & (train_probes != UNKNOWN), first[places], -1)
    by_path = pc.index_in(train_files, value_set=scored_files).fill_null(-1).to_numpy()
    numbers = np.where(by_path >= 0, scored_numbers[by_path], numbers)[train_file_of]

    overlaps = numbers >= 0
    if not (scored.has_segments and overlaps.any()):
        return overlaps
    spans: dict[int, list[tuple[float, float]]] = {}
    for video in range(len(scored)):
        spans.setdefault(int(scored_numbers[scored_file_of[video]]), []).append(_span(scored, video))
    for video in np.flatnonzero(overlaps).tolist():
        start, end = _span(train, video)
        overlaps[video] = any(start < last and first < end for first, last in spans[int(numbers[video])])
    return overlaps


def _span(catalogue: Catalogue, video: int) -> tuple[float, float]:
    clip = catalogue.clip(video)
    return clip.start or 0.0, clip.end_within(np.inf)


def _report_overlap(train: Catalogue, overlaps: np.ndarray) -> None:
    if not overlaps.any():
        return
    count, examples = int(overlaps.sum()), some_of(train.names().filter(overlaps), 3)
    if count > len(train) / 2:
        raise DataError(
            f"{count:,} of the {len(train):,} videos of {train.name} are also validated or tested on: {examples}. "
            "Split the data by video and not by caption, or leave that to data.holdout. To score the training "
            "clips on purpose, set data.allow_overlap=true."
        )
    logger.warning(f"not training on {count:,} video(s) that are also validated or tested on: {examples}.")


def _seem_readable(train: Catalogue, probes: np.ndarray) -> np.ndarray:
    """(F,) bool. In a large set, a few bad clips in the hold-out matter less than a second look at every file."""
    if len(probes) > _MOST_FILES_INSPECTED:
        return probes != UNKNOWN
    return (probes != UNKNOWN) & ~are_no_videos(train)


def _report_shared_groups(train: Catalogue, scored: Catalogue) -> None:
    """The user chose both sides, and a benchmark's splits may share groups by design."""
    if train.groups is None or scored.groups is None or scored.standard_size is not None:
        return
    labels = pc.unique(scored.groups.filter(pc.not_equal(scored.groups, "")))
    if len(shared := labels.filter(pc.is_in(labels, value_set=train.groups))):
        logger.warning(f"{scored.name} shares {len(shared):,} group(s) with the training set: {some_of(shared, 3)}.")


def _hold_out(
    sets: DataSets,
    train: Catalogue,
    sides: np.ndarray,
    is_there: np.ndarray,
    groups: Groups,
    order: np.ndarray,
    amount: float,
) -> None:
    """Marks the hold-out in `sides`. A group that one training set holds out is trained on in no other.

    `is_there` (F,) is false for bad files, which would only make the gallery smaller, and for generated clips.
    """
    file_of_video = train.files[1]
    set_of_caption = np.repeat(np.arange(len(sets.training)), [len(entry.train.captions) for entry in sets.training])
    available = sides == Side.TRAINED
    held = np.zeros(len(order), bool)
    may_validate = np.zeros(len(train), bool)
    for number, entry in enumerate(sets.training):
        if not sets.needs_holdout(entry):
            continue
        videos = train.video_of_caption[set_of_caption == number]
        videos = videos[available[videos]]
        if (present := is_there[file_of_video[videos]]).any():
            videos = videos[present]
        may_validate[videos] = True
        files = np.bincount(file_of_video[videos], minlength=len(groups.of_file)) > 0
        held = draw_groups(entry.train.name, groups.sizes(files), order, amount, held)
    in_held_group = held[groups.of_file[file_of_video]]
    sides[in_held_group] = np.where(may_validate[in_held_group], Side.HELD_OUT, Side.LEFT_OUT)
    if not (sides == Side.TRAINED).any():
        raise DataError(f"The hold-out leaves nothing of {train.name} to train on. Set data.val, or data.holdout=0.")
