"""The entrypoint of an uploaded job. It runs the `train.py` that was uploaded with it, wherever Ray unpacked that."""

import runpy

from tandem.system.paths import shipped

if __name__ == "__main__":
    runpy.run_path(str(shipped("train.py")), run_name="__main__")
