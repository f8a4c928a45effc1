"""The failures that Tandem explains itself. Anything else is a bug, and keeps its traceback."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class TandemError(Exception):
    """Its message says what is wrong, where, and what to do."""

    exit_code = 1


class InputError(TandemError):
    """The user's settings, files or cluster can't work."""

    exit_code = 2


class RunError(TandemError):
    """Something broke while the run was going."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing if no known word is close."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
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
