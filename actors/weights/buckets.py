"""Divides a model's tensors into buckets of bounded size, for a weight sync or for the files of a model."""

import math

from tandem.models.architecture import Architecture
from tandem.models.rule import Shape
from tandem.models.served import needs_previous_tensor
from tandem.models.table import FP8_BLOCK, FP8_MATRIX, FP8_SCALE, tensor_shapes

Bucket = dict[str, Shape]


def buckets_of(model: Architecture, dtype: str, num_bytes: int) -> list[Bucket]:
    buckets = make_buckets(tensor_shapes(model), num_bytes // (4 if dtype == "float32" else 2))
    return [each | _scales(each) for each in buckets] if dtype == "fp8" else buckets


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


def _scales(bucket: Bucket) -> Bucket:
    matrices = {name: shape for name, shape in bucket.items() if name.endswith(FP8_MATRIX)}
    return {name + FP8_SCALE: tuple(size // FP8_BLOCK for size in shape) for name, shape in matrices.items()}
