"""A rank's in-memory checkpoint: its tensors end to end, after a header that is written last.

It is not resharded, so only the same rank of the same layout can load it.
"""

import json
import mmap
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from actors.trainer.roles import TrainedModel
from tandem.run.checkpoints import Position

HEADER_BYTES, ALIGNMENT = 1 << 20, 64


class MemoryCheckpoint:
    def __init__(self, file: Path, key: str) -> None:
        """`file` lies in memory that outlives this process. Only a checkpoint that was saved with `key` is found."""
        self.path, self._file, self._key = file, file.open("r+b", buffering=0), key
        self._mapped = torch.empty(0, dtype=torch.uint8)

    def position(self, lineage: str) -> Position | None:
        """Returns the position of the checkpoint, if there is a whole one of this lineage."""
        header = self._header()
        return Position(**header["position"]) if header.get("origin") == [self._key, lineage] else None

    @torch.no_grad()
    def save(self, models: Collection[TrainedModel], position: Position, lineage: str) -> None:
        """Replaces the checkpoint. If the node is short of memory, it leaves none."""
        self._write_header({})
        tensors = _state_of(models)
        if _size_of(tensors) - self._file.seek(0, 2) > psutil.virtual_memory().available / 2:
            print(f"The node has too little free memory for a checkpoint of step {position.step}.", flush=True)
            return
        for tensor, place in self._with_places(tensors):
            _copy(tensor, place)
        num_updates = [each.optimizer.num_updates for each in models]
        self._write_header({"origin": [self._key, lineage], "position": asdict(position), "num_updates": num_updates})

    @torch.no_grad()
    def load(self, models: Collection[TrainedModel]) -> None:
        """All ranks must call it."""
        for tensor, place in self._with_places(_state_of(models)):
            tensor.copy_(place)
        for model, num_updates in zip(models, self._header()["num_updates"], strict=True):
            model.optimizer.resume_at(num_updates)
            if model.optimizer.distributed:
                model.ddp.start_param_sync(force_sync=True)

    def _with_places(self, tensors: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        if len(self._mapped) != (size := _size_of(tensors)):
            self._file.truncate(size)
            pages = mmap.mmap(self._file.fileno(), size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            self._mapped = torch.frombuffer(pages, dtype=torch.uint8)
        start = HEADER_BYTES
        for tensor in tensors:
            yield tensor, self._mapped[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            start += _aligned(tensor.nbytes)

    def _header(self) -> dict[str, Any]:
        self._file.seek(0)
        try:
            return json.loads(self._file.read(HEADER_BYTES).partition(b"\n")[0])
        except ValueError:  # Nothing has been saved, or the rank was killed as it wrote this.
            return {}

    def _write_header(self, header: dict[str, Any]) -> None:
        self._file.seek(0)
        self._file.write(json.dumps(header).encode() + b"\n")


def _state_of(models: Collection[TrainedModel]) -> list[Tensor]:
    """Lists what this rank must keep. With a distributed optimizer, that is only its own shard of each weight."""
    tensors: list[Tensor] = []
    for trained in models:
        shards = trained.optimizer.shards()
        for parameter in dict.fromkeys(held.parameter for held in trained.model.saved.values()):
            if shard := shards.get(parameter):
                tensors += [parameter.detach().view(-1)[shard.start : shard.end], *shard.tensors.values()]
            elif not parameter.requires_grad:
                tensors.append(parameter.detach())
    return tensors


def _copy(source: Tensor, target: Tensor) -> None:
    """On a CPU it takes one thread. Torch's would wait for each other while the servers have the cores."""
    if source.is_cpu:
        target.view(-1).view(torch.uint8).numpy()[:] = source.reshape(-1).view(torch.uint8).numpy()
    else:
        target.copy_(source)


def _size_of(tensors: list[Tensor]) -> int:
    return HEADER_BYTES + sum(_aligned(each.nbytes) for each in tensors)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
