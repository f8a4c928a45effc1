"""What trainer and session agree on so that weights can flow. The session reads this too, so it has no torch."""

from dataclasses import dataclass

GROUP_NAME = "tandem"
JOIN_SECONDS = 20
"""Both sides begin to join at the same moment, so one that takes longer is dead."""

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
