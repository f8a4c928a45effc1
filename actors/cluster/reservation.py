"""Reserves a run's GPUs, and finds out which ones it got."""

import itertools
import random
import time
from contextlib import suppress

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster.gpu_assignment import Slot
from actors.cluster.placement import ActorNames, Reservation, find_group, nodes_of, remove_group
from actors.cluster.remote import Poll, ProcessDied, wait_all
from tandem.plan import Plan
from tandem.system import storage
from tandem.system.errors import RunError
from tandem.system.messages import say

PROBE_SECONDS = 300


def reserve(plan: Plan, poll: Poll) -> Reservation | None:
    """Places the groups that the run lacks. Returns the trainer's GPUs, which a colocated run's servers use too."""
    layout, names = plan.layout, ActorNames(plan)
    remove_group(names.trainer)
    if layout.colocated:
        name, sizes = names.servers, {names.servers: layout.server_bundles}
    else:
        name, sizes = names.trainer, {names.trainer: layout.trainer_bundles}
        largest_first = sorted(layout.started_servers.items(), key=lambda each: -each[1])
        sizes |= {names.server_group(key): layout.parts(size) for key, size in largest_first}
    _place_groups(plan, {name: each for name, each in sizes.items() if each and not find_group(name)}, poll)
    if not (group := find_group(name)):
        return None
    slots, here = slots_of(plan, group, poll), ray.get_runtime_context().get_node_id()
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    slots.sort(key=lambda slot: (slot.node != here, natural(addresses[slot.node]), slot.node, natural(slot.gpu or "")))
    return Reservation(group, slots)


def request_group(plan: Plan, name: str, sizes: list[int], beside: str | None = None) -> PlacementGroup:
    """Asks for bundles of these sizes without waiting. A single one goes on the node `beside`, if that has room."""
    layout, is_trainers = plan.layout, name == ActorNames(plan).trainer
    bundles = list(map(layout.resources, sizes))
    # A run that listens on loopback can't use a node that joins later. Rank 0 publishes, so it sits beside the job.
    for bundle in bundles if plan.one_node else bundles[: is_trainers and storage.needs_commits()]:
        bundle["node:__internal_head__"] = 0.001
    lifetime = None if is_trainers else "detached"
    if len(bundles) == 1 and (beside or not _spreads(plan)):
        return ray.util.placement_group(bundles, "STRICT_PACK", name, lifetime, _soft_target_node_id=beside)
    return ray.util.placement_group(bundles, "SPREAD" if _spreads(plan) else "PACK", name, lifetime)


def slots_of(plan: Plan, group: PlacementGroup, poll: Poll) -> list[Slot]:
    """Lists the GPUs of the trainer's group on nodes that answer. Ray takes a while to notice a lost node."""
    deadline = time.monotonic() + PROBE_SECONDS
    while time.monotonic() < deadline:
        with suppress(ProcessDied):
            return _probe(plan, group, poll)
        time.sleep(0.5)
    raise RunError(f"Gave up after {PROBE_SECONDS} seconds of asking which GPUs the run has.")


def _probe(plan: Plan, group: PlacementGroup, poll: Poll) -> list[Slot]:
    """Ray fills bundles in any order, so a task asks each."""
    layout, nodes = plan.layout, nodes_of(group)
    sizes, on_gpus = layout.trainer_bundles or layout.server_bundles, layout.device == "cuda"

    def check() -> None:
        poll()
        if nodes_of(group) != nodes:
            raise ProcessDied("The nodes have changed.")

    probe, calls = ray.remote(num_cpus=0, max_retries=0)(lambda: list(map(str, ray.get_gpu_ids()))), {}
    for bundle in nodes if on_gpus or not plan.one_node else ():
        strategy = PlacementGroupSchedulingStrategy(group, bundle)
        calls[bundle] = probe.options(num_gpus=sizes[bundle] * on_gpus, scheduling_strategy=strategy).remote()
    # None is ever cancelled: Ray 2.61 aborts the job if a task finishes at that moment.
    found = wait_all(list(calls.values()), "asking which GPUs the run has", PROBE_SECONDS, check)
    gpus = dict(zip(calls, found, strict=True))
    return [Slot(node, each, gpu) for each, node in nodes.items() for gpu in gpus.get(each) or [None] * sizes[each]]


def _place_groups(plan: Plan, wanted: dict[str, list[int]], poll: Poll) -> None:
    cluster = plan.config.cluster
    deadline = time.monotonic() + cluster.wait_minutes * 60

    def placed(group: PlacementGroup, until: float) -> bool:
        while not (ready := group.wait(1)) and time.monotonic() < until:
            poll()
        return ready

    for turn in itertools.count():
        # Two runs can deadlock with half their GPUs each, so each releases its half and retries, unless nodes may come.
        until = deadline if cluster.autoscale else min(deadline, time.monotonic() + random.uniform(2, 6))
        groups, last_node = [], None
        for name, sizes in wanted.items():
            groups.append(group := request_group(plan, name, sizes, beside=last_node))
            if not cluster.autoscale:  # One by one: the trainer's come first, and a node is filled before the next.
                if not placed(group, until):
                    break
                last_node = nodes_of(group).get(len(sizes) - 1)
                if _spreads(plan):  # Ray spreads the bundles of one group, but may put several groups on one node.
                    nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])
                    last_node = next((each for each in nodes if each > (last_node or "")), nodes[0])
        if len(groups) == len(wanted) and all(placed(group, until) for group in groups):
            return
        for group in groups:
            ray.util.remove_placement_group(group)
        if time.monotonic() > deadline:
            raise RunError(f"Gave up after {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        if turn == 0:
            say(f"Waiting up to {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        time.sleep(random.uniform(0, 2))


def _spreads(plan: Plan) -> bool:
    """GPUs spread by themselves."""
    return plan.layout.device == "cpu" and plan.layout.num_nodes > 1


def _shortage(plan: Plan) -> str:
    layout, total = plan.layout, ray.cluster_resources()
    need = layout.resources(sum(layout.trainer_bundles + layout.server_bundles))
    return (
        f"There is no room for {' and '.join(f'{amount:g} {resource}' for resource, amount in need.items())}, on a "
        f"cluster of {total.get('GPU', 0):g} GPU and {total.get('CPU', 0):g} CPU. `tandem status` shows which runs "
        "hold them."
    )


def natural(text: str) -> list[tuple[int, str]]:
    """Sorts 10 after 9, also within an address."""
    return [(len(part), part) for part in text.split(".")]
