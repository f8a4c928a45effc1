"""Long work before a run, and how far it has come."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

FractionDone = Callable[[], float]
"""Of the work, from 0 to 1."""

LINE_SECONDS = 5


class StageReporter(Protocol):
    """Shows the user what is going on while its block runs."""

    def __call__(self, what: str, share: FractionDone | None = None) -> AbstractContextManager[object]: ...


@contextmanager
def quietly(what: str, share: FractionDone | None = None) -> Iterator[None]:
    yield


@contextmanager
def as_lines(show: Callable[[str], None], what: str, share: FractionDone | None = None) -> Iterator[None]:
    """A line at the start, and at most one for each further tenth."""
    show(f"{what}...")
    tenths = 0

    def show_if_further(done: float) -> None:
        nonlocal tenths
        if int(done * 10) > tenths:
            tenths = int(done * 10)
            show(f"{what}... {done:.0%}")

    with watching(share, show_if_further, LINE_SECONDS):
        yield


@contextmanager
def watching(share: FractionDone | None, tell: Callable[[float], None], seconds: float) -> Iterator[None]:
    ended = threading.Event()

    def watch() -> None:
        while share and not ended.wait(seconds):
            with suppress(OSError):  # A file was renamed just then.
                tell(min(share(), 0.99))

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
