"""The session's side of the agents' workers. A worker that is lost costs only the episode that caused it.

Nobody sees which episode that was, so the worker's episodes are divided among new workers and run again. Their turns
come from the journal. An episode fails once it brings down a worker that it has to itself.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from actors.agents.host import AgentHost, LocalHost
from actors.agents.protocol import (
    Alive,
    Answer,
    Begin,
    Call,
    Cancel,
    EpisodeResult,
    EpisodeSpec,
    Exited,
    Finished,
    ToolRequest,
    TurnRequest,
    allow_many_connections,
    encode,
    receive,
)
from tandem.rewards.pool import IMPORT_SECONDS
from tandem.system.errors import reason_of

MAX_SPLIT = 16
"""A lost worker's episodes go to at most so many new workers."""
CONNECT_SECONDS, GRACE_SECONDS = 120, 2

Serve = Callable[[TurnRequest | ToolRequest], Awaitable[Any]]


@dataclass(eq=False)
class _PooledEpisode:
    number: int
    spec: EpisodeSpec
    serve: Serve
    result: asyncio.Future[EpisodeResult] = field(default_factory=asyncio.Future)
    calls: set[asyncio.Task[None]] = field(default_factory=set)
    worker: "_WorkerLink | None" = None
    was_lost: bool = False

    def finish(self, result: EpisodeResult) -> None:
        if not self.result.done():
            self.result.set_result(result)


@dataclass(eq=False)
class _WorkerLink:
    host: AgentHost
    is_retired: bool = False
    """It takes no further episode, and is ended after its last."""
    episodes: dict[int, _PooledEpisode] = field(default_factory=dict)
    num_begun: int = 0
    writer: asyncio.StreamWriter | None = None
    unsent: list[bytes] = field(default_factory=list)
    seconds_left: float = IMPORT_SECONDS
    """Each message from the worker sets this again."""

    def send(self, message: object) -> None:
        if not self.writer:
            self.unsent.append(encode(message))
        elif not self.writer.is_closing():
            self.writer.write(encode(message))

    def close(self) -> None:
        """The worker's guard sees the connection end, and kills it with all that it started."""
        if self.writer:
            self.writer.transport.abort()


