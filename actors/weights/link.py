"""What trainer and session agree on so that weights can flow. The session reads this too, so it has no torch."""

import math
from dataclasses import dataclass

from tandem.models.architecture import Architecture
from tandem.models.served import travels_with_last
from tandem.models.table import Shape, tensor_shapes

GROUP_NAME = "tandem"
JOIN_SECONDS = 20
"""Both sides begin to join at the same moment, so one that takes longer is dead."""

Bucket = dict[str, Shape]
Checksums = list[dict[str, str]]
"""For each tensor-parallel rank, by name."""


@dataclass(frozen=True)
class Sharding:
    """How a server divides a tensor among its ranks."""

    size: int = 1
    mlp_multiple: int = 1
    """It pads a rank's share of an MLP with zeros to a multiple of this."""


@dataclass(frozen=True)
class Link:
    """A broadcast group in which the trainer is rank 0, and the servers' ranks follow."""

    address: str
    port: int
    backend: str
    size: int


def buckets_of(model: Architecture, dtype: str, num_bytes: int) -> list[Bucket]:
    return make_buckets(tensor_shapes(model), num_bytes // (4 if dtype == "float32" else 2))


def make_buckets(shapes: dict[str, Shape], limit: int) -> list[Bucket]:
    """In order. A server holds one bucket at a time beside its model; a larger tensor travels alone."""
    buckets: list[Bucket] = []
    size = 0
    for name, shape in shapes.items():
        size += math.prod(shape)
        if not buckets or (size > limit and not travels_with_last(name)):
            buckets.append({})
            size = math.prod(shape)
        buckets[-1][name] = shape
    return buckets
