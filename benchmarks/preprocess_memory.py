"""The peak memory of `preprocess` at two sizes of data set.

python -m benchmarks.preprocess_memory ../shared/data/msrvtt400/videos/video7020.mp4
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_megabytes(*arguments: str) -> float:
    """Of the largest process of a freezeframe command."""
    process = subprocess.Popen([sys.executable, "-m", "freezeframe", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"freezeframe {arguments[0]} failed")
    return usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clip", type=Path, help="It stands for every clip, under many names.")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE")
    arguments = parser.parse_args()
    for count in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            names = [f"{number}{arguments.clip.suffix}" for number in range(count)]
            for name in names:
                Path(folder, name).symlink_to(arguments.clip.resolve())
            table = Path(folder, "captions.csv")
            table.write_text("video,caption\n" + "".join(f"{name},the clip called {name}\n" for name in names))
            command = ["preprocess", "frozen-b32", f"data.train={table}", *arguments.settings]
            print(f"{count:>6} clips: {peak_megabytes(*command, '--out', f'{folder}/store'):.0f} MB")


if __name__ == "__main__":
    main()
