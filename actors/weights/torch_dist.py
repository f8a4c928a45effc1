"""Megatron's torch_dist format: a torch.distributed.checkpoint of whole tensors, under Megatron's keys.

It is written and read here a box at a time. Megatron's own functions need the whole state in memory, and gather an
optimizer onto every rank to store it in a form that another layout can load.
"""

import itertools
import json
import os
import pickle
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.checkpoint.utils import _create_file_view

from actors.weights.mapping import Box, copy_overlap
from tandem.models.adapters.lora import Lora, adapter_rules
from tandem.models.architecture import Architecture
from tandem.models.rule import Rule, Shape
from tandem.models.table import VOCABULARY_MULTIPLE, rules
from tandem.system.errors import InputError

BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
OPTIMIZER, CRITIC = "optimizer.", "critic."


@dataclass(frozen=True)
class TensorKey:
    """Where a tensor is stored. A key may stack those of all layers and experts, and `index` then picks one."""

    key: str
    index: Shape
    stacked_shape: Shape

    def under(self, prefix: str) -> "TensorKey":
        return replace(self, key=prefix + self.key)


@dataclass(frozen=True)
class WrittenChunk:
    place: TensorKey
    dtype: torch.dtype
    chunk: ChunkStorageMetadata
    where: _StorageInfo


def places(model: Architecture, rule: Rule) -> list[TensorKey]:
    """The keys that a tensor may be stored under: first Megatron's usual one, then those of other flags or kernels."""
    if rule.layer is None:
        return [TensorKey(rule.name, (), rule.shape)]
    index: Shape = ()
    shape = rule.shape
    if model.experts and rule.expert is not None:
        index, shape = (rule.expert,), (model.experts.number, *shape)
    per_layer = [TensorKey(f"decoder.layers.{rule.layer}.{name}", index, shape) for name in rule.names]
    stacked = [
        TensorKey(f"decoder.layers.{name}", (rule.layer, *index), (model.num_layers, *shape)) for name in rule.names
    ]
    are_alike = len(model.kinds) == 2  # Only then does Megatron stack the layers.
    return stacked + per_layer if are_alike else per_layer


def write_boxes(folder: Path, rank: int, boxes: Iterable[tuple[TensorKey, Box]]) -> list[WrittenChunk]:
    """Writes one rank's file. Each element of a key must be in exactly one box of one rank."""
    name, written = f"__{rank}_0.distcp", []
    with (folder / name).open("wb") as file:
        for place, box in boxes:
            tensor, start = box.tensor.cpu(), file.tell()
            if tensor.untyped_storage().nbytes() != tensor.nbytes:  # torch would save a view's whole base tensor.
                tensor = tensor.clone()
            shape = torch.Size((1,) * len(place.index) + tensor.shape)
            torch.save(tensor.reshape(shape), file)
            chunk = ChunkStorageMetadata(torch.Size(place.index + box.corner), shape)
            written.append(WrittenChunk(place, tensor.dtype, chunk, _StorageInfo(name, start, file.tell() - start)))
        file.flush()
        os.fsync(file.fileno())
    return written


def write_metadata(folder: Path, written: Iterable[WrittenChunk]) -> None:
    """Writes the index of all ranks' chunks, which makes the folder a checkpoint."""
    tensors: dict[str, TensorStorageMetadata] = {}
    results = []
    for each in written:
        key = each.place.key
        if key not in tensors:
            tensors[key] = TensorStorageMetadata(TensorProperties(each.dtype), torch.Size(each.place.stacked_shape), [])
        index = MetadataIndex(key, each.chunk.offsets, len(tensors[key].chunks))
        tensors[key].chunks.append(each.chunk)
        results.append(WriteResult(index, each.where.length, each.where))
    torch.save({}, folder / "common.pt")
    FileSystemWriter(folder).finish(Metadata({**tensors}), [results])
    (folder / "metadata.json").write_text(json.dumps(BACKENDS))


