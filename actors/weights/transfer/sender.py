"""The trainer's side of a weight sync. All ranks of one model copy make the same calls, since they gather it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from actors.cluster.rendezvous import host_store
from actors.weights.adapter import serialize
from actors.weights.buckets import Bucket, buckets_of
from actors.weights.files import write_model
from actors.weights.transfer import flat, handles
from actors.weights.transfer.broadcast import BroadcastGroup
from actors.weights.transfer.checksums import served_checksums
from actors.weights.transfer.protocol import GROUP_NAME, JOIN_SECONDS, Checksums, Sharding, SyncInterrupted, UpdateGroup
from actors.weights.transfer.weight_delta import encode
from tandem.chat.export import Chat
from tandem.models.architecture import Architecture
from tandem.models.served import served_tensors, spot_checked
from tandem.models.table import tensor_shapes

Source = Callable[[Bucket, Tensor | None], Tensor]
"""Returns the bytes of a bucket's tensors end to end, written into the second argument if there is one."""


@contextmanager
def _one_thread() -> Iterator[None]:
    """Copies with one thread: a server copies at the same time, and torch's threads spin while one lacks a core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Sender:
    def __init__(
        self, model: Architecture, gather: Source, device: torch.device, dtype: str, bucket_bytes: int, is_source: bool
    ) -> None:
        """Every rank gathers, but only the one that `is_source` broadcasts and writes."""
        self._model, self._gather, self._device, self.dtype, self._is_source = model, gather, device, dtype, is_source
        self.buckets = buckets_of(model, dtype, bucket_bytes)
        self._entries = [flat.entries(bucket, dtype) for bucket in self.buckets]
        self._group: BroadcastGroup | None = None
        self._stages: list[Tensor] = []
        self._last_sent: dict[int, Tensor] = {}

    def open_group(self, address: str, backend: str, size: int, timeout: timedelta) -> UpdateGroup:
        self.leave_group()
        self._store = host_store(address, size, timedelta(seconds=JOIN_SECONDS))
        self._connect = partial(BroadcastGroup, self._store, GROUP_NAME, backend, 0, size, timeout)
        return UpdateGroup(address, self._store.port, backend, size)

    def join_group(self) -> None:
        try:
            self._group = self._connect() if self._is_source else None
        except RuntimeError as error:
            raise SyncInterrupted(str(error)) from None

    def leave_group(self) -> None:
        if self._group:
            self._group.close()
            self._group = None

    @_one_thread()
    def broadcast(self) -> None:
        """Gathers each bucket while the previous one is being sent, so at most two are in memory."""
        for bucket in self.buckets:
            self._try_on_group(BroadcastGroup.send, self._gather(bucket, None))
        self._try_on_group(BroadcastGroup.flush)
        if self._is_source and not self._group:
            raise SyncInterrupted(self._failure)

    def stage(self, number: int, devices: Sequence[int]) -> list[str]:
        """Returns a handle on the bucket for each receiver's device number. It is valid while one more is staged."""
        if not self._stages:
            self._stages = [handles.shareable(max(map(flat.num_bytes, self._entries)), self._device) for _ in range(2)]
        buffer, entries = self._stages[number % 2], self._entries[number]
        self._gather(self.buckets[number], buffer[: flat.num_bytes(entries)])
        return handles.make_handles(buffer, entries, devices)

    def unstage(self) -> None:
        self._stages = []
        handles.collect()

    def delta(self, number: int, *, with_whole: bool) -> tuple[str, str]:
        """Returns what has changed in a bucket since this was last called for it, and the whole bucket if asked."""
        bucket, entries = self._gather(self.buckets[number], None), self._entries[number]
        if not self._is_source:
            return "", ""
        new, last = flat.views(bucket, entries), self._last_sent.get(number)
        changes = "" if last is None else serialize(encode(new, flat.views(last.to(self._device), entries)))
        self._last_sent[number] = bucket.to("cpu", copy=True) if last is None else last.copy_(bucket)
        return changes, serialize(encode(new, None)) if with_whole else ""

    def write(self, target: Path, origin: Path, shards: list[Bucket] | None = None, chat: Chat | None = None) -> None:
        tensors = (each for bucket in self.buckets for each in self._tensors(bucket))
        if self._is_source:
            write_model(target, origin, self._model, tensors, shards, chat)
        else:
            deque(tensors, maxlen=0)

    def checksums(self, shardings: Collection[Sharding]) -> dict[Sharding, Checksums]:
        """Returns the checksums that a server with each sharding should report."""
        fused, shapes = served_tensors(self._model), tensor_shapes(self._model)
        found = {each: [dict[str, str]() for _ in range(each.size)] for each in shardings}
        for name in spot_checked(self._model):
            parts = dict(self._tensors({part: shapes[part] for part in fused[name]}))
            for sharding, ranks in found.items() if self._is_source else ():
                for rank, checksum in zip(ranks, served_checksums(self._model, parts, sharding), strict=True):
                    rank[name] = checksum
        return found

    def _tensors(self, bucket: Bucket) -> Iterator[tuple[str, Tensor]]:
        yield from flat.views(self._gather(bucket, None), flat.entries(bucket, self.dtype)).items()

    def _try_on_group(self, action: Callable[..., None], *arguments: Tensor) -> None:
        """Only notes a failure, because this rank must still gather the remaining buckets with the other ranks."""
        try:
            if self._group:
                action(self._group, *arguments)
        except RuntimeError as error:
            self.leave_group()  # This releases the servers that are still waiting for a bucket.
            self._failure = str(error)
