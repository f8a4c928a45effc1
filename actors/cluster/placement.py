"""Ray's side of a run: its names, and where its actors go."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from actors.cluster.gpu_assignment import GpuAssignment, Slot
from actors.cluster.waiting import results
from tandem.plan import Plan
from tandem.system import storage
from tandem.system.environment import python_path, safe_for_ray
from tandem.system.errors import RunError


@dataclass(frozen=True)
class ActorNames:
    """By these, a later job of the same run finds what an earlier one left running."""

    run: str

    @classmethod
    def of(cls, plan: Plan) -> "ActorNames":
        return cls(plan.folder.key)

    @property
    def owner(self) -> str:
        return f"{self.run}-owner"

    @property
    def warden(self) -> str:
        return f"{self.run}-warden"

    @property
    def trainer(self) -> str:
        return f"{self.run}-trainer"

    @property
    def servers(self) -> str:
        return f"{self.run}-servers"

    @property
    def session(self) -> str:
        return f"{self.run}-session"

    @property
    def keepers(self) -> str:
        """Like `ranks`, it is how the names of several begin."""
        return f"{self.run}-keeper-"

    @property
    def ranks(self) -> str:
        return f"{self.run}-rank-"


@dataclass(frozen=True)
class Reservation:
    group: PlacementGroup
    slots: list[Slot]


def find_group(name: str) -> PlacementGroup | None:
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    return None


def find_actor(name: str) -> Any:
    with suppress(ValueError):
        return ray.get_actor(name)
    return None


def end_actor(name: str) -> None:
    """Returns once the name is free."""
    if actor := find_actor(name):
        ray.kill(actor)
    deadline = time.monotonic() + 60
    while find_actor(name):
        if time.monotonic() > deadline:
            raise RunError(f"Ray's actor {name} is still there a minute after it was killed.")
        time.sleep(0.05)


def actors_named(beginning: str) -> list[str]:
    return sorted(name for name in ray.util.list_named_actors() if name.startswith(beginning))


def end_actors(beginning: str) -> None:
    for name in actors_named(beginning):
        end_actor(name)


def try_to_own(names: ActorNames) -> PlacementGroup | None:
    """A named group of no real size. Ray gives a name to one process at a time, and frees it when that one dies."""
    with suppress(ray.exceptions.RaySystemError):  # Another took the name just now.
        return None if find_group(names.owner) else ray.util.placement_group([{"memory": 1}], name=names.owner)
    return None


def options(plan: Plan, room: Reservation | None = None, seat: GpuAssignment | None = None) -> dict[str, Any]:
    """For an actor of this run: on a seat's node, or anywhere. The room holds the GPUs, and we share them out."""
    chosen: dict[str, Any] = {"runtime_env": {"env_vars": safe_for_ray(plan.env)}, "num_cpus": 0}
    if room and seat:
        chosen["scheduling_strategy"] = PlacementGroupSchedulingStrategy(room.group, seat.bundle)
    elif storage.needs_commits():  # Only on the job's node is the run folder current.
        chosen["scheduling_strategy"] = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    return chosen


def show_to_other_nodes(*folders: Path) -> None:
    """On storage that needs commits. Nothing on those nodes may be using the folders."""
    if not storage.needs_commits():
        return
    storage.commit(*folders)
    here, reload = (
        ray.get_runtime_context().get_node_id(),
        ray.remote(num_cpus=0, runtime_env={"env_vars": python_path(os.environ)})(storage.reload),
    )
    others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    calls = [
        reload.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote(*folders)
        for node in others
    ]
    results(calls, "reloading the volumes", storage.SECONDS)
