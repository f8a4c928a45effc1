"""Typed calls to Ray actors, and waiting for their results under a deadline.

A call names its method as `actor.submit(Rank.train, shard, step)`, so that mypy checks the arguments and the result.
"""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, TypeVarTuple, cast, overload

import ray

from tandem.system.errors import RunError, TandemError, full_disk

POLL_SECONDS = 0.25

A = TypeVar("A")
R = TypeVar("R")
Args = TypeVarTuple("Args")

Ref = Awaitable[R]
"""Ray's ObjectRef, with the type of its value."""
Poll = Callable[[], object]
"""A function that is called again and again during a wait. It may end the wait by raising."""


class ProcessDied(RunError):
    """The actor's process is gone, so a new one may succeed."""


class TimedOut(RunError):
    """The deadline of a wait passed."""


@dataclass(frozen=True)
class Actor(Generic[A]):
    """A handle on a Ray actor of class `A`."""

    handle: Any

    @staticmethod
    def start(options: dict[str, Any], kind: Callable[[*Args], R], *arguments: *Args) -> "Actor[R]":
        return Actor(ray.remote(kind).options(**options).remote(*arguments))

    @overload
    def submit(self, method: Callable[[A, *Args], Awaitable[R]], *arguments: *Args) -> Ref[R]: ...
    @overload
    def submit(self, method: Callable[[A, *Args], R], *arguments: *Args) -> Ref[R]: ...
    def submit(self, method: Callable[..., Any], *arguments: object) -> Any:
        return getattr(self.handle, method.__name__).remote(*arguments)

    def submit_split(self, size: int, method: Callable[[A, *Args], object], *arguments: *Args) -> list[Ref[Any]]:
        """Calls a method that returns a tuple of `size` items, each of which can then be fetched alone."""
        return getattr(self.handle, method.__name__).options(num_returns=size).remote(*arguments)


def as_argument(ref: Ref[R]) -> R:
    """Passes one call's result to another. Ray puts the value in the ref's place, without fetching it here."""
    return cast(R, ref)


def wait_all(
    calls: Sequence[Ref[R]], what: str, seconds: float, poll: Poll | None = None, who: str = "A process"
) -> list[R]:
    """Returns the calls' results. The first error is raised at once, since the other calls may be waiting for it."""
    pending, deadline = list(calls), time.monotonic() + seconds
    while pending:
        done, pending = ray.wait(pending, timeout=POLL_SECONDS)
        if done:
            _get(done, what, who)
        elif time.monotonic() > deadline:
            raise TimedOut(f"Gave up after {seconds:g} seconds of {what}.")
        elif poll:
            poll()
    return _get(calls, what, who)


def are_done(calls: Sequence[Ref[object]], seconds: float = 0) -> bool:
    return not calls or not ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[1]


def _get(calls: Sequence[Ref[R]], what: str, who: str) -> list[R]:
    try:
        return ray.get(list(calls))
    except ray.exceptions.RayError as error:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if isinstance(cause, TandemError):
            raise cause from None
        if isinstance(cause, ray.exceptions.RayError):
            raise ProcessDied(f"{who} died while {what}: {_cause_of_death(cause)}") from None
        traceback = str(error).partition("\n")[2].rstrip() or error  # Ray's first line has colours and addresses.
        raise full_disk(cause) or RunError(f"An error while {what}:\n{traceback}") from None


def _cause_of_death(error: Exception) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed it, because its node ran out of memory."
    if isinstance(error, ray.exceptions.RayActorError) and not error.actor_init_failed:  # Ray's text is only guesses.
        return "it was killed, it crashed, or its node was lost."
    return str(error).strip().splitlines()[-1]
