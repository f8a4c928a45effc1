"""Reserves a run's GPUs, and finds out which ones it got."""

import itertools
import random
import time

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster.gpu_assignment import Slot
from actors.cluster.placement import ActorNames, Reservation, find_group
from actors.cluster.remote import Poll, wait_all
from tandem.plan import Plan
from tandem.system import storage
from tandem.system.errors import RunError
from tandem.system.messages import say

PROBE_SECONDS = 300


def reserve(plan: Plan, poll: Poll) -> tuple[Reservation, Reservation | None]:
    """Returns the trainer's reservation, which ends with the job, and the servers'. If colocated, they are the same."""
    layout, names = plan.layout, ActorNames(plan)
    if (kept := find_group(names.servers)) and not kept.wait(1):  # A killed job's request that was never met.
        ray.util.remove_placement_group(kept)
        kept = None
    if stale := find_group(names.trainer):
        ray.util.remove_placement_group(stale)

    sizes = {names.trainer: layout.trainer_bundles, names.servers: layout.server_bundles}
    groups = {names.servers: kept} if kept else {}
    groups |= _place_groups(plan, {name: each for name, each in sizes.items() if each and name not in groups}, poll)
    reserved = {name: Reservation(group, _slots(group, sizes[name], poll)) for name, group in groups.items()}
    return reserved.get(names.trainer) or reserved[names.servers], reserved.get(names.servers)


def _place_groups(plan: Plan, wanted: dict[str, list[int]], poll: Poll) -> dict[str, PlacementGroup]:
    cluster, names = plan.config.cluster, ActorNames(plan)
    deadline = time.monotonic() + cluster.wait_minutes * 60
    strategy = "SPREAD" if plan.layout.device == "cpu" and cluster.nodes > 1 else "PACK"  # GPUs spread by themselves.

    def placed(group: PlacementGroup, until: float) -> bool:
        while not (ready := group.wait(1)) and time.monotonic() < until:
            poll()
        return ready

    for turn in itertools.count():
        # Two runs can deadlock with half their GPUs each, so each releases its half and retries, unless nodes may come.
        until = deadline if cluster.autoscale else min(deadline, time.monotonic() + random.uniform(2, 6))
        groups = {}
        for name, sizes in wanted.items():
            bundles, lifetime = list(map(plan.layout.resources, sizes)), "detached" if name == names.servers else None
            if name == names.trainer and storage.needs_commits():  # Rank 0 publishes, so it sits beside the job.
                bundles[0]["node:__internal_head__"] = 0.001
            groups[name] = ray.util.placement_group(bundles, strategy, name=name, lifetime=lifetime)
            if not cluster.autoscale and not placed(groups[name], until):  # One by one: the trainer's come first.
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


def _slots(group: PlacementGroup, sizes: list[int], poll: Poll) -> list[Slot]:
    """Lists the GPUs by node (the job's first) and device. Ray fills bundles in any order, so a task asks each."""
    gpus: list[list[str | None]] = [[None] * size for size in sizes]
    if "GPU" in group.bundle_specs[0]:
        probe = ray.remote(num_cpus=0)(lambda: list(map(str, ray.get_gpu_ids())))
        calls = [
            probe.options(num_gpus=size, scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote()
            for index, size in enumerate(sizes)
        ]
        gpus = wait_all(calls, "asking which GPUs the run has", PROBE_SECONDS, poll)
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    slots = [Slot(nodes[bundle], bundle, gpu) for bundle, each in enumerate(gpus) for gpu in each]
    here = ray.get_runtime_context().get_node_id()
    return sorted(slots, key=lambda s: (s.node != here, _natural(addresses[s.node]), s.node, _natural(s.gpu or "")))


def _natural(text: str) -> list[tuple[int, str]]:
    """Sorts 10 after 9, also within an address."""
    return [(len(part), part) for part in text.split(".")]
