"""Prints messages to standard error. On a terminal, it keeps a progress bar under them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn, TimeElapsedColumn

from driver.display.stages import FractionDone, as_lines, watching
from tandem.system.messages import STAGE, STEP, printable

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
STYLES = {"error: ": "red", "WARNING: ": "yellow", "Finished.": "green"}


def show(text: str) -> None:
    console.print(printable(text), style=next((STYLES[each] for each in STYLES if text.startswith(each)), None))


@contextmanager
def stage(what: str, fraction: FractionDone | None = None) -> Iterator[None]:
    if not console.is_terminal:
        with as_lines(show, what, fraction):
            yield
        return
    with _bar() as move, watching(fraction, lambda done: move(what, done), 0.25):
        move(what, None)
        yield
    show(f"{what}: done.")


@contextmanager
def job_progress() -> Iterator[Callable[[str], None]]:
    """Yields a `show` that, on a terminal, turns the messages of stages and steps into a bar."""
    if not console.is_terminal:
        yield show
        return
    with _bar() as move:
        move("Starting the job", None)

        def show_and_move(text: str) -> None:
            if started := STAGE.fullmatch(text):
                move(started[1], int(started[2]) / 100 if started[2] else None)
                return
            show(text)
            if step := STEP.match(text):
                move("Training", int(step[1]) / int(step[2]))

        yield show_and_move


@contextmanager
def _bar() -> Iterator[Callable[[str, float | None], None]]:
    """Yields a function that sets the bar's description and fraction. A new description restarts its clock."""
    name = TextColumn("{task.description}", markup=False)
    columns = (SpinnerColumn(), name, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as progress:

        def move(what: str, done: float | None) -> None:
            if [task.description for task in progress.tasks] != [printable(what)]:
                for task in progress.task_ids:
                    progress.remove_task(task)
                progress.add_task(printable(what), total=None)
            if done is not None:
                progress.update(progress.task_ids[0], completed=done, total=1)

        yield move
