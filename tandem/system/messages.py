"""What the job tells its user. It goes through the job's log, where the driver picks it out from Ray's chatter."""

import logging
import logging.handlers
import re
from pathlib import Path

PREFIX = "tandem: "
OWNED = "This job has the run."
STEP = re.compile(r"step (\d+)/(\d+) ")
STAGE = re.compile(r"((?:Attempt|Converting|Downloading|Drawing|Evaluating|Writing) .*)\.\.\.(?: (\d+)%)?")
"""What is under way, and perhaps how far it is."""
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_copy = logging.Logger("tandem", logging.INFO)
_unsaved = logging.handlers.MemoryHandler(capacity=1, flushOnClose=False)  # It holds on to all until it has a target.
_copy.addHandler(_unsaved)


def printable(text: str) -> str:
    """Spells out control characters, so that a model's or a user's text can't drive the terminal."""
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print("\n".join(PREFIX + line for line in printable(text).split("\n")), flush=True)
    _copy.info(printable(text))


def copy_to(log: Path) -> None:
    """Keeps what was and will be said, since Ray's own log of a job goes with its cluster."""
    handler = logging.FileHandler(log, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    _unsaved.setTarget(handler)


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if round(seconds) < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def how_to_resume(run_dir: str, idle_minutes: float | None) -> str:
    """For the end of a job that did not finish. Without `idle_minutes`, its servers are gone."""
    if idle_minutes is None:
        return "Nothing of the run is left on the cluster. The same command goes on with it."
    return (
        f"The servers stay up for {count(idle_minutes, 'minute')}. The same command goes on with them, and "
        f"`tandem stop {run_dir}` frees them."
    )
