"""Samples responses to their end. Those that a weight sync interrupts are continued, so no token is sampled twice."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from actors.rollout.episodes import TurnJournal
from actors.servers.client import Sampling, ServerClient
from actors.servers.fleet import Fleet
from actors.servers.router import Affinity
from tandem.run.turns import Entry, EpisodeId
from tandem.sample import Reply, Tokens

T = TypeVar("T")
NOTHING_YET = Reply.empty("abort")


@dataclass(eq=False)
class Continuation:
    """A context for a server to continue, with what has been sampled so far."""

    prompt: Tokens
    seed: int
    place: EpisodeId = (0, 0)
    reply: Reply = NOTHING_YET

    @property
    def size(self) -> int:
        return len(self.reply.tokens)

    @property
    def key(self) -> str:
        """The name of its next part in the journal."""
        return f"after {len(self.prompt) + self.size} tokens"


@dataclass(frozen=True)
class Generator:
    fleet: Fleet
    steps: range
    sampling: Sampling
    text_of: Callable[[Sequence[int]], str]
    affinity: Affinity = field(default_factory=Affinity)
    turns: TurnJournal = field(default_factory=TurnJournal)
    """What has come back by an interruption is journalled here, so a new session goes on from the last sync."""

    async def complete(self, wanted: list[Continuation]) -> list[Reply]:
        for each in wanted:
            recorded = self.turns.earlier.get(each.place, {})
            while each.reply.finish_reason == "abort" and isinstance(part := recorded.pop(each.key, None), Reply):
                self._extend(each, part)
        await self._continue(wanted)
        return [each.reply for each in wanted]

    async def _continue(self, wanted: list[Continuation]) -> None:
        """One request carries all that are unfinished, unless they want routes from different tokens on."""
        by_num_fed = defaultdict(list)
        for each in wanted:
            if each.reply.finish_reason == "abort":
                has_routes = self.sampling.with_routes and each.size
                by_num_fed[len(each.prompt) + each.size - 1 if has_routes else self.sampling.num_fed].append(each)
        await gather(self._ask(together, num_fed) for num_fed, together in by_num_fed.items())

    async def _ask(self, wanted: list[Continuation], num_fed: int) -> None:
        sampling, seeds = replace(self.sampling, num_fed=num_fed), [each.seed for each in wanted]
        contexts = [np.concatenate([each.prompt, each.reply.tokens]) if each.size else each.prompt for each in wanted]
        limits, parts = [sampling.max_tokens - each.size for each in wanted], [NOTHING_YET]

        def request(client: ServerClient) -> Awaitable[list[Reply]]:
            return client.generate(contexts, seeds, sampling, limits)

        while not any(len(part.tokens) for part in parts):  # It was still in the server's queue.
            parts = await self.fleet.generate(self.steps, request, len(wanted), self.affinity)
        new = [(each, part) for each, part in zip(wanted, parts, strict=True) if len(part.tokens)]
        entries: list[Entry] = [(each.place, each.key, part) for each, part in new]
        for each, part in new:
            self._extend(each, part)
        if any(each.reply.finish_reason == "abort" for each in wanted):
            await gather([self.turns.record(entries), self._continue(wanted)])

    def _extend(self, begun: Continuation, part: Reply) -> None:
        reply = begun.reply.continued(part)
        if begun.size and self.sampling.stop:  # No server sees a stop string that spans two parts.
            reply = reply.until(lambda tokens: any(each in self.text_of(tokens) for each in self.sampling.stop))
        if reply.finish_reason == "abort" and len(reply.tokens) == self.sampling.max_tokens:
            reply = replace(reply, finish_reason="length")
        begun.reply, begun.seed = reply, begun.seed and begun.seed ^ len(part.tokens)


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like asyncio.gather, but the first error cancels the other coroutines."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]
