"""What training on subtitles gains, where half of them say nothing about the picture, as in HowTo100M.

The subtitles are generated: every five seconds, a clip gets a caption of its own or of another clip.

python -m benchmarks.narration msrvtt400 --work DIR
"""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow.parquet as pq
import pysubs2

import freezeframe
from benchmarks.worded_footage import captions_by_clip
from freezeframe.core.clips import ClipRef
from freezeframe.media.reading import Reader

CUE_SECONDS, MOST_CUES = 5, 3
# Training sees both frames, and no reranker adds a gain of its own to that of the narration.
HEADS_ALONE = {
    **{"model.num_frames": 2, "train.frames": 2, "data.cached_frames": None, "data.captions_per_clip": 3},
    **{"model.query_scoring": False, "train.centre_heads": 0.7},
}


def narrate(msrvtt: Path, folder: Path) -> set[tuple[str, str]]:
    """Returns the file name and the text of each cue that describes its clip."""
    rng, captions = np.random.default_rng(0), captions_by_clip(msrvtt / "train.csv")
    folder.mkdir(parents=True)
    related = set()
    for clip in captions:
        video, cues = folder / Path(clip).name, []
        video.symlink_to((msrvtt / clip).resolve())
        for number in range(min(MOST_CUES, int(Reader().duration(str(video)) // CUE_SECONDS))):
            described = clip if rng.random() < 0.5 else str(rng.choice(list(captions)))
            text = f"{rng.choice(captions[described])}."
            cues.append({"start": CUE_SECONDS * number, "end": CUE_SECONDS * (number + 1), "text": text})
            related |= {(video.name, text)} if described == clip else set()
        pysubs2.load_from_whisper(cues).save(str(video.with_suffix(".srt")))
    return related


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("msrvtt", type=Path, help="A folder with train.csv and val.csv.")
    parser.add_argument("--work", type=Path, required=True, help="A new folder.")
    arguments = parser.parse_args()
    related = narrate(arguments.msrvtt, arguments.work / "videos")
    data = {"data.train": str(arguments.work / "videos"), "data.test": str(arguments.msrvtt / "val.csv")}
    for name, changes in {"all": {"data.relatedness": 0}, "filtered": {}}.items():
        output = arguments.work / name
        settings = {**data, **changes, **HEADS_ALONE, "data.holdout": 0, "output": str(output)}
        results = freezeframe.train("finetune-fast", settings)
        rows = [row for row in pq.read_table(output / "splits.parquet").to_pylist() if row["split"] == "train"]
        share = mean((Path(ClipRef.from_key(row["video"]).path).name, row["caption"]) in related for row in rows)
        before, gain = results["zero_shot"]["t2v"], results["zero_shot"]["gain"]
        scores = (f"{k} {before[k]:.1f} to {results['t2v'][k]:.1f} (p {gain[k]['p']:.2f})" for k in ("R1", "R10"))
        print(f"{name}: {len(rows)} segments, {share:.0%} of them related; {'; '.join(scores)}")


if __name__ == "__main__":
    main()
