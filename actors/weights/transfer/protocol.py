"""What both sides of a weight sync agree on. The session and the job import this, so it imports no torch."""

from dataclasses import dataclass

from tandem.system.errors import RunError

GROUP_NAME = "tandem"
JOIN_SECONDS = 20
"""Both sides begin to join at the same moment, so a member that takes longer than this is dead."""

Checksums = list[dict[str, str]]
"""The checksums of each tensor-parallel rank, by tensor name."""


class SyncInterrupted(RunError):
    """A weight sync broke off, for example because a server died. The trainer is unharmed, and can send again."""


@dataclass(frozen=True)
class Sharding:
    """How a server divides a tensor among its ranks."""

    size: int = 1
    mlp_multiple: int = 1
    """The server pads a rank's shard of an MLP with zeros to a multiple of this."""


@dataclass(frozen=True)
class UpdateGroup:
    """A broadcast group in which the trainer is rank 0, and the servers' ranks follow."""

    address: str
    port: int
    backend: str
    size: int
