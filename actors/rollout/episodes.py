"""Answers an episode's requests in the session. Each answer is journalled, and is given again if it is asked again."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from actors.agents.protocol import ToolRequest, TurnRequest
from tandem.run.turns import Entry, EpisodeId, Recorded
from tandem.sample import Reply


async def _keep_nothing(*_: object) -> None:
    pass


@dataclass(frozen=True)
class TurnJournal:
    """The turns of one batch. Those of an evaluation are kept only in memory."""

    earlier: dict[EpisodeId, Recorded] = field(default_factory=dict)
    """What earlier sessions recorded."""
    append: Callable[[list[Entry]], Awaitable[None]] = _keep_nothing

    async def record(self, entries: list[Entry]) -> None:
        await self.append(entries)


class EpisodeServer:
    def __init__(
        self, place: EpisodeId, journal: TurnJournal, generate: Callable[[TurnRequest], Coroutine[Any, Any, Reply]]
    ) -> None:
        self._place, self._journal, self._generate = place, journal, generate
        self._recorded, self._sampling = journal.earlier.pop(place, {}), dict[str, asyncio.Task[Reply]]()

    async def serve(self, request: TurnRequest | ToolRequest) -> Reply | str | None:
        key = request.key
        if isinstance(request, ToolRequest) and request.result is not None:
            await self._record(key, request.result)
            return None
        if key in self._recorded or isinstance(request, ToolRequest):
            return self._recorded.get(key)
        if key not in self._sampling:  # It goes on if the worker is lost, since the next one will ask for it.
            self._sampling[key] = asyncio.create_task(self._sample(request))
        return await asyncio.shield(self._sampling[key])

    def close(self) -> None:
        for task in self._sampling.values():
            task.cancel()

    async def _sample(self, request: TurnRequest) -> Reply:
        await self._record(request.key, reply := await self._generate(request))
        del self._sampling[request.key]
        return reply

    async def _record(self, key: str, value: Reply | str) -> None:
        await self._journal.record([(self._place, key, value)])
        self._recorded[key] = value
