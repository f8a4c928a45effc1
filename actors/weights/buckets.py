"""Divides a model's tensors into buckets of bounded size, for a weight sync or for the files of a model."""

import math

from tandem.models.architecture import Architecture
from tandem.models.rule import Shape
from tandem.models.served import needs_previous_tensor
from tandem.models.table import tensor_shapes

Bucket = dict[str, Shape]


def buckets_of(model: Architecture, dtype: str, num_bytes: int) -> list[Bucket]:
    return make_buckets(tensor_shapes(model), num_bytes // (4 if dtype == "float32" else 2))


def make_buckets(shapes: dict[str, Shape], limit: int) -> list[Bucket]:
    """Fills buckets of up to `limit` elements, in order. A larger tensor gets a bucket of its own."""
    buckets: list[Bucket] = []
    size = 0
    for name, shape in shapes.items():
        size += math.prod(shape)
        if not buckets or (size > limit and not needs_previous_tensor(name)):
            buckets.append({})
            size = math.prod(shape)
        buckets[-1][name] = shape
    return buckets
