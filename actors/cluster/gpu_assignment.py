"""Assigns GPUs to ranks and servers, in the order of the nodes and of the devices on each."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.planner.layout import Layout


@dataclass(frozen=True)
class Slot:
    """One GPU of a placement group. On a cluster without GPUs, it stands for one process."""

    node: str
    bundle: int
    gpu: str | None


@dataclass(frozen=True)
class GpuAssignment:
    """The slots of one process, which are all on one node, and their CUDA device ids."""

    bundle: int
    slots: tuple[int, ...]
    devices: tuple[str, ...]


def assign_ranks(slots: Sequence[Slot], layout: Layout) -> list[GpuAssignment]:
    """Gives each rank one slot. Colocated ranks on a CPU may outnumber the slots, and then share them."""
    return [_assign(slots, [rank % len(slots)]) for rank in range(layout.num_ranks)]


def assign_servers(slots: Sequence[Slot], layout: Layout) -> list[list[GpuAssignment]]:
    """Gives each colocated server its slots on each node. The largest go first, so that small ones fill the gaps."""
    free: dict[str, list[int]] = {}
    for index, slot in enumerate(slots):
        free.setdefault(slot.node, []).append(index)
    assigned: list[list[GpuAssignment]] = [[] for _ in layout.started_sizes]
    for server, size in sorted(enumerate(layout.started_sizes), key=lambda each: -each[1]):
        for part in layout.parts(size):
            indices = next(each for each in free.values() if len(each) >= part)
            assigned[server].append(_assign(slots, indices[:part]))
            del indices[:part]
    return assigned


def _assign(slots: Sequence[Slot], indices: list[int]) -> GpuAssignment:
    gpus = tuple(gpu for index in indices if (gpu := slots[index].gpu) is not None)
    return GpuAssignment(slots[indices[0]].bundle, tuple(indices), gpus)