class CheckpointReader:
    """Reads a checkpoint of this model, saved in any layout. Raises InputError if it is another model's."""

    def __init__(self, path: Path, model: Architecture, lora: Lora | None = None) -> None:
        """With `lora`, it may be a checkpoint of that adapter alone."""
        self._path = path
        try:
            with (path / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
        except (ValueError, EOFError, AttributeError, ImportError, pickle.UnpicklingError) as error:
            raise self._error(
                f"is damaged, or was written by a newer torch than {torch.__version__}: {error}"
            ) from None
        entries = metadata.state_dict_metadata.items()
        self._tensors = {key: entry for key, entry in entries if isinstance(entry, TensorStorageMetadata)}
        self._storage = metadata.storage_data
        self._chunks: dict[str, dict[Shape, list[ChunkStorageMetadata]]] = {}
        self.is_adapter = any(key.endswith(".lora_A") for key in self._tensors)
        self.has_muon = any(key.startswith(f"{OPTIMIZER}state.momentum.") for key in self._tensors)
        if self.is_adapter and not lora:
            raise self._error("holds only a LoRA adapter. `tandem export` merges it into a model")
        table = adapter_rules(model, lora) if lora and self.is_adapter else rules(model)
        self.places = {rule: self._find(model, rule) for rule in table}
        used = {place.key for place in self.places.values()}
        if unused := sorted(key for key in self._tensors.keys() - used if not _is_not_a_weight(key)):
            raise self._error(f"is of another model: this one has no {unused[0]}")

    def has(self, place: TensorKey) -> bool:
        return place.key in self._tensors

    def dtype(self, place: TensorKey) -> torch.dtype:
        return self._tensors[place.key].properties.dtype

    def whole(self, rule: Rule) -> Tensor:
        tensor = torch.empty(rule.shape, dtype=self.dtype(self.places[rule]))
        self.fill(self.places[rule], [Box.whole(tensor)])
        return tensor

    def fill(self, place: TensorKey, boxes: Sequence[Box]) -> None:
        """Fills the boxes from the checkpoint, and reads only the chunks that they overlap."""
        depth, num_missing = len(place.index), sum(box.tensor.numel() for box in boxes)
        for chunk in self._chunks_at(place):
            corner = tuple(chunk.offsets[depth:])
            if any(_overlap(corner, chunk.sizes[depth:], box) for box in boxes):
                within = tuple(at - first for at, first in zip(place.index, chunk.offsets, strict=False))
                source = Box(corner, self._load(place.key, chunk)[within])
                num_missing -= sum(copy_overlap(source, box) for box in boxes)
        if num_missing:
            raise self._error(f"is damaged: it lacks a part of {place.key}")

    def _find(self, model: Architecture, rule: Rule) -> TensorKey:
        candidates = places(model, rule)
        place = next(filter(self.has, candidates), candidates[0])
        found, wanted = tuple(self._tensors[place.key].size) if self.has(place) else (), place.stacked_shape
        may_be_padded = found and rule.split == "vocabulary" and found[0] % VOCABULARY_MULTIPLE == 0
        if found != wanted and not (may_be_padded and found[0] > wanted[0] and found[1:] == wanted[1:]):
            raise self._error(f"is of another model: its {place.key} is {found or 'missing'}, and this one's {wanted}")
        return place

    def _chunks_at(self, place: TensorKey) -> list[ChunkStorageMetadata]:
        """The chunks of one layer or expert. They are indexed, since searching a stack for each would be quadratic."""
        if place.key not in self._chunks:
            self._chunks[place.key] = by_index = defaultdict[Shape, list[ChunkStorageMetadata]](list)
            for chunk in self._tensors[place.key].chunks:
                sides = zip(chunk.offsets[: len(place.index)], chunk.sizes, strict=False)
                for index in itertools.product(*(range(first, first + size) for first, size in sides)):
                    by_index[index].append(chunk)
        return self._chunks[place.key][place.index]

    def _load(self, key: str, chunk: ChunkStorageMetadata) -> Tensor:
        where = self._storage[MetadataIndex(key, chunk.offsets)]
        try:
            with (self._path / where.relative_path).open("rb") as file:
                part: Any = _create_file_view(file, where.offset, where.length)
                return torch.load(part, map_location="cpu", weights_only=True).reshape(chunk.sizes)
        except (FileNotFoundError, EOFError, pickle.UnpicklingError, RuntimeError) as error:
            torch.empty(where.length, dtype=torch.uint8)  # If memory ran out, this raises too, and says so.
            raise self._error(f"is damaged: {where.relative_path} is missing, cut short or overwritten") from error

    def _error(self, problem: str) -> InputError:
        return InputError(f"The checkpoint {self._path} {problem}.")


class _Properties:
    """torch 2.15 pickles one more of a tensor's properties than earlier versions unpickle. We need only the first."""

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = state[0]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Properties if name == TensorProperties.__name__ else super().find_class(module, name)


def _is_not_a_weight(key: str) -> bool:
    return OPTIMIZER in key or "_extra_state" in key or key.startswith(("mtp.", CRITIC))


def _overlap(corner: Shape, shape: Sequence[int], box: Box) -> bool:
    sides = zip(corner, shape, box.corner, box.tensor.shape, strict=True)
    return all(first < other + other_size and other < first + size for first, size, other, other_size in sides)
