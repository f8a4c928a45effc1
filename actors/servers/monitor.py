"""Looks after one server of the fleet: starts it, checks its health, and replaces it when it fails."""

import asyncio
import enum
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from actors.servers.client import RequestFailed, ServerClient, ServerError, ServerInfo, ServerUnavailable
from tandem.system.errors import RunError
from tandem.system.messages import Recovery

MAX_FAILURES = 4
"""After so many failures in a row, a server is given up: the cause is not bad luck."""
PROBE_SECONDS = 1


class ServerOwner(Protocol):
    """Whoever controls a server's process. `start` does nothing to a server that is running already."""

    async def start(self) -> ServerInfo: ...
    async def stop(self, info: ServerInfo) -> None: ...
    async def exit_code(self, info: ServerInfo) -> int | None: ...
    async def note_up(self, info: ServerInfo) -> None: ...
    async def is_loading(self, info: ServerInfo) -> bool:
        """Whether the server may have good reason to be silent: it has never been up, and its process runs."""


@dataclass(frozen=True)
class ExternalOwner:
    """The owner of a server in `rollout.urls`. We can't restart such a server, only wait for it to come back."""

    info: ServerInfo

    async def start(self) -> ServerInfo:
        return self.info

    async def stop(self, info: ServerInfo) -> None:
        await asyncio.sleep(PROBE_SECONDS)

    async def exit_code(self, info: ServerInfo) -> None:
        return None

    async def note_up(self, info: ServerInfo) -> None:
        pass

    async def is_loading(self, info: ServerInfo) -> bool:
        return True


class WeightVersion(NamedTuple):
    attempt: int
    step: int

    def __str__(self) -> str:
        return f"{self.attempt}.{self.step}"


class ServerState(enum.Enum):
    STARTING = enum.auto()
    EMPTY = enum.auto()
    """The server is up, but its weights are unknown, mixed or not checked yet."""
    UPDATING = enum.auto()
    SERVING = enum.auto()
    ASLEEP = enum.auto()
    """The server has released its GPU memory, and with it its weights."""


@dataclass(eq=False)
class FleetServer:
    index: int
    client: ServerClient
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    state: ServerState = ServerState.STARTING
    version: WeightVersion | None = None
    load: int = 0
    has_worked: bool = False
    num_pauses: int = 0
    """Each pause aborts the server's running requests."""
    failure: asyncio.Future[RunError] = field(default_factory=asyncio.Future)

    def serves(self, steps: range) -> bool:
        is_serving = self.state is ServerState.SERVING and not self.failure.done()
        return is_serving and self.version is not None and self.version.step in steps

    @property
    def in_transition(self) -> bool:
        return self.state in (ServerState.STARTING, ServerState.UPDATING)

    def fail(self, error: RunError) -> None:
        if not self.failure.done():
            self.failure.set_result(error)


@dataclass(frozen=True)
class ServerLimits:
    samples_per_server: int
    hang_seconds: float
    timeout_seconds: float


class ServerStartError(RunError):
    """A server could not start, and another try would fail in the same way."""


