"""Checks the trainer, the servers and every way to sync weights on this machine. `tandem doctor --gpu` runs it."""

import argparse
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

from tandem.system.environment import GPU_ENV, LOOPBACK, python_path, torch_network, without_expandable_segments
from tandem.system.errors import as_command


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--sglang-python", help="the interpreter that has SGLang; without it, SGLang is left out")
    parser.add_argument("--sglang-options", type=json.loads, default={}, help="a JSON object")
    arguments = parser.parse_args()

    defaults = torch_network(LOOPBACK) | GPU_ENV
    os.environ.update(defaults | without_expandable_segments(os.environ) | python_path(os.environ))
    warnings.simplefilter("ignore")  # Megatron warns about each optional package.
    from actors.doctor.examine import examine

    with tempfile.TemporaryDirectory(prefix="tandem-doctor-") as scratch:
        num_failed = examine(arguments.device, Path(scratch), arguments.sglang_python, arguments.sglang_options)
    print(f"{num_failed} failed." if num_failed else "All that ran passed.")
    return int(num_failed > 0)


if __name__ == "__main__":
    with as_command():
        sys.exit(main())
