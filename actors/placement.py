"""Ray's side of a run: its names, its reserved resources, and waiting for its actors."""

import hashlib
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.environment import safe_for_ray
from tandem.errors import InputError, RunError, TandemError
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


def claim_trainer_group(plan: Plan) -> PlacementGroup:
    """The group is named and ends with its job, so whoever holds it owns the run."""
    name, deadline = Names.of(plan).trainer, time.monotonic() + CLAIM_SECONDS
    while time.monotonic() < deadline:
        if not find_group(name):
            with suppress(ray.exceptions.RaySystemError):  # Another job took the name just now.
                return ray.util.placement_group([plan.layout.bundle] * plan.layout.num_ranks, name=name)
        time.sleep(0.25)
    raise InputError(f"Another job is training {plan.folder.path}. Stop it, or start a new run with --run.tag.")


def wait_until_placed(group: PlacementGroup, plan: Plan, what: str) -> None:
    minutes = plan.config.cluster.wait_minutes
    if not group.wait(minutes * 60):
        free = ray.available_resources()
        raise RunError(
            f"After {minutes:g} minutes (cluster.wait_minutes) there is no room for {what}: {group.bundle_count} x "
            f"{plan.layout.bundle}, and {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are free."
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
