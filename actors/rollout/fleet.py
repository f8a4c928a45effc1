"""The session's servers: which of them may get a request, and replacing those that fail."""

import asyncio
import enum
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from actors.rollout.client import Reply, ServerClient, ServerError, ServerInfo
from actors.weights.link import Link
from tandem.errors import RunError
from tandem.sample import Tokens

Keeper = Callable[[ServerInfo | None], Awaitable[ServerInfo]]
"""Gives its running server, after replacing the one that is named."""

Request = Callable[[ServerClient], Awaitable[list[Reply]]]

MAX_FAILURES = 4
"""In a row, of one server's place or of one request. By then the cause is not bad luck."""
PROBE_SECONDS = 1


class Version(NamedTuple):
    attempt: int
    step: int

    def __str__(self) -> str:
        return f"{self.attempt}.{self.step}"


class NeedsWeights(RunError):
    """A server is up, but lacks the weights that the work is for."""


class State(enum.Enum):
    STARTING = enum.auto()
    EMPTY = enum.auto()
    """Its weights are unknown, mixed or not checked yet."""
    UPDATING = enum.auto()
    SERVING = enum.auto()


@dataclass(eq=False)
class Server:
    client: ServerClient
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: State = State.STARTING
    version: Version | None = None
    load: int = 0
    has_worked: bool = False
    failure: asyncio.Future[ServerError] = field(default_factory=asyncio.Future)

    def serves(self, step: int) -> bool:
        return self.state is State.SERVING and self.version is not None and self.version.step == step

    def lacks(self, step: int) -> bool:
        return self.state in (State.EMPTY, State.SERVING) and not self.serves(step)


@dataclass(frozen=True)
class Limits:
    requests_per_server: int
    hang_seconds: float
    timeout_seconds: float


