"""A bucket as one tensor of bytes, in the form of SGLang's `flattened_bucket`: its tensors lie end to end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from actors.weights.buckets import Bucket
from tandem.models.table import tensor_dtype


class FlatTensor(NamedTuple):
    name: str
    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def entries(bucket: Bucket, dtype: str) -> list[FlatTensor]:
    return [FlatTensor(name, shape, getattr(torch, tensor_dtype(name, dtype))) for name, shape in bucket.items()]


def num_bytes(listed: Sequence[FlatTensor]) -> int:
    return sum(entry.num_bytes for entry in listed)


def views(flat: Tensor, listed: Sequence[FlatTensor]) -> dict[str, Tensor]:
    parts = flat.split([entry.num_bytes for entry in listed])
    return {entry.name: part.view(entry.dtype).view(entry.shape) for entry, part in zip(listed, parts, strict=True)}
