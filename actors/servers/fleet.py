"""The session's servers: which of them may get a request, and which one does."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from actors.servers.client import ServerClient, ServerError
from actors.servers.monitor import MAX_FAILURES, Owner, Server, ServerLimits, ServerMonitor, State, Version
from tandem.run import trace
from tandem.sample import Reply
from tandem.system.errors import RunError

Request = Callable[[ServerClient], Awaitable[list[Reply]]]
Action = Callable[..., Awaitable[Any]]
"""A method of ServerClient."""
NOTHING = Reply(np.zeros(0, np.int32), np.zeros(0, np.float32), "abort", "")


class NeedsWeights(RunError):
    """A server is up, but lacks the weights that the work is for."""


@dataclass
class Home:
    """Keeps a group's requests on one server, whose cache has their earlier turns."""

    server: Server | None = None


class Fleet:
    def __init__(self, owners: Sequence[Owner], limits: ServerLimits, tell: Callable[[str], None]) -> None:
        self._limits = limits
        self._waiters: list[asyncio.Future[None]] = []
        self._queues: dict[int | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._busy_seconds, self._busy_since = 0.0, dict[Server, float]()
        self._its_turn = asyncio.Event()
        self._its_turn.set()
        self._places = [ServerMonitor(*each, limits, self._its_turn, self._changed, tell) for each in enumerate(owners)]

    @property
    def servers(self) -> list[Server]:
        return [server for place in self._places if (server := place.server)]

    @property
    def busy_seconds(self) -> float:
        """For how long a server has had a request, on average."""
        now = time.monotonic()
        return (self._busy_seconds + sum(now - since for since in self._busy_since.values())) / len(self._places)

    def lacks(self, steps: range) -> bool:
        """Weights have to be sent before all have those of one of these steps."""
        return not self._its_turn.is_set() or any(server.lacks(steps) for server in self.servers)

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is tried whenever a server changes."""
        while True:
            if all(place.given_up for place in self._places):
                raise RunError(f"No server is left. {self._places[0].given_up}")
            if condition():
                return
            changed = asyncio.get_running_loop().create_future()
            self._waiters.append(changed)
            await changed

    async def up(self) -> list[Server]:
        """Those that could take weights now. There is at least one."""

        def ready() -> list[Server]:
            waiting = any(place.awaited for place in self._places)
            if waiting or any(server.state is State.UPDATING for server in self.servers):
                return []
            return [server for server in self.servers if server.state is not State.STARTING]

        self._its_turn.set()
        await self.until(ready)
        return ready()

    async def sleep(self) -> None:
        """Returns when no server holds memory. Until `up`, none that has died is started again."""
        self._its_turn.clear()
        while True:
            await self.until(lambda: all(place.settled for place in self._places))
            if not (awake := [server for server in self.servers if server.state is not State.ASLEEP]):
                return
            await asyncio.gather(*map(self._put_to_sleep, awake))

    async def generate(self, steps: range, request: Request, size: int, home: Home) -> list[Reply]:
        """On the least busy server with the weights of one of `steps`. A request that fails is made again whole."""

        def free() -> list[Server]:
            serving = [each for each in self.servers if each.serves(steps)]
            serving = [each for each in serving if each is home.server] or serving
            return [each for each in serving if each.load < self._limits.samples_per_server]

        for _ in range(MAX_FAILURES):
            # Only the first of a queue looks, or each finished request would wake all that wait.
            async with self._queues[home.server.index if home.server else None]:
                await self.until(free)
            home.server = min(free(), key=lambda each: (each.load + size) / each.client.size)
            try:
                return await self._ask(home.server, request, size)
            except ServerError as error:
                last = error
        raise RunError(f"One request was lost with {MAX_FAILURES} servers in a row. {last}")

    async def update(self, action: Action, arguments: Mapping[str, tuple[Any, ...]]) -> list[Any] | str:
        """One stage of a sync, on the servers whose ids have arguments. Returns their results, or what went wrong."""
        servers = self._named(list(arguments))
        problems = [] if len(servers) == len(arguments) else ["A server was replaced."]

        async def update(server: Server) -> Any:
            server.version, server.num_pauses = None, server.num_pauses + 1
            self._set(server, State.UPDATING)
            try:
                if len(servers) == len(arguments):
                    return await action(server.client, *arguments[server.id])
            except RunError as error:
                problems.append(str(error))
            try:
                await server.client.leave_link()  # This also frees those that wait for it, the trainer among them.
            except RunError as error:
                server.fail(error)

        results = await asyncio.gather(*map(update, servers))
        for server in servers:
            self._set(server, State.EMPTY)
        return problems[0] if problems else results

    async def probe(self, ids: list[str], version: Version, request: Request) -> dict[Server, Reply]:
        """Of servers that were sent `version` and don't serve yet. Those that fail are left out."""
        replies = {}

        async def ask(server: Server) -> None:
            server.version = version
            with suppress(ServerError):
                [replies[server]] = await self._ask(server, request)

        await asyncio.gather(*map(ask, self._named(ids)))
        return replies

    def admit(self, ids: list[str], version: Version) -> None:
        for server in self._named(ids):
            server.version = version
            self._set(server, State.SERVING)

    def distrust(self) -> None:
        for server in self.servers:
            if server.state is State.SERVING:
                self._set(server, State.EMPTY)

    async def close(self) -> None:
        for place in self._places:
            place.task.cancel()
        await asyncio.wait([place.task for place in self._places])

    async def _ask(self, server: Server, request: Request, size: int = 1) -> list[Reply]:
        version, num_pauses = str(server.version), server.num_pauses
        server.load += size
        self._busy_since.setdefault(server, time.monotonic())
        try:
            with trace.span(f"server {server.index}", samples=size, weights=version):
                replies = await request(server.client)
            if server.num_pauses != num_pauses:  # One that crossed the pause ran on weights that nobody had checked.
                return [reply if reply.weight_version == version else NOTHING for reply in replies]
            if not any(len(reply.tokens) for reply in replies):
                raise server.client.failure("aborted a request before its first token")
            if other := {reply.weight_version for reply in replies} - {version}:
                raise server.client.failure(f"sampled from weights {other.pop()}, not {version}")
        except ServerError as error:
            server.fail(error)
            raise
        finally:
            server.load -= size
            if not server.load:
                self._busy_seconds += time.monotonic() - self._busy_since.pop(server)
            self._changed()
        server.has_worked |= server.state is State.SERVING
        return replies

    async def _put_to_sleep(self, server: Server) -> None:
        server.version = None
        self._set(server, State.UPDATING)
        try:
            await server.client.sleep()
        except RunError as error:
            server.fail(error)
        self._set(server, State.ASLEEP)

    def _named(self, ids: list[str]) -> list[Server]:
        return [server for server in self.servers if server.id in ids]

    def _set(self, server: Server, state: State) -> None:
        server.state = state
        self._changed()

    def _changed(self) -> None:
        waiters, self._waiters = self._waiters, []
        for changed in waiters:
            if not changed.done():
                changed.set_result(None)
