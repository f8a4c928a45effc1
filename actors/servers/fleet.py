"""The session's servers: routes each request to one that holds the right weights, and tracks their states."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from actors.servers.client import RequestFailed, ServerClient, ServerError
from actors.servers.monitor import FleetServer, ServerLimits, ServerMonitor, ServerOwner, ServerState, WeightVersion
from actors.servers.router import Affinity, RequestRouter
from actors.weights.transfer.protocol import SyncInterrupted
from tandem.run import trace
from tandem.sample import Reply
from tandem.system.errors import RunError

MAX_TRIES = 4
"""A request that fails so many times in a row is probably at fault itself."""
READMIT_SECONDS = 2
Request = Callable[[ServerClient], Awaitable[list[Reply]]]


class NeedsWeights(RunError):
    """A server is up, but lacks the weights that the work is for."""


class Fleet:
    def __init__(
        self,
        owners: Mapping[int, ServerOwner],
        limits: ServerLimits,
        notify: Callable[[str], None],
        *,
        first_start: bool = True,
    ) -> None:
        """With `first_start`, the first sync waits for all the servers. Otherwise each gets weights once it is up."""
        self._limits, self._notify = limits, notify
        self._change = asyncio.Event()
        self._router = RequestRouter(self._serving, limits.samples_per_server)
        self._serving_by_steps: dict[range, list[FleetServer]] = {}
        self._busy_seconds, self._busy_since = 0.0, dict[FleetServer, float]()
        self._num_requests = Counter[FleetServer]()
        self._may_use_gpus = asyncio.Event()
        self._may_use_gpus.set()
        self._monitors = {index: self._monitor(index, owner, first_start) for index, owner in owners.items()}

    @property
    def servers(self) -> list[FleetServer]:
        return [server for monitor in self._monitors.values() if (server := monitor.server)]

    async def resize(self, owners: Mapping[int, ServerOwner]) -> None:
        """Adds the servers that are new. Those that are left out get no more requests, and it waits for their last."""
        leaving = [self._monitors.pop(index) for index in self._monitors.keys() - owners.keys()]
        self._monitors |= {n: self._monitor(n, owner, False) for n, owner in owners.items() if n not in self._monitors}
        self._changed()
        await asyncio.gather(*(monitor.drain() for monitor in leaving))

    async def busy_seconds(self) -> float:
        """Returns for how long the average server has had a request so far."""
        now = time.monotonic()
        return self._busy_seconds + sum(now - since for since in self._busy_since.values()) / len(self._monitors)

    def needs_weights(self, steps: range) -> bool:
        """Whether a sync is needed before every server holds the weights of one of these steps."""
        outdated = any(not (server.in_transition or server.serves(steps)) for server in self.servers)
        return outdated or not self._may_use_gpus.is_set()

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition, which is tested whenever a server changes. Raises if all servers are given up."""
        while True:
            self._require_a_server()
            if condition():
                return
            await self._change.wait()

    async def up(self) -> list[FleetServer]:
        """Waits until at least one server can take weights, and returns all that can."""

        def ready() -> list[FleetServer]:
            waiting = any(monitor.first_start for monitor in self._monitors.values())
            if waiting or any(server.state is ServerState.UPDATING for server in self.servers):
                return []
            return [server for server in self.servers if server.state is not ServerState.STARTING]

        self._may_use_gpus.set()
        await self.until(ready)
        return ready()

    async def sleep(self) -> None:
        """Makes all servers release their GPU memory. A dead one is not replaced until `up` is called."""
        self._may_use_gpus.clear()
        while True:
            await self.until(lambda: all(monitor.memory_is_stable for monitor in self._monitors.values()))
            if not (awake := [server for server in self.servers if server.state is not ServerState.ASLEEP]):
                return
            await asyncio.gather(*map(self._put_to_sleep, awake))

    async def generate(self, steps: range, request: Request, size: int, affinity: Affinity) -> list[Reply]:
        """Sends a request to the least busy server with the weights of one of `steps`. A failed one is sent again."""
        tried = set[FleetServer]()
        for _ in range(MAX_TRIES):
            tried.add(server := await self._router.acquire(steps, size, affinity, tried))
            try:
                return await self._ask(server, request, size)
            except ServerError as error:
                last = error
            finally:
                self._router.release(server, size)
        raise RunError(f"One request failed {MAX_TRIES} times in a row. {last}")

    async def update(self, action: Callable[..., Awaitable[Any]], arguments: Mapping[str, Sequence[Any]]) -> list[Any]:
        """Runs one stage of a weight sync: a ServerClient method, on each server whose id has arguments."""
        servers = self._with_ids(list(arguments))
        problems = [] if len(servers) == len(arguments) else ["A server was replaced."]

        async def update(server: FleetServer) -> Any:
            server.version, server.num_pauses = None, server.num_pauses + 1
            self._set(server, ServerState.UPDATING)
            try:
                if len(servers) == len(arguments):
                    return await action(server.client, *arguments[server.id])
            except RunError as error:
                problems.append(str(error))
            try:
                await server.client.leave_group()  # This releases the trainer, if it is waiting for this server.
            except RunError as error:
                server.fail(error)

        results = await asyncio.gather(*map(update, servers))
        for server in servers:
            self._set(server, ServerState.EMPTY)
        if problems:
            raise SyncInterrupted(problems[0])
        return results

    async def probe(self, ids: list[str], version: WeightVersion, request: Request) -> dict[FleetServer, Reply]:
        """Sends a request to servers that got `version` but don't serve yet. Those that fail are left out."""
        replies = {}

        async def ask(server: FleetServer) -> None:
            server.version = version
            with suppress(ServerError):
                [replies[server]] = await self._ask(server, request)

        await asyncio.gather(*map(ask, self._with_ids(ids)))
        return replies

    async def admit(self, ids: list[str], version: WeightVersion) -> None:
        """Lets these servers take requests, now that their weights are verified."""
        for server in self._with_ids(ids):
            server.version = version
            self._set(server, ServerState.SERVING)

    async def readmit(self, versions: Mapping[str, WeightVersion]) -> None:
        """Admits the servers that still hold what an earlier session admitted them with, by their URLs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(READMIT_SECONDS):
                await self.until(lambda: sum(not each.in_transition for each in self.servers) == len(self._monitors))

        async def check(server: FleetServer, version: WeightVersion) -> None:
            with suppress(RunError, TimeoutError):
                if await asyncio.wait_for(server.client.weight_version(), READMIT_SECONDS) == str(version):
                    await self.admit([server.id], version)

        known = {each: versions.get(each.client.server.url) for each in self.servers if not each.in_transition}
        await asyncio.gather(*(check(server, version) for server, version in known.items() if version))

    def invalidate_weights(self) -> None:
        for server in self.servers:
            if server.state is ServerState.SERVING:
                self._set(server, ServerState.EMPTY)

    async def close(self) -> None:
        for monitor in self._monitors.values():
            monitor.task.cancel()
        await asyncio.wait([monitor.task for monitor in self._monitors.values()])

    def _monitor(self, index: int, owner: ServerOwner, first_start: bool) -> ServerMonitor:
        return ServerMonitor(index, owner, self._limits, self._may_use_gpus, self._changed, self._notify, first_start)

    def _require_a_server(self) -> None:
        if all(monitor.given_up for monitor in self._monitors.values()):
            raise RunError(f"No server is left. {self._monitors[min(self._monitors)].given_up}")

    def _serving(self, steps: range) -> list[FleetServer]:
        self._require_a_server()
        if steps not in self._serving_by_steps:
            self._serving_by_steps[steps] = [server for server in self.servers if server.serves(steps)]
        return self._serving_by_steps[steps]

    async def _ask(self, server: FleetServer, request: Request, size: int = 1) -> list[Reply]:
        version, num_pauses = str(server.version), server.num_pauses
        self._num_requests[server] += 1
        self._busy_since.setdefault(server, time.monotonic())
        try:
            with trace.span(f"server {server.index}", samples=size, weights=version):
                replies = await request(server.client)
            if server.num_pauses != num_pauses:  # A request that crossed the pause ran on unverified weights.
                return [reply if reply.weight_version == version else Reply.empty("abort") for reply in replies]
            if not any(len(reply.tokens) for reply in replies):
                raise server.client.failure("aborted a request before its first token")
            if other := {reply.weight_version for reply in replies} - {version}:
                raise server.client.failure(f"sampled from weights {other.pop()}, not {version}")
        except RequestFailed as error:
            if await self._is_broken(server, num_pauses):
                server.fail(error)
            raise
        except ServerError as error:
            server.fail(error)
            raise
        except RunError:
            if server.num_pauses == num_pauses:
                raise
            return [Reply.empty("abort")] * size  # It may have arrived while the adapter that it names was replaced.
        finally:
            self._num_requests[server] -= 1
            if not self._num_requests[server]:
                del self._num_requests[server]
                self._busy_seconds += (time.monotonic() - self._busy_since.pop(server)) / len(self._monitors)
        server.has_worked |= server.state is ServerState.SERVING
        return replies

    async def _is_broken(self, server: FleetServer, num_pauses: int) -> bool:
        """Tests a server after a failed request. One that has been paused since is left to its health check."""
        try:
            if server.num_pauses == num_pauses:
                await server.client.check_generation()
        except RunError:
            return server.num_pauses == num_pauses
        return False

    async def _put_to_sleep(self, server: FleetServer) -> None:
        server.version = None
        self._set(server, ServerState.UPDATING)
        try:
            await server.client.sleep()
        except RunError as error:
            server.fail(error)
        self._set(server, ServerState.ASLEEP)

    def _with_ids(self, ids: list[str]) -> list[FleetServer]:
        wanted = set(ids)
        return [server for server in self.servers if server.id in wanted]

    def _set(self, server: FleetServer, state: ServerState) -> None:
        server.state = state
        self._changed()

    def _changed(self) -> None:
        self._serving_by_steps.clear()
        self._router.look_again()
        self._change.set()  # This wakes all that are waiting now.
        self._change.clear()
