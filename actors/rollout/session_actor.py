"""The Ray actor of the session. It prepares the process, and carries calls to a RolloutWorker and its parts."""

import gc
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from actors.agents.host_actor import other_hosts
from actors.cluster.node import enter_node
from actors.rollout.session import Handover
from actors.rollout.worker import RolloutWorker
from actors.servers.server_actor import ActorOwner
from tandem.plan import Plan
from tandem.planner.layout import ServerKey
from tandem.run.fence import Fence
from tandem.run.heartbeat import Heartbeat


class SessionActor:
    def __init__(self) -> None:
        self._messages: list[str] = []
        self._worker: RolloutWorker | None = None

    async def start(
        self,
        plan: Plan,
        servers: dict[ServerKey, ActorOwner],
        fence: Fence,
        row_copies: Path,
        is_first: bool,
        handover: Handover | None,
    ) -> None:
        """`is_first` is false if it replaces a session of the same job."""
        enter_node(plan, "session")
        self._worker = RolloutWorker(plan, row_copies, self._notify)
        Heartbeat(plan.folder.heartbeat("session"), self._worker.status)
        await self._worker.start(servers, fence, partial(other_hosts, plan), is_first=is_first)
        # Thousands of requests are in flight, and by default the collector would scan them all several times a second.
        gc.freeze()
        gc.set_threshold(50_000)
        if handover and self._worker.session:
            await self._worker.session.take_over(handover)

    async def call(self, method: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        """Calls a method of RolloutWorker, Session or Fleet on this process's object of that class."""
        assert self._worker
        parts = self._worker, self._worker.session, self._worker.session and self._worker.session.fleet
        return await method(next(part for part in parts if method in vars(type(part)).values()), *arguments)

    async def take_messages(self) -> list[str]:
        """Returns the messages for the user that have come up since the last call."""
        messages, self._messages = self._messages, []
        return messages

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()

    def _notify(self, text: str) -> None:
        self._messages.append(text)
        print(text, flush=True)
