"""A bucket as one tensor of bytes, in the form of SGLang's `flattened_bucket`: its tensors lie end to end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actors.weights.link import Bucket
from tandem.models.table import tensor_dtype


class Entry(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def entries(bucket: Bucket, dtype: str) -> list[Entry]:
    return [Entry(name, shape, getattr(torch, tensor_dtype(name, dtype))) for name, shape in bucket.items()]


def num_bytes(listed: Sequence[Entry]) -> int:
    return sum(entry.num_bytes for entry in listed)


def views(flat: Tensor, listed: Sequence[Entry]) -> dict[str, Tensor]:
    parts = flat.split([entry.num_bytes for entry in listed])
    return {entry.name: part.view(entry.dtype).view(entry.shape) for entry, part in zip(listed, parts, strict=True)}
