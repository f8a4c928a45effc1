"""Gives each request a server that has the right weights and room for it. The oldest batch's requests go first."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import cache

from actors.servers.monitor import FleetServer
from tandem.system.errors import RunError


@dataclass
class Affinity:
    """Keeps a group's requests on one server, whose cache has their earlier turns."""

    server: FleetServer | None = None


@dataclass(frozen=True)
class _Waiting:
    steps: range
    size: int
    affinity: Affinity
    tried: Container[FleetServer]
    given: asyncio.Future[FleetServer] = field(default_factory=asyncio.Future)


class RequestRouter:
    def __init__(self, serving: Callable[[range], list[FleetServer]], samples_per_server: int) -> None:
        """`serving` lists the servers with the weights of one of these steps, and raises if none can ever have them."""
        self._serving, self._samples_per_server = serving, samples_per_server
        self._queues = defaultdict[tuple[int, int], deque[_Waiting]](deque)
        """By step and preferred server, so that only the head of each needs a look."""
        self._will_look = False

    async def acquire(self, steps: range, size: int, affinity: Affinity, tried: Container[FleetServer]) -> FleetServer:
        """Waits for a server and adds `size` to its load. One that was `tried` is taken only if there is no other."""
        while True:
            waiting = _Waiting(steps, size, affinity, tried)
            self._queues[steps.stop, affinity.server.index if affinity.server else -1].append(waiting)
            self.look_again()
            try:
                if (server := await waiting.given).serves(steps):  # A sync may have begun since it was given.
                    return server
            except asyncio.CancelledError:
                if not (waiting.given.cancelled() or waiting.given.exception()):
                    self.release(waiting.given.result(), size)
                raise
            self.release(server, size)

    def release(self, server: FleetServer, size: int) -> None:
        server.load -= size
        self.look_again()

    def look_again(self) -> None:
        """All that happens in one turn of the event loop shares one look."""
        if self._queues and not self._will_look:
            self._will_look = True
            asyncio.get_running_loop().call_soon(self._assign)

    def _assign(self) -> None:
        self._will_look, serving = False, cache(self._serving)
        for key, queue in sorted(self._queues.items()):
            while queue and (queue[0].given.done() or self._give(queue[0], serving)):
                queue.popleft()
            if not queue:
                del self._queues[key]

    def _give(self, waiting: _Waiting, serving: Callable[[range], list[FleetServer]]) -> bool:
        try:
            servers = serving(waiting.steps)
        except RunError as error:
            waiting.given.set_exception(error)
            return True
        if waiting.tried:
            servers = [each for each in servers if each not in waiting.tried] or servers
        if (preferred := waiting.affinity.server) and preferred in servers:
            servers = [preferred]
        if not (free := [each for each in servers if each.load < self._samples_per_server]):
            return False
        server = waiting.affinity.server = min(free, key=lambda each: (each.load + waiting.size) / each.client.size)
        server.load += waiting.size
        waiting.given.set_result(server)
        return True
