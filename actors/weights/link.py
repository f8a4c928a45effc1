"""What trainer and session agree on so that weights can flow. The session reads this too, so it has no torch."""

import math
from dataclasses import dataclass

from tandem.models.weights import Shape

BUCKET_ELEMENTS = 64 << 20
GROUP_NAME = "tandem"
JOIN_SECONDS = 20
"""Both sides begin to join at the same moment, so one that takes longer is dead."""

Bucket = dict[str, Shape]


@dataclass(frozen=True)
class Link:
    """A broadcast group in which the trainer is rank 0 and server i is rank i + 1."""

    address: str
    port: int
    backend: str
    dtype: str
    buckets: list[Bucket]


def make_buckets(shapes: dict[str, Shape], limit: int = BUCKET_ELEMENTS) -> list[Bucket]:
    """In order. A server holds one bucket at a time beside its model; a larger tensor travels alone."""
    buckets: list[Bucket] = []
    size = 0
    for name, shape in shapes.items():
        size += math.prod(shape)
        if not buckets or size > limit:
            buckets.append({})
            size = math.prod(shape)
        buckets[-1][name] = shape
    return buckets
