"""What the job tells its user. It goes through the job's log, where the driver picks it out from Ray's chatter."""

import logging
import re
from pathlib import Path

PREFIX = "tandem: "
STEP = re.compile(r"step (\d+)/(\d+) ")
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

_copy = logging.Logger("tandem", logging.INFO)


def printable(text: str) -> str:
    """Spells out control characters, so that a model's or a user's text can't drive the terminal."""
    return CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def say(text: str) -> None:
    print("\n".join(PREFIX + line for line in printable(text).split("\n")), flush=True)
    _copy.info(printable(text))


def copy_to(log: Path) -> None:
    """Keeps what is said from now on, since Ray's own log of a job goes with its cluster."""
    handler = logging.FileHandler(log, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    _copy.addHandler(handler)


def count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"
