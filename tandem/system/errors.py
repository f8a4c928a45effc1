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
    """An error that is shown without a traceback. Its message says what is wrong, where, and what to do."""

    exit_code = 1


class InputError(TandemError):
    """The user's settings, files or cluster can't work."""

    exit_code = 2


class MissingPackage(InputError):
    """The user's code imports a package that this machine lacks."""


class RunError(TandemError):
    """Something broke while the run was going."""


class Diverged(RunError):
    """Training has diverged, and the trainer's weights can't be used any more."""


class BadBatch(RunError):
    """The trainer refused a batch. `untouched` means that no optimizer update had been made on it yet."""

    def __init__(self, message: str, untouched: bool = False) -> None:
        super().__init__(message)
        self.untouched = untouched


class WrongWeights(BadBatch):
    """The batch was sampled from other weights than the trainer's."""


def full_disk(error: BaseException | None) -> RunError | None:
    """Returns an error that explains a full disk, if `error` or one of its causes was raised for that."""
    while error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space, or lower checkpoint.keep and rollout.keep."
            return RunError(f"The disk is full ({error}). The last checkpoint and the journal are intact. {remedy}")
        error = error.__cause__ or error.__context__
    return None


def install_command(extra: str) -> str:
    return f"pip install 'tandem-rl[{extra}]'"


def reason_of(error: Exception) -> str:
    """Shortens a library's error to one line."""
    return next(iter(str(error.__cause__ or error).strip().splitlines()), type(error).__name__)[:300]


def summary_of(error: Exception) -> str:
    """Returns an error's first line, and its last too if the first only introduces a traceback."""
    first, *rest = str(full_disk(error) or error).strip().split("\n")
    return f"{first} {rest[-1].strip()[:300]}" if rest and first.endswith(":") else first


def did_you_mean(word: str, known: Iterable[str], closeness: float = 0.6) -> str:
    """Returns a sentence that suggests the nearest known word, or "" if none is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=closeness)
    return f" Did you mean {nearest[0]}?" if nearest else ""


@contextmanager
def naming_bad_paths() -> Iterator[None]:
    """Turns an OSError about a path into an InputError. It wraps code that reads the user's input."""
    try:
        yield
    except OSError as error:
        if error.filename is None:
            raise
        raise InputError(f"{error.filename} can't be used: {error.strerror}.") from None


@contextmanager
def as_command() -> Iterator[None]:
    """Wraps a command-line tool, so that a TandemError ends it with one line and an exit status."""
    try:
        with naming_bad_paths():
            yield
    except Exception as raised:
        if full_disk(raised):
            sys.exit("error: The disk is full. Nothing was replaced. Free some space, and run the same command again.")
        if not isinstance(raised, TandemError):
            raise
        print(f"error: {printable(str(raised))}", file=sys.stderr)
        sys.exit(raised.exit_code)
