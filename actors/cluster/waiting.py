"""Waiting for actors, under a deadline, with their failures sorted by what can be done about them."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ray

from tandem.system.errors import RunError, TandemError, full_disk

LOOK_SECONDS = 0.25

Meanwhile = Callable[[], object]
"""Is called again and again during a wait, and may end it by raising."""


class Died(RunError):
    """The process is gone. Another may do better."""


class Late(RunError):
    """The deadline passed."""


def results(calls: Sequence[ray.ObjectRef], what: str, seconds: float, meanwhile: Meanwhile | None = None) -> list[Any]:
    """Raises the first error at once, since the other calls may be waiting for the one that failed."""
    pending, deadline = list(calls), time.monotonic() + seconds
    while pending:
        done, pending = ray.wait(pending, timeout=LOOK_SECONDS)
        if done:
            _get(done, what)
        elif time.monotonic() > deadline:
            raise Late(f"Gave up after {seconds:g} seconds of {what}.")
        elif meanwhile:
            meanwhile()
    return _get(list(calls), what)


def are_done(calls: Sequence[ray.ObjectRef], seconds: float = 0) -> bool:
    return not calls or not ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[1]


def _get(calls: list[ray.ObjectRef], what: str) -> list[Any]:
    try:
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TandemError):
            raise error.cause from None
        if not isinstance(error.cause, ray.exceptions.RayError):
            raise full_disk(error.cause) or RunError(f"An error while {what}:\n{_traceback(error)}") from None
        raise Died(f"A process died while {what}: {_reason(error.cause)}") from None
    except ray.exceptions.RayError as error:
        raise Died(f"A process died while {what}: {_reason(error)}") from None


def _traceback(error: Exception) -> str:
    """Without Ray's first line, which has colours and addresses."""
    return str(error).partition("\n")[2].rstrip() or str(error)


def _reason(error: BaseException) -> str:
    """Ray's own text is a page of guesses, and is shown only where it knows more than that the process is gone."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed it, because its node ran out of memory."
    return "it was killed, or it crashed." if "SYSTEM_ERROR" in str(error) else str(error).strip().splitlines()[-1]
