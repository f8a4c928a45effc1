"""Shows a log file that may still be growing, or may not exist yet."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

POLL_SECONDS = 0.25


def tail_lines(log: Path, offset: int, more_to_come: Callable[[], bool], show: Callable[[str], None]) -> int:
    """Returns the offset at which it has stopped."""
    while True:
        growing = more_to_come()
        with suppress(FileNotFoundError), log.open("rb") as file:  # On NFS, only opening it again shows more.
            file.seek(offset)
            for line in file:
                if line.endswith(b"\n") or not growing:
                    offset += len(line)
                    show(line.decode(errors="replace").removesuffix("\n"))
        if not growing:
            return offset
        time.sleep(POLL_SECONDS)
