"""A trainer in this process and a server in another, which sync weights as in a run, but without Ray."""

import asyncio
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from actors.servers import weight_sync
from actors.servers.client import ServerClient
from actors.servers.monitor import wait_for_start
from actors.servers.process import ServerProcess, ServerSpec
from actors.servers.weight_sync import Args, ClientMethod, R, ServerGpus, ServerGroup
from actors.weights.transfer.protocol import UpdateGroup
from actors.weights.transfer.sender import Sender
from tandem.models.config import read_architecture
from tandem.system.environment import LOOPBACK

if TYPE_CHECKING:
    from actors.trainer.trainer import Trainer

TIMEOUT_SECONDS = 900


class LocalTrainer:
    """The `TrainerSide` of a weight sync, for a Sender in this process."""

    def __init__(self, sender: Sender, origin: Path, folder: Path, backend: str = "gloo") -> None:
        """A sync through the disk writes to `folder`, and copies the other files from the model in `origin`."""
        self.sender, self._origin, self._folder, self.backend = sender, origin, folder, backend
        self.buckets, self.dtype, self.unstage = sender.buckets, sender.dtype, sender.unstage

    def open_group(self, size: int) -> UpdateGroup:
        return self.sender.open_group(LOOPBACK, self.backend, size, timedelta(minutes=2))

    def begin(self, collective: Callable[[Sender], None]) -> Callable[[], object]:
        return ThreadPoolExecutor(1).submit(collective, self.sender).result

    def stage(self, bucket: int, gpus: ServerGpus) -> Callable[[], list[list[str]]]:
        handles = [self.sender.stage(bucket, [device for _, device in server]) for server in gpus]
        return lambda: handles

    def delta(self, bucket: int, with_whole: bool) -> Callable[[], tuple[str, str]]:
        encoded = self.sender.delta(bucket, with_whole=with_whole)
        return lambda: encoded

    @contextmanager
    def on_disk(self) -> Iterator[Path]:
        self.sender.write(self._folder, self._origin, self.buckets)
        yield self._folder
        shutil.rmtree(self._folder)


class Pair(ServerGroup):
    def __init__(
        self, trainer: "Trainer", spec: ServerSpec, env: Mapping[str, str], scratch: Path, bucket_bytes: int
    ) -> None:
        super().__init__([spec.size], [[(0, 0)] * spec.size], spec.colocated)
        self.trainer, self.model = trainer, read_architecture(spec.model)
        device = next(trainer.policy.parameters()).device
        self.sender = Sender(self.model, trainer.gather, device, spec.dtype, bucket_bytes, is_source=True)
        self._trainer_side = LocalTrainer(self.sender, spec.model, scratch / "sync")
        self.process = ServerProcess(spec, LOOPBACK, scratch / f"{spec.engine}.log", env)
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def __enter__(self) -> "Pair":
        try:
            asyncio.run_coroutine_threadsafe(self._wait_for_server(), self._loop).result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.process.end()
        self.ask(ServerClient.close)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def submit(self, method: ClientMethod[*Args, R], *arguments: *Args) -> Future[R]:
        async def call() -> R:
            return await method(self._client, *arguments)

        return asyncio.run_coroutine_threadsafe(call(), self._loop)

    def ask(self, method: ClientMethod[*Args, R], *arguments: *Args) -> R:
        return self.submit(method, *arguments).result()

    def call_each(self, method: ClientMethod[*Args, R], arguments: Sequence[tuple[*Args]]) -> list[R]:
        return [self.ask(method, *arguments[0])]

    def connect(self, backend: str) -> None:
        self._trainer_side.backend = backend
        weight_sync.connect(self._trainer_side, self)

    def push(self, mode: str, version: str) -> None:
        weight_sync.push(self._trainer_side, self, mode, version)
        self.up_to_date = [0] * (mode == "delta")

    async def _wait_for_server(self) -> None:
        self._client = ServerClient(self.process.info, TIMEOUT_SECONDS, TIMEOUT_SECONDS)
        await wait_for_start(self._client, partial(asyncio.to_thread, self.process.exit_code), TIMEOUT_SECONDS)
