"""Host memory that outlives the ranks and the job. It has no name in any file system, and ends with its actor."""

import os
from collections.abc import Sequence
from pathlib import Path

from actors.cluster import placement
from actors.cluster.placement import ActorNames
from actors.cluster.remote import Actor, Poll, ProcessDied, TimedOut, wait_all
from tandem.plan import Plan

OPEN_SECONDS = 20


class HostMemory:
    """A detached actor on each of the trainer's nodes. It holds a file in memory for each rank there."""

    def __init__(self) -> None:
        self._files: dict[int, int] = {}

    def files_for(self, ranks: list[int]) -> dict[int, Path]:
        """Returns a path by which each rank can open its file, and frees the files of all other ranks."""
        for rank in self._files.keys() - set(ranks):
            os.close(self._files.pop(rank))
        self._files |= {rank: os.memfd_create(f"tandem-rank-{rank}") for rank in ranks if rank not in self._files}
        return {rank: Path(f"/proc/{os.getpid()}/fd/{file}") for rank, file in self._files.items()}


def memory_files(plan: Plan, nodes: Sequence[str], poll: Poll) -> list[Path]:
    """Returns a file for each rank, given each rank's node, or none if the run goes without."""
    prefix = ActorNames(plan).host_memory
    used = {f"{prefix}{node}": node for node in nodes if plan.layout.checkpoints_in_memory}
    for name in set(placement.actors_named(prefix)) - set(used):
        placement.end_actor(name)
    for _ in range(2 if used else 0):
        calls = []
        for name, node in used.items():
            options = placement.options(plan) | {"name": name, "lifetime": "detached", "get_if_exists": True}
            actor = Actor.start(options | {"scheduling_strategy": placement.on_node(node)}, HostMemory)
            calls.append(actor.submit(HostMemory.files_for, [rank for rank, its in enumerate(nodes) if its == node]))
        try:
            by_node = wait_all(calls, "opening the checkpoint in memory", OPEN_SECONDS, poll)
            return [file for _, file in sorted(each for files in by_node for each in files.items())]
        except (ProcessDied, TimedOut):
            placement.end_actors(prefix)
    return []
