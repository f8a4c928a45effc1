"""The trainer's side of a weight sync. The ranks that share a model make the same calls, since they gather it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import timedelta
from itertools import islice
from pathlib import Path

from torch import Tensor

from actors.rendezvous import host_store
from actors.weights import handles
from actors.weights.broadcast import BroadcastGroup
from actors.weights.checksums import Checksums, served_checksums
from actors.weights.files import write_model
from actors.weights.link import GROUP_NAME, JOIN_SECONDS, Bucket, Link, buckets_of
from tandem.models.architecture import Architecture
from tandem.models.served import served_tensors, spot_checked

Source = Callable[[Collection[str] | None], Iterator[tuple[str, Tensor]]]
"""Gives whole tensors by Hugging Face's names, in order: those that are named, or all."""


class Sender:
    def __init__(self, model: Architecture, source: Source, dtype: str, bucket_bytes: int, *, leads: bool) -> None:
        """Only the one that `leads` broadcasts and writes."""
        self._model, self._source, self._dtype, self._leads = model, source, dtype, leads
        self.buckets = buckets_of(model, dtype, bucket_bytes)
        self._group: BroadcastGroup | None = None
        self._stages: list[handles.Stage] = []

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

    def broadcast(self) -> str | None:
        """A bucket is gathered and converted while the one before is under way, so two are alive at most."""
        tensors, problem = self._source(None), None
        for bucket in self.buckets:
            ready = [tensor for _, tensor in islice(tensors, len(bucket))]
            problem = problem or self._send(ready)
        return problem or self._send([])

    def stage(self, number: int, devices: Sequence[int]) -> list[str]:
        """A handle on this bucket for each taker, given by its own number for our GPU. It holds until the call after
        the next."""
        if not self._stages:
            self._stages = [handles.Stage(self.buckets, self._dtype) for _ in range(2)]
        return self._stages[number % 2].fill(self._source(self.buckets[number]), devices)

    def unstage(self) -> None:
        self._stages = []
        handles.collect()

    def write(self, target: Path, origin: Path, shards: list[Bucket] | None = None) -> None:
        if self._leads:
            write_model(target, origin, self._model, self._source(None), shards)
        else:
            deque(self._source(None), maxlen=0)

    def write_for_servers(self, target: Path, origin: Path) -> None:
        self.write(target, origin, self.buckets)

    def checksums(self, sizes: Collection[int]) -> dict[int, Checksums]:
        """What a server of each tensor-parallel size should report."""
        fused, found = served_tensors(self._model), {size: [dict[str, str]() for _ in range(size)] for size in sizes}
        for name in spot_checked(self._model):
            parts = dict(self._source(fused[name]))
            for size in sizes if self._leads else ():
                for rank, checksum in zip(found[size], served_checksums(self._model, parts, size), strict=True):
                    rank[name] = checksum
        return found

    def _send(self, tensors: list[Tensor]) -> str | None:
        if not self._leads:
            return None
        assert self._group
        try:
            self._group.flush()
            for tensor in tensors:
                self._group.send(tensor)
        except RuntimeError as error:
            self._leave()  # Servers that still wait for a tensor are let go.
            return str(error)
        return None

    def _leave(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
