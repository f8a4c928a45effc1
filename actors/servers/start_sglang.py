"""`python -m sglang.launch_server`, with its keys kept out of the process list, and ending when its owner does.

SGLang's interpreter runs this file by its path. That may be another venv's, so it imports nothing of Tandem's.
"""

import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path


def exit_with_owner() -> None:
    """Standard input is a pipe from the owner, and closes however the owner dies. SGLang's children follow it."""
    os.read(0, 1)
    os._exit(0)


def kill_or_exit(pid: int, number: int, kill: Callable[[int, int], None] = os.kill) -> None:
    """SGLang SIGKILLs itself when its scheduler raises. Exit status 1 tells such a crash from a kill by others."""
    if (pid, number) == (os.getpid(), signal.SIGKILL):
        os._exit(1)
    kill(pid, number)


if __name__ == "__main__":
    os.kill = kill_or_exit
    threading.Thread(target=exit_with_owner, daemon=True).start()
    if any(each.startswith("weight_delta.") for each in sys.argv):  # SGLang's processes inherit the path.
        sys.path.append(str(Path(__file__).parents[1] / "weights" / "transfer"))
    key = os.environ["TANDEM_SERVER_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
