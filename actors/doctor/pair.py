"""A trainer in this process and a server in another, joined as in a run, but without Ray."""

import asyncio
import shutil
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any

from actors.servers.client import ServerClient, ServerError
from actors.servers.fleet import Action
from actors.servers.process import ServerProcess, ServerSpec
from actors.trainer.trainer import Trainer
from actors.weights.transfer.sender import Sender
from tandem.models.config import read_architecture
from tandem.system.environment import LOOPBACK
from tandem.system.errors import RunError

PATIENCE_SECONDS = 900


class Pair:
    def __init__(
        self, trainer: Trainer, launch: ServerSpec, env: Mapping[str, str], scratch: Path, bucket_bytes: int
    ) -> None:
        self.trainer, self._launch, self._scratch = trainer, launch, scratch
        self.model = read_architecture(launch.model)
        device = next(trainer.policy.parameters()).device
        self.sender = Sender(self.model, trainer.gather, device, launch.dtype, bucket_bytes, leads=True)
        self.process = ServerProcess(launch, LOOPBACK, scratch / f"{launch.engine}.log", env)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self) -> "Pair":
        try:
            asyncio.run_coroutine_threadsafe(self._connect(), self._loop).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.end()
        self.ask(ServerClient.close)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def ask(self, action: Action, *arguments: object) -> Any:
        return self.begin(action, *arguments).result()

    def begin(self, action: Action, *arguments: object) -> Future[Any]:
        async def call() -> Any:
            return await action(self._client, *arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def link(self, backend: str) -> None:
        link = self.sender.open_link(LOOPBACK, backend, 1 + self._launch.size, timedelta(minutes=2))
        self._together(self.begin(ServerClient.join, link, 1), self.sender.join())

    def push(self, mode: str, version: str) -> None:
        """`broadcast` needs a link first."""
        self.ask(ServerClient.begin_update, self._launch.colocated)
        if mode == "broadcast":
            receiving = self.begin(ServerClient.receive_broadcast, self.sender.buckets, self._launch.dtype)
            self._together(receiving, self.sender.broadcast())
        elif mode == "handles":
            for number in range(len(self.sender.buckets)):
                self.ask(ServerClient.take_handles, self.sender.stage(number, [0] * self._launch.size))
            self.sender.unstage()
        else:
            self.sender.write_for_servers(self._scratch / "sync", self._launch.model)
            self.ask(ServerClient.load_folder, self._scratch / "sync")
            shutil.rmtree(self._scratch / "sync")
        self.ask(ServerClient.end_update, version)

    async def _connect(self) -> None:
        self._client = ServerClient(self.process.info, PATIENCE_SECONDS, PATIENCE_SECONDS)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                return await self._client.describe()
            except ServerError:
                if self.process.exit_code() is not None or time.monotonic() > deadline:
                    raise self._client.failure("did not start", log_lines=30) from None
            await asyncio.sleep(0.5)

    def _together(self, theirs: Future[Any], our_problem: str | None) -> None:
        theirs.result()
        if our_problem:
            raise RunError(our_problem)
