"""The trainer's side of a weight sync. The ranks that share a model make the same calls, since they gather it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
from torch import Tensor

from actors.cluster.rendezvous import host_store
from actors.weights.buckets import Bucket, buckets_of
from actors.weights.files import write_model
from actors.weights.transfer import flat, handles
from actors.weights.transfer.broadcast import BroadcastGroup
from actors.weights.transfer.checksums import served_checksums
from actors.weights.transfer.link import GROUP_NAME, JOIN_SECONDS, Checksums, Link, Sharding
from tandem.chat.export import Chat
from tandem.models.architecture import Architecture
from tandem.models.served import served_tensors, spot_checked
from tandem.models.table import tensor_shapes

Source = Callable[[Bucket, Tensor | None], Tensor]
"""Gives the bytes of a bucket's tensors, end to end, in the second argument if there is one."""


@contextmanager
def _one_thread() -> Iterator[None]:
    """For a CPU's copies. A server copies at the same time, and torch's threads spin while one of them lacks a core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Sender:
    def __init__(
        self, model: Architecture, source: Source, device: torch.device, dtype: str, bucket_bytes: int, *, leads: bool
    ) -> None:
        """Only the one that `leads` broadcasts and writes."""
        self._model, self._source, self._device, self._dtype, self._leads = model, source, device, dtype, leads
        self.buckets = buckets_of(model, dtype, bucket_bytes)
        self._entries = [flat.entries(bucket, dtype) for bucket in self.buckets]
        self._group: BroadcastGroup | None = None
        self._stages: list[Tensor] = []

    def open_link(self, address: str, backend: str, size: int, timeout: timedelta) -> Link:
        self._leave()
        self._store = host_store(address, size, timedelta(seconds=JOIN_SECONDS))
        self._link, self._timeout = Link(address, self._store.port, backend, size), timeout
        return self._link

    def join(self) -> str | None:
        """Like `broadcast`, it returns what went wrong: a server's death is no reason to lose the trainer."""
        try:
            if self._leads:
                link = self._link
                self._group = BroadcastGroup(self._store, GROUP_NAME, link.backend, 0, link.size, self._timeout)
        except RuntimeError as error:
            return str(error)
        return None

    @_one_thread()
    def broadcast(self) -> str | None:
        """A bucket is gathered while the one before is under way, so two are alive at most."""
        problem = None
        for bucket in self.buckets:
            gathered = self._source(bucket, None)  # Even after a problem, since the other ranks do.
            problem = problem or self._on_link(BroadcastGroup.send, gathered)
        return problem or self._on_link(BroadcastGroup.flush)

    def stage(self, number: int, devices: Sequence[int]) -> list[str]:
        """A handle on this bucket for each taker, given by its own number for our GPU. It holds until the call after
        the next."""
        if not self._stages:
            self._stages = [handles.shareable(max(map(flat.num_bytes, self._entries)), self._device) for _ in range(2)]
        buffer, entries = self._stages[number % 2], self._entries[number]
        self._source(self.buckets[number], buffer[: flat.num_bytes(entries)])
        return handles.make_handles(buffer, entries, devices)

    def unstage(self) -> None:
        self._stages = []
        handles.collect()

    def write(self, target: Path, origin: Path, shards: list[Bucket] | None = None, chat: Chat | None = None) -> None:
        tensors = (each for bucket in self.buckets for each in self._tensors(bucket))
        if self._leads:
            write_model(target, origin, self._model, tensors, shards, chat)
        else:
            deque(tensors, maxlen=0)

    def write_for_servers(self, target: Path, origin: Path) -> None:
        self.write(target, origin, self.buckets)

    def checksums(self, shardings: Collection[Sharding]) -> dict[Sharding, Checksums]:
        """What each kind of server should report."""
        fused, shapes = served_tensors(self._model), tensor_shapes(self._model)
        found = {each: [dict[str, str]() for _ in range(each.size)] for each in shardings}
        for name in spot_checked(self._model):
            parts = dict(self._tensors({part: shapes[part] for part in fused[name]}))
            for sharding, ranks in found.items() if self._leads else ():
                for rank, checksum in zip(ranks, served_checksums(self._model, parts, sharding), strict=True):
                    rank[name] = checksum
        return found

    def _tensors(self, bucket: Bucket) -> Iterator[tuple[str, Tensor]]:
        yield from flat.views(self._source(bucket, None), flat.entries(bucket, self._dtype)).items()

    def _on_link(self, action: Callable[..., None], *arguments: Tensor) -> str | None:
        if not self._leads:
            return None
        try:
            action(self._group, *arguments)
        except RuntimeError as error:
            self._leave()  # Servers that still wait for a bucket are let go.
            return str(error)
        return None

    def _leave(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
