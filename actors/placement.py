"""Ray's side of a run: its names, and its reserved resources."""

import itertools
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.environment import safe_for_ray
from tandem.errors import RunError
from tandem.messages import say
from tandem.plan import Plan


@dataclass(frozen=True)
class Names:
    """By these, a later job of the same run finds what an earlier one left running."""

    run: str

    @classmethod
    def of(cls, plan: Plan) -> "Names":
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

    def keeper(self, index: int) -> str:
        return f"{self.run}-keeper-{index}"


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


def try_to_own(names: Names) -> PlacementGroup | None:
    """A named group of no real size. Ray gives a name to one process at a time, and frees it when that one dies."""
    with suppress(ray.exceptions.RaySystemError):  # Another took the name just now.
        return None if find_group(names.owner) else ray.util.placement_group([{"memory": 1}], name=names.owner)
    return None


def reserve(plan: Plan, meanwhile: Callable[[], object]) -> tuple[PlacementGroup, PlacementGroup]:
    """Room for the trainer, which ends with the job, and for the servers, which outlives it."""
    layout, cluster, names = plan.layout, plan.config.cluster, Names.of(plan)
    kept, deadline = find_group(names.servers), time.monotonic() + cluster.wait_minutes * 60
    if kept and not kept.wait(1):  # A killed job's request that was never met.
        ray.util.remove_placement_group(kept)
        kept = None
    if deposed := find_group(names.trainer):
        ray.util.remove_placement_group(deposed)

    def placed(group: PlacementGroup, until: float) -> bool:
        while not (ready := group.wait(1)) and time.monotonic() < until:
            meanwhile()
        return ready

    for turn in itertools.count():
        trainer = ray.util.placement_group([layout.bundle] * layout.num_ranks, name=names.trainer)
        bundles = [layout.bundle] * layout.num_servers
        servers = kept or ray.util.placement_group(bundles, name=names.servers, lifetime="detached")
        # Two runs may each get half of what they need. So each lets go after a while, unless nodes are to come.
        until = deadline if cluster.autoscale else min(deadline, time.monotonic() + random.uniform(2, 6))
        if placed(trainer, until) and placed(servers, until):
            break
        for group in [trainer] if kept else [trainer, servers]:
            ray.util.remove_placement_group(group)
        if time.monotonic() > deadline:
            raise RunError(f"Gave up after {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        if turn == 0:
            say(f"Waiting up to {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        time.sleep(random.uniform(0, 2))
    return trainer, servers


def _shortage(plan: Plan) -> str:
    layout, total = plan.layout, ray.cluster_resources()
    size = " and ".join(f"{amount:g} {resource}" for resource, amount in layout.bundle.items())
    return (
        f"There is no room for {layout.num_ranks + layout.num_servers} processes of {size} each, on a cluster of "
        f"{total.get('GPU', 0):g} GPU and {total.get('CPU', 0):g} CPU. `tandem status` shows which runs hold them."
    )


def options(plan: Plan, group: PlacementGroup | None = None, index: int = 0) -> dict[str, Any]:
    """For an actor of this run: in a bundle of `group`, or anywhere."""
    chosen: dict[str, Any] = {"runtime_env": {"env_vars": safe_for_ray(plan.env)}, "num_cpus": 0}
    if group is not None:
        chosen["num_cpus"], chosen["num_gpus"] = plan.layout.bundle["CPU"], plan.layout.bundle.get("GPU", 0)
        chosen["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index)
    return chosen
