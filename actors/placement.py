"""Ray's side of a run: its names, its reserved resources, and waiting for its actors."""

import hashlib
import itertools
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.environment import safe_for_ray
from tandem.errors import InputError, RunError, TandemError
from tandem.messages import say
from tandem.plan import Plan

CLAIM_SECONDS = 5
"""How long Ray may take to notice that the last job was killed."""


@dataclass(frozen=True)
class Names:
    """By these, a later job of the same run finds what an earlier one left running."""

    run: str

    @classmethod
    def of(cls, plan: Plan) -> "Names":
        return cls(hashlib.sha256(os.fsencode(plan.folder.path)).hexdigest()[:16])

    @property
    def owner(self) -> str:
        return f"{self.run}-owner"

    @property
    def warden(self) -> str:
        return f"{self.run}-warden"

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


@contextmanager
def owning(plan: Plan) -> Iterator[None]:
    """Holds a named group of no real size. Ray gives a name to one job at a time, and frees it when that job dies."""
    name, deadline, claim = Names.of(plan).owner, time.monotonic() + CLAIM_SECONDS, None
    while claim is None:
        if time.monotonic() > deadline:
            raise InputError(f"Another job is training {plan.folder.path}. Stop it, or start a new run with --run.tag.")
        if find_group(name):
            time.sleep(0.25)
            continue
        with suppress(ray.exceptions.RaySystemError):  # Another job took the name just now.
            claim = ray.util.placement_group([{"memory": 1}], name=name)
    try:
        yield
    finally:
        ray.util.remove_placement_group(claim)


def reserve(plan: Plan) -> tuple[PlacementGroup, PlacementGroup]:
    """Room for the trainer, which ends with the job, and for the servers, which outlives it."""
    layout, cluster, name = plan.layout, plan.config.cluster, Names.of(plan).servers
    kept, deadline = find_group(name), time.monotonic() + cluster.wait_minutes * 60
    if kept and not kept.wait(1):  # A killed job's request that was never met.
        ray.util.remove_placement_group(kept)
        kept = None
    for turn in itertools.count():
        trainer = ray.util.placement_group([layout.bundle] * layout.num_ranks)
        servers = kept or ray.util.placement_group([layout.bundle] * layout.num_servers, name=name, lifetime="detached")
        # Two runs may each get half of what they need. So each lets go after a while, unless nodes are to come.
        left = max(1.0, deadline - time.monotonic())
        patience = left if cluster.autoscale else min(left, random.uniform(2, 6))
        if trainer.wait(patience) and servers.wait(patience):
            break
        for group in [trainer] if kept else [trainer, servers]:
            ray.util.remove_placement_group(group)
        if time.monotonic() > deadline:
            raise RunError(f"Gave up after {cluster.wait_minutes:g} minutes (cluster.wait_minutes). {_shortage(plan)}")
        if turn == 0:
            say(f"Waiting up to {cluster.wait_minutes:g} minutes. {_shortage(plan)}")
        time.sleep(random.uniform(0, 2))
    return trainer, servers


def _shortage(plan: Plan) -> str:
    layout, total = plan.layout, ray.cluster_resources()
    size = " and ".join(f"{amount:g} {resource}" for resource, amount in layout.bundle.items())
    return (
        f"There is no room for {layout.num_ranks + layout.num_servers} processes of {size} each, on a cluster of "
        f"{total.get('GPU', 0):g} GPU and {total.get('CPU', 0):g} CPU. Other runs may hold them, or the servers of a "
        "failed run, which stay for its run.idle_minutes."
    )


def options(plan: Plan, group: PlacementGroup | None = None, index: int = 0) -> dict[str, Any]:
    """For an actor of this run: in a bundle of `group`, or anywhere."""
    chosen: dict[str, Any] = {"runtime_env": {"env_vars": safe_for_ray(plan.env)}, "num_cpus": 0}
    if group is not None:
        chosen["num_cpus"], chosen["num_gpus"] = plan.layout.bundle["CPU"], plan.layout.bundle.get("GPU", 0)
        chosen["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, index)
    return chosen


def results(calls: Sequence[ray.ObjectRef], what: str, seconds: float) -> list[Any]:
    """Raises the first error at once, since the other calls may be waiting for the one that failed."""
    pending, deadline = list(calls), time.monotonic() + seconds
    try:
        while pending:
            done, pending = ray.wait(pending, timeout=max(0.0, deadline - time.monotonic()))
            if not done:
                raise RunError(f"Gave up after {seconds:g} seconds of {what}.")
            ray.get(done)
        return ray.get(list(calls))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, TandemError):
            raise error.cause from None
        raise RunError(f"An error while {what}:\n{error}") from None
    except ray.exceptions.RayError as error:
        raise RunError(f"A process died while {what}: {error}") from None
