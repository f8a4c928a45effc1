"""Shows how far a converter is: a bar on a terminal, and otherwise a line for each tenth."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


def with_progress(what: str, items: Sequence[T], size: Callable[[T], int], *, show: bool = True) -> Iterator[T]:
    """Yields the items. Each counts as done when it is yielded, since the caller may stop at the last one."""
    total, done, started = max(1, sum(map(size, items))), 0, time.monotonic()
    on_terminal = sys.stderr.isatty()
    with Progress(console=Console(stderr=True), disable=not (show and on_terminal), transient=True) as bar:
        task = bar.add_task(what, total=total)
        for item in items:
            before, done = done, done + size(item)
            bar.update(task, completed=done)
            if show and not on_terminal and 10 * done // total > 10 * before // total:
                print(f"{what}: {done / total:.0%} after {time.monotonic() - started:.0f} s", file=sys.stderr)
            yield item
