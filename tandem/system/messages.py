"""The job's messages to its user. A prefix lets the driver tell them from Ray's output in the job's log."""

import logging
import logging.handlers
import re
from pathlib import Path

PREFIX = "tandem: "
STARTED = "The job has started."
"""The job says this once it owns the run's folder."""
STEP = re.compile(r"step (\d+)/(\d+) ")
STAGE = re.compile(r"([A-Z][a-z]+ .*[^.])\.\.\.(?: (\d+)%)?")
"""A sentence that ends in `...`, perhaps with a percentage, announces a stage. A terminal shows it as a bar."""
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_copy = logging.Logger("tandem", logging.INFO)
_unsaved = logging.handlers.MemoryHandler(capacity=1, flushOnClose=False)  # It buffers until `copy_to` is called.
_copy.addHandler(_unsaved)


class Recovery(str):
    """A message about a fault that the run gets past by itself. It is counted, and sent to `run.webhook`."""


def printable(text: str) -> str:
    """Escapes control characters, so that a model's or a user's text can't drive the terminal."""
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print("\n".join(PREFIX + line for line in printable(text).split("\n")), flush=True)
    _copy.info(printable(text))


def copy_to(log: Path) -> None:
    """Writes all past and future messages to `log` too, since Ray's log of a job is lost with the cluster."""
    handler = logging.FileHandler(log, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    _unsaved.setTarget(handler)


def count(number: float, noun: str) -> str:
    return f"{number:,g} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if round(seconds) < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def how_to_resume(run_dir: str, idle_minutes: float | None) -> str:
    """Tells the user how to continue an unfinished run. `idle_minutes` is None if its servers have been freed."""
    if idle_minutes is None:
        return "Nothing of the run is left on the cluster. Run the same command to resume it."
    return (
        f"The servers stay up for {count(idle_minutes, 'minute')}. The same command resumes with them, and "
        f"`tandem stop {run_dir}` frees them."
    )
