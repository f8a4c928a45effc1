"""Runs commands, and identifies, kills and waits for processes that may not be children of this one."""

import getpass
import os
import subprocess
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

import psutil

from tandem.system.errors import InputError


def output_of(command: Sequence[str], failure: str, seconds: float, env: Mapping[str, str] | None = None) -> str:
    """Runs a command without input, and returns its output. The message of an error starts with `failure`."""
    try:
        done = subprocess.run(command, env=env, input="", capture_output=True, text=True, timeout=seconds)
    except OSError as error:
        raise InputError(f"{failure}: {error}") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{failure}: it gave no answer in {seconds:g} seconds.") from None
    if done.returncode:
        raise InputError(f"{failure}: {done.stderr.strip()[-2000:]}")
    return done.stdout.strip()


def start_time(pid: int) -> float | None:
    """Returns the seconds from boot to a process's start, which tell it from a later one with the same pid."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time(), 2)
    return None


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


def kill(processes: Collection[psutil.Process], seconds: float = 60) -> set[psutil.Process]:
    """Kills the processes, and returns those that are still alive `seconds` later."""
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return wait_for_exit(processes, seconds)


def user_name() -> str:
    with suppress(KeyError, OSError):  # A container's user may have no name.
        return getpass.getuser()
    return str(os.getuid())
