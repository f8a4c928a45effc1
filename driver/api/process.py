"""Calls `execute` in a process of its own, since it takes over the signals, the event loop and the environment.

The arguments go through standard input, because they may hold a secret.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

from driver.launchers.base import Show
from driver.settings import dotenv_file
from tandem.system.environment import python_path
from tandem.system.errors import STOPPED, InputError, RunError, as_command

ERROR = "error: "


def print_line(text: str) -> None:
    print(text, flush=True)


def execute_elsewhere(arguments: Sequence[str], show: Show, **options: Any) -> str:
    """Shows the messages and returns the standard output. A failure's message is raised."""
    command, env, error = [sys.executable, "-P", "-m", __name__], os.environ | python_path(os.environ), list[str]()
    env.pop("FORCE_COLOR", None)  # Jupyter sets it, and the process would then draw its progress bars into the pipe.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
        pickle.dump((list(arguments), options), given)
        given.seek(0)
        with subprocess.Popen(command, stdin=given, stdout=output, stderr=subprocess.PIPE, env=env) as child:
            for line in (each.decode(errors="replace").rstrip("\n") for each in cast(IO[bytes], child.stderr)):
                (error.append if error or line.startswith(ERROR) else show)(line)
        if child.returncode:
            problem = "\n".join(error).removeprefix(ERROR) or f"The command ended with status {child.returncode}."
            raise (InputError if child.returncode == InputError.exit_code else RunError)(problem)
        output.seek(0)
        return output.read().decode()


if __name__ == "__main__":
    from driver.execute import execute

    with as_command(), suppress(KeyboardInterrupt):
        dotenv_file.load()
        words, options = pickle.load(sys.stdin.buffer)
        sys.exit(execute(words, **options))
    sys.exit(STOPPED)
