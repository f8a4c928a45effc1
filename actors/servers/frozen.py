"""The server of a model that never changes, such as a judge or a teacher. It is replaced if it fails."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from actors.servers.client import ServerClient
from actors.servers.fleet import Fleet, Request
from actors.servers.monitor import ServerLimits, ServerOwner, WeightVersion
from actors.servers.router import Affinity
from actors.weights.transfer.protocol import SyncInterrupted
from tandem.sample import Reply
from tandem.system.errors import RunError

VERSION, STEPS = WeightVersion(0, 0), range(1)


class FrozenServer:
    def __init__(self, role: str, owner: ServerOwner, limits: ServerLimits, notify: Callable[[str], None]) -> None:
        self._role, self.fleet = role, Fleet({0: owner}, limits, lambda text: notify(type(text)(f"The {role}: {text}")))
        self._admitting = asyncio.create_task(self._admit_each_server())

    async def ready(self) -> None:
        try:
            await self.fleet.until(lambda: any(server.serves(STEPS) for server in self.fleet.servers))
        except RunError as error:
            raise RunError(f"{self._role}.model can't be served. {error}") from None

    async def ask(self, request: Request, size: int = 1) -> list[Reply]:
        return await self.fleet.generate(STEPS, request, size, Affinity())

    async def close(self) -> None:
        self._admitting.cancel()
        await self.fleet.close()

    async def _admit_each_server(self) -> None:
        """A new server has loaded the model by itself, so it only needs a version."""
        with suppress(RunError):  # `ready` reports it.
            while True:
                await self.fleet.until(lambda: self.fleet.needs_weights(STEPS))
                ids = [server.id for server in await self.fleet.up()]
                with suppress(SyncInterrupted):
                    await self.fleet.update(ServerClient.set_version, dict.fromkeys(ids, (str(VERSION),)))
                    await self.fleet.admit(ids, VERSION)
