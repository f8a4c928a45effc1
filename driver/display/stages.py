"""Reports the progress of slow stages before a run, such as a download or a conversion."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

FractionDone = Callable[[], float]
"""Returns how much of the work is done, from 0 to 1."""
StageReporter = Callable[..., AbstractContextManager[object]]
"""Takes a description and an optional FractionDone, and shows them while its block runs."""
LINE_SECONDS = 5


@contextmanager
def as_lines(show: Callable[[str], None], what: str, fraction: FractionDone | None = None) -> Iterator[None]:
    """Shows a line at the start, and at most one for each further tenth of the work."""
    show(f"{what}...")
    tenths = 0

    def show_if_further(done: float) -> None:
        nonlocal tenths
        if int(done * 10) > tenths:
            tenths = int(done * 10)
            show(f"{what}... {done:.0%}")

    with watching(fraction, show_if_further, LINE_SECONDS):
        yield


@contextmanager
def watching(fraction: FractionDone | None, report: Callable[[float], None], seconds: float) -> Iterator[None]:
    """Calls `report` with the fraction done every so many seconds, while the block runs."""
    ended = threading.Event()

    def watch() -> None:
        while fraction and not ended.wait(seconds):
            with suppress(OSError):  # A file may be renamed while it is measured.
                report(min(fraction(), 0.99))

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
