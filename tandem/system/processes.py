"""Kills and waits for processes that aren't children of this one, and names this process's user."""

import getpass
import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil


def wait_for_exit(processes: Iterable[psutil.Process], seconds: float) -> set[psutil.Process]:
    """Returns the processes still alive after `seconds`. A zombie counts as ended: a container may never reap it."""

    def alive(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + seconds
    left = set(processes)
    while (left := set(filter(alive, left))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left


def kill(processes: Collection[psutil.Process]) -> set[psutil.Process]:
    """Kills the processes, and returns those that are still alive a minute later."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return wait_for_exit(processes, seconds=60)


def user_name() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return str(os.getuid())
