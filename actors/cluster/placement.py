"""Names, finds, places and ends a run's Ray actors and placement groups."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from actors.cluster.gpu_assignment import Slot
from actors.cluster.killing import kill_actors
from actors.cluster.remote import Actor, wait_all
from tandem.plan import Plan
from tandem.planner.layout import ServerKey
from tandem.system import storage
from tandem.system.environment import python_path, safe_for_ray

on_node = partial(NodeAffinitySchedulingStrategy, soft=False)


class ActorNames:
    """The names of a run's actors and placement groups, by which a later job finds what an earlier one left."""

    def __init__(self, plan: Plan) -> None:
        run = plan.folder.key
        self.owner, self.trainer, self.servers = f"{run}-owner", f"{run}-trainer", f"{run}-servers"  # placement groups
        self.session, self.reaper = f"{run}-session", f"{run}-warden"  # actors
        self.server_actors, self.ranks = f"{run}-keeper-", f"{run}-rank-"  # prefixes of several actors' names
        self.host_memory = f"{run}-memory-"

    def server_group(self, key: ServerKey) -> str:
        """A server that is not colocated has a placement group of its own, so that it can come and go alone."""
        return f"{self.servers}-{key}"

    def server_actor(self, key: ServerKey, node: int | str = "") -> str:
        """Without `node`, it is the prefix of all the server's actors."""
        return f"{self.server_actors}{key}-{node}"


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    slots: list[Slot]


def find_group(name: str) -> PlacementGroup | None:
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    return None


def groups_named(prefix: str) -> list[str]:
    groups = ray.util.placement_group_table().values()
    return [each["name"] for each in groups if each["name"].startswith(prefix) and each["state"] != "REMOVED"]


def remove_group(name: str) -> None:
    if group := find_group(name):
        ray.util.remove_placement_group(group)


def nodes_of(group: PlacementGroup) -> dict[int, str]:
    """Returns the node of each bundle that has one. Ray places those of a lost node again as soon as it has room."""
    table = ray.util.placement_group_table(group)
    return {bundle: node for bundle, node in table["bundles_to_node_id"].items() if node}


def is_placed(group: PlacementGroup) -> bool:
    return ray.util.placement_group_table(group)["state"] == "CREATED"


def find_actor(name: str) -> Actor[Any] | None:
    with suppress(ValueError):
        return Actor(ray.get_actor(name))
    return None


def end_actor(name: str) -> None:
    """Kills the actor if there is one, and returns once its name is free."""
    if actor := find_actor(name):
        kill_actors(actor)


def actors_named(prefix: str) -> list[str]:
    return sorted(name for name in ray.util.list_named_actors() if name.startswith(prefix))


def end_actors(prefix: str) -> None:
    kill_actors(*filter(None, map(find_actor, actors_named(prefix))))


def try_to_own(names: ActorNames) -> PlacementGroup | None:
    """Takes a lock on the run: an empty placement group, whose name Ray gives to one process until that one dies."""
    with suppress(ray.exceptions.RaySystemError):  # Another process took the name just now.
        return None if find_group(names.owner) else ray.util.placement_group([{"memory": 1}], name=names.owner)
    return None


def options(plan: Plan, group: PlacementGroup | None = None, bundle: int = 0) -> dict[str, Any]:
    """Returns Ray's options for an actor. It asks for no GPU: the reservation holds them, and we assign them."""
    chosen: dict[str, Any] = {"runtime_env": {"env_vars": safe_for_ray(plan.env)}, "num_cpus": 0}
    chosen["enable_task_events"] = False  # Ray's head would keep a record of every call, about 70 MiB in 1,000 steps.
    if group:
        chosen["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, bundle)
    elif storage.needs_commits():  # Only on the job's node is the run folder current.
        chosen["scheduling_strategy"] = on_node(ray.get_runtime_context().get_node_id())
    return chosen


def show_to_other_nodes(*folders: Path) -> None:
    """Makes writes visible on the other nodes, if the storage needs commits. They must not be using the folders."""
    if not storage.needs_commits():
        return
    storage.commit(*folders)
    here = ray.get_runtime_context().get_node_id()
    reload = ray.remote(num_cpus=0, runtime_env={"env_vars": python_path(os.environ)})(storage.reload)
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    calls = [reload.options(scheduling_strategy=strategy).remote(*folders) for strategy in map(on_node, others)]
    wait_all(calls, "reloading the volumes", storage.SECONDS)
