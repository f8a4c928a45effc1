"""Messages, and a progress bar under them where there is a terminal. All of it goes to standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn, TimeRemainingColumn

from tandem.messages import STEP, printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def show(text: str) -> None:
    console.print(printable(text), style="red" if text.startswith("error: ") else None)


@contextmanager
def stage(what: str) -> Iterator[None]:
    show(f"{what}...")
    with _progress(SpinnerColumn(), TimeElapsedColumn()) as progress:
        progress.add_task("", total=None)
        yield


@contextmanager
def job_progress() -> Iterator[Callable[[str], None]]:
    """Yields a `show` that also moves the bar when a message reports a step."""
    columns = (BarColumn(), MofNCompleteColumn(), "steps", TimeElapsedColumn(), "left", TimeRemainingColumn())
    with _progress(*columns) as progress:
        task = progress.add_task("", total=None)

        def show_and_advance(text: str) -> None:
            show(text)
            if step := STEP.match(text):
                progress.update(task, completed=int(step[1]), total=int(step[2]))

        yield show_and_advance


def _progress(*columns: object) -> Progress:
    return Progress(
        *columns,  # type: ignore[arg-type]
        console=console,
        transient=True,
        refresh_per_second=4,
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
