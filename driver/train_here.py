"""Runs the `train.py` of this installation, for a cluster on which Tandem lies elsewhere than on the driver."""

import runpy

from tandem.paths import shipped

if __name__ == "__main__":
    runpy.run_path(str(shipped("train.py")), run_name="__main__")