class AgentPool:
    def __init__(
        self, local: LocalHost, hosts: Sequence[AgentHost], seconds: float, at_once: int, notify: Callable[[str], None]
    ) -> None:
        """`hosts` has an entry for each worker. `local` takes over from any that fails."""
        allow_many_connections()
        self._local, self._seconds, self._notify = local, seconds, notify
        self._slots: list[_WorkerLink] = [_WorkerLink(host, is_retired=True) for host in hosts]
        self._room, self._numbers = asyncio.Semaphore(at_once), itertools.count()
        self._links: dict[_WorkerLink, asyncio.Task[None]] = {}
        self._failed_hosts = set[AgentHost]()

    async def start(self) -> None:
        """Starts the workers, without waiting for their imports."""
        await self._local.address()
        self._slots = [self._open(each.host) for each in self._slots]

    async def run(self, spec: EpisodeSpec, serve: Serve) -> EpisodeResult:
        """Runs an episode. `serve` answers its requests, and an error that it raises is raised here."""
        async with self._room:
            episode = _PooledEpisode(next(self._numbers), spec, serve)
            self._slots = [self._open(each.host) if each.is_retired else each for each in self._slots]
            self._begin(episode, min(self._slots, key=lambda each: len(each.episodes)))
            try:
                return await episode.result
            finally:
                for call in episode.calls:
                    call.cancel()
                if (worker := episode.worker) and worker.episodes.pop(episode.number, None):
                    worker.send(Cancel(episode.number))
                    self._close_if_done(worker)

    async def close(self) -> None:
        for task in (tasks := list(self._links.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._local.close()

    def _open(self, host: AgentHost) -> _WorkerLink:
        worker = _WorkerLink(host)
        self._links[worker] = asyncio.create_task(self._supervise(worker))
        return worker

    def _begin(self, episode: _PooledEpisode, worker: _WorkerLink) -> None:
        episode.worker, worker.episodes[episode.number] = worker, episode
        worker.num_begun += 1
        worker.send(Begin(episode.number, episode.spec))

    def _close_if_done(self, worker: _WorkerLink) -> None:
        if worker.is_retired and not worker.episodes:
            worker.close()

    async def _supervise(self, worker: _WorkerLink) -> None:
        watching = asyncio.create_task(self._watch(worker))
        try:
            reason = await self._listen(worker, await self._connect(worker))
        except OSError as error:
            reason = f"could not be started ({error})"
        finally:
            watching.cancel()
            worker.is_retired = True
            worker.close()
            del self._links[worker]
        if worker.seconds_left < 0:
            reason = "gave no sign of life for longer than rollout.agent_seconds"
        self._run_again(worker, reason)

    async def _connect(self, worker: _WorkerLink) -> asyncio.StreamReader:
        if worker.host is not self._local and worker.host not in self._failed_hosts:
            try:
                return await self._connect_to(worker.host, worker)
            except Exception as error:  # The host is another process, and may raise anything.
                if worker.host not in self._failed_hosts:
                    cause = reason_of(getattr(error, "cause", None) or error)
                    self._notify(f"A node can't run agents, so the session's node runs its share: {cause}")
                self._failed_hosts.add(worker.host)
        return await self._connect_to(self._local, worker)

    async def _connect_to(self, host: AgentHost, worker: _WorkerLink) -> asyncio.StreamReader:
        async with asyncio.timeout(CONNECT_SECONDS):
            address = await host.address()
            try:
                reader, writer = await asyncio.open_connection(address.host, address.port, limit=1 << 20)
            except ConnectionError:  # The fork server is just dying.
                address = await host.address(failed=address)
                reader, writer = await asyncio.open_connection(address.host, address.port, limit=1 << 20)
        writer.write(b"".join([address.key, *worker.unsent]))
        worker.writer, worker.unsent = writer, []
        return reader

    async def _listen(self, worker: _WorkerLink, reader: asyncio.StreamReader) -> str:
        """Handles the worker's messages until it is gone. Returns what happened to it."""
        while message := await receive(reader):
            worker.seconds_left = self._seconds + GRACE_SECONDS
            match message:
                case Call(number, call, request) if episode := worker.episodes.get(number):
                    episode.calls.add(task := asyncio.create_task(self._answer(worker, episode, call, request)))
                    task.add_done_callback(episode.calls.discard)
                case Finished(number, result) if episode := worker.episodes.pop(number, None):
                    episode.finish(result)
                case Alive(is_spoilt):
                    worker.is_retired |= is_spoilt
                case Exited(reason):
                    return reason
            self._close_if_done(worker)
        return "was lost"

    async def _answer(self, worker: _WorkerLink, episode: _PooledEpisode, call: int, request: Any) -> None:
        try:
            worker.send(Answer(episode.number, call, await episode.serve(request)))
        except Exception as error:
            if not episode.result.done():
                episode.result.set_exception(error)

    async def _watch(self, worker: _WorkerLink) -> None:
        """Ends a worker that is frozen, or whose agent holds the interpreter's lock."""
        while worker.seconds_left >= 0:
            await asyncio.sleep(1)
            worker.seconds_left -= 1
        worker.close()

    def _run_again(self, worker: _WorkerLink, reason: str) -> None:
        episodes, worker.episodes = list(worker.episodes.values()), {}
        if episodes and worker.num_begun == 1 and episodes[0].was_lost:
            return episodes[0].finish(EpisodeResult(failure=f"The agent's process {reason}, with no other episode."))
        if episodes:
            print(f"An agents' process {reason}. Its {len(episodes)} episodes are run again.", flush=True)
        for first in range(min(len(episodes), MAX_SPLIT)):
            (fresh := self._open(self._slots[first % len(self._slots)].host)).is_retired = True
            for episode in episodes[first::MAX_SPLIT]:
                episode.was_lost = True
                self._begin(episode, fresh)
        return None
