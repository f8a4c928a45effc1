"""Runs the `train.py` that came with this package, wherever on a cluster that was unpacked."""

import runpy

from tandem.system.paths import shipped

if __name__ == "__main__":
    runpy.run_path(str(shipped("train.py")), run_name="__main__")
