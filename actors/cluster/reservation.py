"""Reserves a run's GPUs, and finds out which ones it got."""

import itertools
import random
import time

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster.gpu_assignment import Slot
from actors.cluster.placement import ActorNames, Reservation, find_group
from actors.cluster.waiting import Meanwhile, results
from tandem.plan import Plan
from tandem.system import storage
from tandem.system.errors import RunError
from tandem.system.messages import say

PROBE_SECONDS = 300


def reserve(plan: Plan, meanwhile: Meanwhile) -> tuple[Reservation, Reservation | None]:
    """GPUs for the trainer, freed with the job, and for our servers, which outlive it. Colocated runs share one."""
    layout, names = plan.layout, ActorNames.of(plan)
    if (kept := find_group(names.servers)) and not kept.wait(1):  # A killed job's request that was never met.
        ray.util.remove_placement_group(kept)
        kept = None
    if deposed := find_group(names.trainer):
        ray.util.remove_placement_group(deposed)

    sizes = {names.trainer: layout.trainer_bundles, names.servers: layout.server_bundles}
    groups = {names.servers: kept} if kept else {}
    groups |= _wait_for_turn(plan, {name: own for name, own in sizes.items() if own and name not in groups}, meanwhile)
    rooms = {name: Reservation(group, _slots(group, sizes[name], meanwhile)) for name, group in groups.items()}
    return rooms.get(names.trainer) or rooms[names.servers], rooms.get(names.servers)


def _wait_for_turn(plan: Plan, wanted: dict[str, list[int]], meanwhile: Meanwhile) -> dict[str, PlacementGroup]:
    cluster, names = plan.config.cluster, ActorNames.of(plan)
    deadline = time.monotonic() + cluster.wait_minutes * 60
    strategy = "SPREAD" if plan.layout.device == "cpu" and cluster.nodes > 1 else "PACK"  # GPUs spread by themselves.

    def placed(group: PlacementGroup, until: float) -> bool:
        while not (ready := group.wait(1)) and time.monotonic() < until:
            meanwhile()
        return ready

    for turn in itertools.count():
        # Two runs may each get half of what they need. So each lets go after a while, unless nodes are to come.
        until = deadline if cluster.autoscale else min(deadline, time.monotonic() + random.uniform(2, 6))
        groups = {}
        for name, sizes in wanted.items():
            bundles, lifetime = list(map(plan.layout.resources, sizes)), "detached" if name == names.servers else None
            if name == names.trainer and storage.needs_commits():  # Rank 0 publishes, so it sits beside the job.
                bundles[0]["node:__internal_head__"] = 0.001
            groups[name] = ray.util.placement_group(bundles, strategy, name=name, lifetime=lifetime)
            if not cluster.autoscale and not placed(groups[name], until):  # In turn, so the trainer's GPUs come first.
                break
        if len(groups) == len(wanted) and all(placed(group, until) for group in groups.values()):
            break
        for group in groups.values():
            ray.util.remove_placement_group(group)
        if time.monotonic() > deadline:
            raise RunError(f"Gave up after {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        if turn == 0:
            say(f"Waiting up to {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        time.sleep(random.uniform(0, 2))
    return groups


def _shortage(plan: Plan) -> str:
    layout, total = plan.layout, ray.cluster_resources()
    need = layout.resources(sum(layout.trainer_bundles + layout.server_bundles))
    return (
        f"There is no room for {' and '.join(f'{amount:g} {resource}' for resource, amount in need.items())}, on a "
        f"cluster of {total.get('GPU', 0):g} GPU and {total.get('CPU', 0):g} CPU. `tandem status` shows which runs "
        "hold them."
    )


def _slots(group: PlacementGroup, sizes: list[int], meanwhile: Meanwhile) -> list[Slot]:
    """By node, the job's first, and by device. Ray fills bundles in no set order, and only a task can tell its GPUs."""
    gpus: list[list[str | None]] = [[None] * size for size in sizes]
    if "GPU" in group.bundle_specs[0]:
        probe = ray.remote(num_cpus=0)(lambda: list(map(str, ray.get_gpu_ids())))
        calls = [
            probe.options(num_gpus=size, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index, size in enumerate(sizes)
        ]
        gpus = results(calls, "asking which GPUs the run has", PROBE_SECONDS, meanwhile)
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    slots = [Slot(nodes[bundle], bundle, gpu) for bundle, own in enumerate(gpus) for gpu in own]
    here = ray.get_runtime_context().get_node_id()
    return sorted(
        slots, key=lambda slot: (slot.node != here, _natural(addresses[slot.node]), slot.node, _natural(slot.gpu or ""))
    )


def _natural(text: str) -> list[tuple[int, str]]:
    """Sorts 10 after 9, also within an address."""
    return [(len(part), part) for part in text.split(".")]