class Fleet:
    def __init__(self, keepers: Sequence[Keeper], limits: Limits, tell: Callable[[str], None]) -> None:
        self._limits, self._tell = limits, tell
        self.servers: list[Server] = []
        self._awaited = set(range(len(keepers)))  # Only a first start is waited for while others could work.
        self._given_up: list[RunError] = []
        self._waiters: list[asyncio.Future[None]] = []
        self._tasks = [asyncio.create_task(self._keep(*each)) for each in enumerate(keepers)]

    async def until(self, condition: Callable[[], object]) -> None:
        """The condition is tried whenever a server changes."""
        while not condition():
            if len(self._given_up) == len(self._tasks):
                raise RunError(f"No server is left. {self._given_up[-1]}")
            changed = asyncio.get_running_loop().create_future()
            self._waiters.append(changed)
            await changed

    async def up(self) -> list[Server]:
        """Those that could take weights now. There is at least one."""

        def ready() -> list[Server]:
            return [server for server in self.servers if server.state is not State.STARTING]

        await self.until(lambda: ready() and not self._awaited and all(s.state is not State.UPDATING for s in ready()))
        return ready()

    async def generate(
        self, step: int, prompts: Sequence[Tokens], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Reply]:
        """On the least busy server that holds `step`. A request that fails is made again whole, so none comes twice."""

        def free() -> list[Server]:
            return [each for each in self.servers if each.serves(step) and each.load < self._limits.requests_per_server]

        for _ in range(MAX_FAILURES):
            await self.until(free)
            server = min(free(), key=lambda each: each.load)
            try:
                return await self._ask(server, lambda client: client.generate(prompts, seeds, max_tokens, temperature))
            except ServerError as error:
                last = error
        raise RunError(f"One request was lost with {MAX_FAILURES} servers in a row. {last}")

    async def join(self, link: Link, ids: list[str]) -> str | None:
        """Like `receive_weights`, it runs while the trainer does its side, and returns what went wrong."""
        return await self._update(ids, lambda server: server.client.join(link, ids.index(server.id) + 1, len(ids) + 1))

    async def receive_weights(self, link: Link, ids: list[str], version: Version, trusted: bool) -> str | None:
        """Unless they are trusted, the servers wait for `probe` and `admit`."""

        async def receive(server: Server) -> None:
            await server.client.receive_weights(link, str(version))
            server.version = version

        if not (problem := await self._update(ids, receive)) and trusted:
            self.admit(ids)
        return problem

    async def probe(self, ids: list[str], request: Request) -> dict[Server, Reply]:
        """Those that fail are left out."""
        replies = {}

        async def ask(server: Server) -> None:
            with suppress(ServerError):
                [replies[server]] = await self._ask(server, request)

        await asyncio.gather(*map(ask, self._named(ids)))
        return replies

    def admit(self, ids: list[str]) -> None:
        for server in self._named(ids):
            if server.version:
                self._set(server, State.SERVING)

    def distrust(self) -> None:
        for server in self.servers:
            if server.state is State.SERVING:
                self._set(server, State.EMPTY)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)

    async def _ask(self, server: Server, request: Request) -> list[Reply]:
        server.load += 1
        try:
            replies = await request(server.client)
            if other := {reply.weight_version for reply in replies} - {str(server.version)}:
                raise server.client.failure(f"sampled from weights {other.pop()}, not {server.version}")
        except ServerError as error:
            self._fail(server, error)
            raise
        finally:
            server.load -= 1
            self._changed()
        server.has_worked |= server.state is State.SERVING
        return replies

    async def _update(self, ids: list[str], action: Callable[[Server], Awaitable[None]]) -> str | None:
        servers = self._named(ids)
        problems = [] if len(servers) == len(ids) else ["A server was replaced."]

        async def update(server: Server) -> None:
            server.version = None
            self._set(server, State.UPDATING)
            try:
                if len(servers) == len(ids):
                    return await action(server)
            except RunError as error:
                problems.append(str(error))
            try:
                await server.client.leave_link()  # This also frees those that wait for it, the trainer among them.
            except RunError as error:
                self._fail(server, ServerError(str(error)))

        await asyncio.gather(*map(update, servers))
        for server in servers:
            self._set(server, State.EMPTY)
        return problems[0] if problems else None

    async def _keep(self, index: int, keeper: Keeper) -> None:
        failed, failures = None, 0
        while failures < MAX_FAILURES:
            try:
                info = await keeper(failed)
            except Exception as error:  # It comes from another process, and may be anything.
                problem = RunError(f"Server {index} could not be started: {error}")
                break
            server = Server(ServerClient(info, self._limits.timeout_seconds, self._limits.hang_seconds))
            self.servers.append(server)
            watching = asyncio.create_task(self._watch(index, server))
            try:
                problem = await server.failure
            finally:
                watching.cancel()
                await server.client.close()  # Its requests fail now, and go elsewhere.
            self._awaited.discard(index)
            self._changed()
            failed, failures = info, 1 if server.has_worked else failures + 1
            if failures < MAX_FAILURES:
                self._tell(f"{str(problem).splitlines()[0]} Replacing it.")
        self._awaited.discard(index)
        self._given_up.append(problem)
        self._tell(f"Server {index} is given up. {str(problem).splitlines()[0]}")
        self._changed()

    async def _watch(self, index: int, server: Server) -> None:
        client, limits = server.client, self._limits
        try:
            await client.get("model_info", limits.timeout_seconds)
            await client.leave_link()
            self._awaited.discard(index)
            self._set(server, State.EMPTY)
            last_answer = time.monotonic()
            while True:
                await asyncio.sleep(PROBE_SECONDS)
                # A paused SGLang fails /health, so one that isn't serving only has to answer.
                serving = server.state is State.SERVING, server.version
                try:
                    await client.get("health" if serving[0] else "model_info", limits.hang_seconds)
                    last_answer = time.monotonic()
                except ServerError:
                    was_paused = serving[0] and serving != (server.state is State.SERVING, server.version)
                    if not was_paused or time.monotonic() - last_answer > 2 * limits.hang_seconds:
                        raise
        except RunError as error:
            self._fail(server, ServerError(str(error)))

    def _fail(self, server: Server, error: ServerError) -> None:
        if not server.failure.done():
            self.servers.remove(server)
            server.failure.set_result(error)
            self._changed()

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
