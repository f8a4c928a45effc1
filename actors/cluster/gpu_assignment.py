"""Which rank and which server gets which GPU. It follows the order of the nodes, and of the devices on each."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.planner.layout import Layout


@dataclass(frozen=True)
class Slot:
    """A GPU of a placement group, or without GPUs the room for one process."""

    node: str
    bundle: int
    gpu: str | None


@dataclass(frozen=True)
class GpuAssignment:
    """What one process has, all on one node."""

    bundle: int
    slots: tuple[int, ...]
    gpus: tuple[str, ...]


def seat_ranks(slots: Sequence[Slot], layout: Layout) -> list[GpuAssignment]:
    """Only on a CPU are there more ranks than slots."""
    return [_seat(slots, [rank % len(slots)]) for rank in range(layout.num_ranks)]


def seat_servers(slots: Sequence[Slot], layout: Layout) -> list[list[GpuAssignment]]:
    """For each server, a seat on each of its nodes. The largest choose first, so that the small ones fill the gaps."""
    free: dict[str, list[int]] = {}
    for index, slot in enumerate(slots):
        free.setdefault(slot.node, []).append(index)
    seats: list[list[GpuAssignment]] = [[] for _ in layout.server_sizes]
    for server, size in sorted(enumerate(layout.server_sizes), key=lambda each: -each[1]):
        for part in layout.parts(size):
            indices = next(each for each in free.values() if len(each) >= part)
            seats[server].append(_seat(slots, indices[:part]))
            del indices[:part]
    return seats


def _seat(slots: Sequence[Slot], indices: list[int]) -> GpuAssignment:
    gpus = tuple(gpu for index in indices if (gpu := slots[index].gpu) is not None)
    return GpuAssignment(slots[indices[0]].bundle, tuple(indices), gpus)
