"""The failures that Tandem explains itself. Anything else is a bug, and keeps its traceback."""

import difflib
import errno
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tandem.system.messages import printable

STOPPED = 130
"""The exit status of a run that was stopped on purpose."""


class TandemError(Exception):
    """Its message says what is wrong, where, and what to do."""

    exit_code = 1


class InputError(TandemError):
    """The user's settings, files or cluster can't work."""

    exit_code = 2


class MissingPackage(InputError):
    """The user's code imports what this machine lacks."""


class RunError(TandemError):
    """Something broke while the run was going."""


class Diverged(RunError):
    """The trainer's weights are ruined."""


class BadBatch(RunError):
    """The trainer refused a batch. If it had taken no update on it yet, its weights are still those of a whole step."""

    def __init__(self, message: str, untouched: bool = False) -> None:
        super().__init__(message)
        self.untouched = untouched


class WrongWeights(BadBatch):
    """The batch was sampled from other weights than the trainer's."""


def full_disk(error: BaseException | None) -> RunError | None:
    """The error to show instead, if this one or one of its causes says that there is no room."""
    while error and not (isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)):
        error = error.__cause__ or error.__context__
    return (
        None
        if error is None
        else RunError(
            f"The disk is full ({error}). The last checkpoint and the journal are whole. Make room, or lower "
            "checkpoint.keep and rollout.keep."
        )
    )


def reason_of(error: Exception) -> str:
    """Of a library's error, in one line."""
    return next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)[:300]


def did_you_mean(word: str, known: Iterable[str], closeness: float = 0.6) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=closeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def naming_bad_paths() -> Iterator[None]:
    """While the user's input is being read, a path that can't be used is the user's to mend."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise InputError(f"{error.filename} can't be used: {error.strerror}.") from None


@contextmanager
def as_command() -> Iterator[None]:
    """For a tool: a failure that we can explain becomes a line and an exit status."""
    try:
        with naming_bad_paths():
            yield
    except Exception as raised:
        if full_disk(raised) or "No space left on device" in str(raised):
            sys.exit("error: The disk is full. Nothing was replaced. Make room, and run the same command again.")
        if not isinstance(raised, TandemError):
            raise
        print(f"error: {printable(str(raised))}", file=sys.stderr)
        sys.exit(raised.exit_code)
