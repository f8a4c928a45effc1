"""`@journalled` keeps a tool from running twice when its episode is run again after a crash."""

import inspect
import json
from asyncio import wrap_future
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from functools import wraps
from pathlib import PurePath
from typing import Any, Protocol, TypeVar, cast

from pydantic import BaseModel

F = TypeVar("F", bound=Callable[..., Any])


class ToolJournal(Protocol):
    """An episode's tool results, as JSON."""

    def key_of(self, *parts: bytes) -> str:
        """Names a call by its contents, and by how often the episode has made the same one before."""

    def recall(self, key: str) -> Future[str | None]: ...
    def record(self, key: str, result: str) -> Future[None]: ...


current_journal: ContextVar[ToolJournal | None] = ContextVar("current_journal", default=None)


def journalled(tool: F) -> F:
    """Wraps a plain or async function whose result is JSON. Outside an episode, it just calls the function."""

    def key_in(journal: ToolJournal, arguments: object, options: object) -> str:
        # An argument that is no JSON, such as a client or `self`, counts by its type.
        call = json.dumps([tool.__qualname__, arguments, options], default=_contents_or_type, sort_keys=True)
        return journal.key_of(call.encode())

    def as_json(result: object) -> str:
        try:
            return json.dumps(result)
        except TypeError as error:
            raise TypeError(f"{tool.__qualname__} is @journalled, so its result has to be JSON: {error}") from None

    @wraps(tool)
    def call(*arguments: Any, **options: Any) -> Any:
        if not (journal := current_journal.get()):
            return tool(*arguments, **options)
        if (result := journal.recall(key := key_in(journal, arguments, options)).result()) is None:
            journal.record(key, result := as_json(tool(*arguments, **options))).result()
        return json.loads(result)

    @wraps(tool)
    async def call_async(*arguments: Any, **options: Any) -> Any:
        if not (journal := current_journal.get()):
            return await tool(*arguments, **options)
        if (result := await wrap_future(journal.recall(key := key_in(journal, arguments, options)))) is None:
            await wrap_future(journal.record(key, result := as_json(await tool(*arguments, **options))))
        return json.loads(result)

    return cast(F, call_async if inspect.iscoroutinefunction(tool) else call)


def _contents_or_type(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    return str(value) if isinstance(value, PurePath | bytes) else type(value).__qualname__
