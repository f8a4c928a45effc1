"""Runs users' code under a guard process, which ends all that the code started once it exits or is no longer wanted."""

import ctypes
import itertools
import os
import select
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tandem.system.processes import kill

SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER = 1, 36
POLL_MILLISECONDS, POLLS_PER_SCAN = 50, 40


def become_grandchild() -> None:
    """Returns in a child, for which this process only waits. Ray kills an actor's children, and a guard has to stay."""
    if child := os.fork():
        os.closerange(0, 2)
        os.waitpid(child, 0)
        os._exit(0)


def fork_guarded(
    lifelines: Sequence[int], max_bytes: float = float("inf"), report: Callable[[str], object] = lambda _: None
) -> None:
    """Returns in a new child process. This process becomes its guard, until the far end of any lifeline is closed.

    A lifeline is a pipe or a socket, so it closes even if its owner is killed. `report` is told why the child ended.
    """
    os.setsid()  # Ray kills an actor's process group, and the guard has to outlive that.
    _prctl(SET_CHILD_SUBREAPER, 1)  # A daemon whose parent exits then becomes our child, and can't get away.
    if not (child := os.fork()):
        _prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        with suppress(OSError):  # If the node runs out of memory, the kernel kills this before any server or rank.
            Path("/proc/self/oom_score_adj").write_text("1000")
        return
    try:
        reason = _watch(psutil.Process(child), lifelines, max_bytes)
        while descendants := psutil.Process().children(recursive=True):
            kill(descendants, 0)
            os.wait()
            _reap()
        report(reason)
    finally:
        os._exit(0)


def _watch(child: psutil.Process, lifelines: Sequence[int], max_bytes: float) -> str:
    poller = select.poll()
    for each in lifelines:
        poller.register(each, getattr(select, "POLLRDHUP", 0))
    for number in itertools.count(1):
        if (status := _reap().get(child.pid)) is not None:
            return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        if poller.poll(POLL_MILLISECONDS):
            break
        if max_bytes < float("inf") and _is_over(max_bytes, child, with_descendants=number % POLLS_PER_SCAN == 0):
            return f"took more than {max_bytes / 2**30:.3g} GiB of memory"
    return "was no longer needed"


def _is_over(max_bytes: float, child: psutil.Process, *, with_descendants: bool) -> bool:
    """Listing descendants is slow, and so is counting the pages that they share only once."""
    with suppress(psutil.Error):
        processes = psutil.Process().children(recursive=True) if with_descendants else [child]
        if sum(each.memory_info().rss for each in processes) > max_bytes:
            return len(processes) == 1 or sum(each.memory_full_info().pss for each in processes) > max_bytes
    return False


def _reap() -> dict[int, int]:
    """Returns the exit status of each child that has ended."""
    ended = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
