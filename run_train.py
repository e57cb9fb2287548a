"""`freezeframe train`, for launchers that want a script: python run_train.py demo"""

import sys

from freezeframe.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
