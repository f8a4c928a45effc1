"""The peak memory of a command's processes and the Ray head's, together."""

from collections.abc import Callable
from contextlib import suppress

import psutil

from driver.cluster import head


class PeakMemory:
    def __init__(self) -> None:
        self.gib, self._most_resident = 0.0, 0

    def look(self, command: psutil.Process) -> None:
        ours = head.recorded()
        processes = family([command, ours.process() if ours else None])
        # PSS counts a shared library once. It is slow to read, so RSS says when there may be a new peak.
        if (resident := total(processes, lambda each: each.memory_info().rss)) > 1.005 * self._most_resident:
            self._most_resident = resident
            self.gib = max(self.gib, total(processes, lambda each: each.memory_full_info().pss) / 2**30)


def family(roots: list[psutil.Process | None]) -> set[psutil.Process]:
    processes = set()
    for root in filter(None, roots):
        with suppress(psutil.Error):
            processes |= {root, *root.children(recursive=True)}
    return processes


def total(processes: set[psutil.Process], size: Callable[[psutil.Process], int]) -> int:
    num_bytes = 0
    for process in processes:
        with suppress(psutil.Error):
            num_bytes += size(process)
    return num_bytes