class ServerMonitor:
    def __init__(
        self,
        index: int,
        owner: ServerOwner,
        limits: ServerLimits,
        may_start: asyncio.Event,
        changed: Callable[[], None],
        notify: Callable[[str], None],
        first_start: bool,
    ) -> None:
        self._index, self._owner, self._limits, self._changed, self._notify = index, owner, limits, changed, notify
        self._server: FleetServer | None = None
        self._stopped = False
        self.first_start = first_start
        """Whether the job's first start is still under way. A sync waits for that, but not for a later one."""
        self.given_up: RunError | None = None
        self.task = asyncio.create_task(self._supervise(may_start))

    @property
    def server(self) -> FleetServer | None:
        return None if self._server is None or self._server.failure.done() else self._server

    @property
    def memory_is_stable(self) -> bool:
        return self._stopped or bool(self.server and not self.server.in_transition)

    async def drain(self) -> None:
        """Waits until the server has answered its requests, and stops watching it. Its owner ends it."""
        while self.server and self.server.load:
            await asyncio.sleep(PROBE_SECONDS / 10)
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _supervise(self, may_start: asyncio.Event) -> None:
        failures = 0
        try:
            while True:
                self._stopped = False
                server, problem = await self._serve()
                self._stopped = True
                self._changed()
                failures = 1 if server.has_worked else failures + 1
                if failures == MAX_FAILURES or isinstance(problem, ServerStartError):
                    break
                summary, _, log = str(problem).partition("\n")
                remedy = "Waiting for it." if isinstance(self._owner, ExternalOwner) else "Replacing it."
                show_log = server.state is ServerState.STARTING and failures == 1  # The log says why it didn't start.
                self._notify(Recovery(f"{summary} {remedy}" + f"\n{log}" * show_log))
                while not may_start.is_set():
                    await may_start.wait()
        except Exception as error:  # The owner is another process, and may raise anything.
            problem = RunError(f"Server {self._index} could not be started: {error}")
        self._stopped, self.first_start, self.given_up = True, False, problem
        self._notify(Recovery(f"Server {self._index} is given up. {str(problem).splitlines()[0]}"))
        self._changed()

    async def _serve(self) -> tuple[FleetServer, RunError]:
        """Starts a server, and returns it with its error once it has failed and been stopped."""
        info = await self._owner.start()
        client = ServerClient(info, self._limits.timeout_seconds, self._limits.hang_seconds)
        server = self._server = FleetServer(self._index, client)
        watching = asyncio.create_task(self._watch(server))
        try:
            problem = await server.failure
            self._changed()
        finally:
            watching.cancel()
            await client.close()  # This fails its running requests, which then go to another server.
        self.first_start = False
        self._changed()
        await self._owner.stop(info)
        return server, problem

    async def _watch(self, server: FleetServer) -> None:
        try:
            await self._wait_until_up(server.client)
            await server.client.leave_group()
            self.first_start, server.state = False, ServerState.EMPTY
            self._changed()
            await self._check_health(server)
        except Exception as error:  # The owner is another process, and may raise anything.
            server.fail(error if isinstance(error, RunError) else RunError(f"Server {self._index} was lost: {error}"))

    async def _wait_until_up(self, client: ServerClient) -> None:
        """Loading may take long, but a server that an earlier session saw up must answer as promptly as ever."""
        info, limit, excused_at = client.server, self._limits.hang_seconds, time.monotonic()

        async def exit_code() -> int | None:
            nonlocal excused_at
            if (code := await self._owner.exit_code(info)) is not None or await self._owner.is_loading(info):
                excused_at = time.monotonic()
            elif time.monotonic() - excused_at > limit:
                raise client.failure(f"gave no answer for {limit:g} seconds")
            return code

        await wait_for_start(client, exit_code, self._limits.timeout_seconds, self.first_start)
        await self._owner.note_up(info)

    async def _check_health(self, server: FleetServer) -> None:
        limit, last_answer, num_misses = self._limits.hang_seconds, time.monotonic(), 0
        while True:
            # A death breaks the server's requests, so one that has any is only checked for a hang.
            await asyncio.sleep(max(PROBE_SECONDS, limit / 10) if server.load else PROBE_SECONDS)
            # A paused SGLang fails /health, so one that isn't serving only has to answer.
            before = server.state is ServerState.SERVING, server.version
            try:
                await (server.client.check_health() if before[0] else server.client.ping())
                last_answer, num_misses = time.monotonic(), 0
            except ServerError as error:
                if (num_misses := num_misses + 1) == 1 and isinstance(error, RequestFailed):
                    continue
                was_paused = before[0] and before != (server.state is ServerState.SERVING, server.version)
                allowed = 2 * limit if was_paused else limit if isinstance(error, ServerUnavailable) else 0
                if time.monotonic() - last_answer > allowed:
                    raise


async def wait_for_start(
    client: ServerClient, exit_code: Callable[[], Awaitable[int | None]], seconds: float, first_start: bool = True
) -> None:
    """Returns once the server answers. Only a crash at the first start is final: a kill may not happen again."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return await client.describe()
        except ServerError:
            if (code := await exit_code()) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
                kind = ServerStartError if code > 0 and first_start else ServerError
                raise client.failure(f"{how} as it started", kind, log_lines=30) from None
            if time.monotonic() > deadline:
                what = f"is not up after {seconds:g} seconds (rollout.timeout_seconds)"
                raise client.failure(what, ServerStartError, log_lines=30) from None
        await asyncio.sleep(PROBE_SECONDS / 2)
