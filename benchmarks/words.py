"""Whether fused search finds what is said and written, and what that costs visual queries. It needs `piper-tts`.

python -m benchmarks.words google/siglip2-base-patch16-224 msrvtt400 --work DIR --split train --sweep
python -m benchmarks.words google/siglip2-base-patch16-224 msrvtt400 --work DIR --split val
"""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Iterator, Sequence

import freezeframe
from benchmarks.worded_footage import Answer, generate
from freezeframe.search.index import Hit, Index, SearchOptions
from freezeframe.search.manifest import SIGNALS
from freezeframe.search.ranking import Query
from freezeframe.search.words.fusion import Fusion

TOLERANCE_SECONDS = 2.0
INDEXING = {"index.signals": list(SIGNALS), "model.num_frames": 2, "eval.precision": "fast"}
SWEEP = [Fusion(*values) for values in product((0.4, 0.5, 0.6, 0.7), (6, 8, 10))]


class _EmbeddingOnce(Index):
    """It is asked the same queries each time."""

    _queries: Sequence[Query] = ()

    def _by_picture(self, texts: list[str]) -> Iterator[Query]:
        self._queries = self._queries or list(super()._by_picture(texts))
        return iter(self._queries)


def is_right(hit: Hit, answer: Answer) -> bool:
    if Path(hit["path"]).name != answer.video:
        return False
    if answer.kind == "vision":
        return answer.start <= hit["best"] <= answer.end
    return abs(hit["start"] - answer.start) <= TOLERANCE_SECONDS


def recalls(index: Index, answers: Sequence[Answer], signals: str | None = None) -> str:
    """R@1 of the visual queries, of the others, and of those by signal and by form."""
    by_query: dict[str, list[Answer]] = defaultdict(list)
    for answer in answers:
        by_query[answer.query].append(answer)
    groups: dict[str, list[bool]] = defaultdict(list)
    for own, hits in zip(by_query.values(), index.search_many(by_query, 1, signals=signals)):
        kind, form = own[0][:2]
        names = [f"visual, {form}"] if kind == "vision" else ["words", form, *([kind] if len(own) == 1 else [])]
        for name in names:
            groups[name].append(any(is_right(hit, answer) for hit in hits for answer in own))
    return "; ".join(f"{name} {100 * mean(own):.1f} (n={len(own)})" for name, own in groups.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("msrvtt", type=Path, help="A folder with train.csv and val.csv.")
    parser.add_argument("--work", type=Path, required=True, help="The videos and their indexes are kept here.")
    parser.add_argument("--split", choices=["train", "val"], default="val")
    parser.add_argument("--sweep", action="store_true", help="Try other fusions than the shipped one.")
    arguments = parser.parse_args()
    if arguments.sweep and arguments.split != "train":
        parser.error("the fusion is chosen on train, and only judged on val.")
    folder = arguments.work / arguments.split
    record = folder / "answers.json"
    if not record.exists():
        record.write_text(json.dumps(generate(arguments.split, arguments.msrvtt, folder / "videos")))
    answers = [Answer(*values) for values in json.loads(record.read_text())]
    freezeframe.make_index(arguments.model, folder / "videos", folder / "index", INDEXING)
    index = _EmbeddingOnce(folder / "index", SearchOptions(None, None, False, "none", None, False, "auto"))
    print(f"vision alone: {recalls(index, answers, 'vision')}")
    for index.words.fusion in SWEEP if arguments.sweep else [Fusion()]:
        print(f"{index.words.fusion}: {recalls(index, answers)}")


if __name__ == "__main__":
    main()
