"""The order of a weight sync. Runs, evaluations, the doctor and the benchmarks all follow it from here.

The servers pause, receive the weights, flush their caches, take the new version and go on. Nothing here imports Ray
or torch: `TrainerSide` and `ServerGroup` hide whether the two sides are actors or objects of this process.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, TypeVarTuple

from actors.servers.client import ServerClient
from actors.weights.buckets import Bucket
from actors.weights.transfer.protocol import SyncInterrupted, UpdateGroup

if TYPE_CHECKING:
    from actors.weights.transfer.sender import Sender

R = TypeVar("R")
Args = TypeVarTuple("Args")
ClientMethod = Callable[[ServerClient, *Args], Awaitable[R]]

ServerGpus = Sequence[Sequence[tuple[int, int]]]
"""For each rank of each server: its GPU's slot in the reservation, and that GPU's device number in the server."""


class TrainerSide(Protocol):
    """The sending side. `begin`, `stage` and `delta` start their work, and return a function that waits for it."""

    buckets: list[Bucket]
    dtype: str

    def open_group(self, size: int) -> UpdateGroup: ...
    def begin(self, collective: Callable[["Sender"], None]) -> Callable[[], object]: ...
    def stage(self, bucket: int, gpus: ServerGpus) -> Callable[[], list[list[str]]]: ...
    def delta(self, bucket: int, with_whole: bool) -> Callable[[], tuple[str, str]]: ...
    def unstage(self) -> None: ...
    def on_disk(self) -> AbstractContextManager[Path]: ...


@dataclass
class ServerGroup(ABC):
    """The receiving side: the servers of one sync, with the number of ranks of each."""

    sizes: list[int]
    gpus: ServerGpus
    may_be_asleep: bool
    up_to_date: Container[int] = ()
    """The places in `sizes` of the servers that hold exactly what this trainer last sent."""

    @abstractmethod
    def call_each(self, method: ClientMethod[*Args, R], arguments: Sequence[tuple[*Args]]) -> list[R]:
        """Calls a method of every server's client at the same time, each with its own arguments."""

    def call_all(self, method: ClientMethod[*Args, R], *arguments: *Args) -> list[R]:
        return self.call_each(method, [arguments] * len(self.sizes))


def connect(trainer: TrainerSide, servers: ServerGroup) -> None:
    """Forms the process group that a broadcast needs. The trainer is its rank 0."""
    *first_ranks, size = accumulate(servers.sizes, initial=1)
    group = trainer.open_group(size)
    with _alongside(trainer.begin(lambda sender: sender.join_group())):
        servers.call_each(ServerClient.join_group, [(group, rank) for rank in first_ranks])


def push(trainer: TrainerSide, servers: ServerGroup, mode: str, version: str) -> None:
    """Sends the weights by `broadcast` (after `connect`), by `handles`, as a `delta` or through the `disk`."""
    if mode == "broadcast":
        with _updating(servers, version), _alongside(trainer.begin(lambda sender: sender.broadcast())):
            servers.call_all(ServerClient.receive_broadcast, trainer.buckets, trainer.dtype)
    elif mode == "handles":
        staged = trainer.stage(0, servers.gpus)
        with _updating(servers, version):
            for following in range(1, len(trainer.buckets) + 1):
                handles = staged()
                if following < len(trainer.buckets):  # The trainer fills it while the servers read this one.
                    staged = trainer.stage(following, servers.gpus)
                servers.call_each(ServerClient.take_handles, [(each,) for each in handles])
            trainer.unstage()
    elif mode == "delta":
        _push_changes(trainer, servers, version)
    else:
        with trainer.on_disk() as folder:
            push_folder(folder, servers, version)


def push_adapter(config: Mapping[str, Any], tensors: str, servers: ServerGroup, version: str) -> None:
    """Replaces the LoRA adapter of servers that hold its base model."""
    servers.call_all(ServerClient.load_adapter, config, tensors, version)


def push_folder(folder: Path, servers: ServerGroup, version: str) -> None:
    """Makes the servers load a Hugging Face folder."""
    with _updating(servers, version):
        servers.call_all(ServerClient.load_folder, folder)


def _push_changes(trainer: TrainerSide, servers: ServerGroup, version: str) -> None:
    needs_whole = [place not in servers.up_to_date for place in range(len(servers.sizes))]
    encoding = trainer.delta(0, any(needs_whole))
    with _updating(servers, version):
        for following in range(1, len(trainer.buckets) + 1):
            changes, whole = encoding()
            if following < len(trainer.buckets):
                encoding = trainer.delta(following, any(needs_whole))
            servers.call_each(ServerClient.take_delta, [(whole if each else changes,) for each in needs_whole])


@contextmanager
def _updating(servers: ServerGroup, version: str) -> Iterator[None]:
    servers.call_all(ServerClient.begin_update, servers.may_be_asleep)
    yield
    servers.call_all(ServerClient.end_update, version)


@contextmanager
def _alongside(wait_for_trainer: Callable[[], object]) -> Iterator[None]:
    """Wraps the servers' side of a collective. If both sides fail, the servers' error wins: it names the cause."""
    try:
        yield
    except SyncInterrupted:
        with suppress(SyncInterrupted):
            wait_for_trainer()
        raise
    wait_for_trainer()
