"""The servers that a run starts: their Ray actors and placement groups, which outlive the job."""

import itertools
from contextlib import suppress
from typing import Any

from ray.util.placement_group import PlacementGroup

from actors.cluster import placement
from actors.cluster.gpu_assignment import GpuAssignment, assign_servers
from actors.cluster.placement import ActorNames, Reservation, actors_named, find_actor, find_group
from actors.cluster.remote import Actor, Poll, ProcessDied, Ref, TimedOut, as_argument, wait_all
from actors.cluster.reservation import request_group
from actors.servers.client import ServerInfo
from actors.servers.server_actor import ActorOwner, ServerActor, serving_settings
from tandem.plan import Plan
from tandem.planner.layout import ServerKey

DETACHED = {"lifetime": "detached", "get_if_exists": True, "max_restarts": -1, "max_task_retries": -1}


class ServerPool:
    """Ray starts a server's actors once their group has room, and starts them elsewhere if their node is lost."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._names, self._settings = plan, ActorNames(plan), serving_settings(plan)
        self.owners: dict[ServerKey, ActorOwner] = {}
        self.colocated_gpus: list[list[GpuAssignment]] = []

    @property
    def of_policy(self) -> dict[int, ActorOwner]:
        return {key: owner for key, owner in self.owners.items() if isinstance(key, int)}

    def free_unplaced(self) -> None:
        """Frees what an earlier job asked for and never got, or has lost."""
        for name in placement.groups_named(self._names.servers):
            if (group := find_group(name)) and not placement.is_placed(group):
                self._free(name)

    def changed_settings(self, poll: Poll) -> list[str] | None:
        """Names what differs in an earlier job's servers. Returns None if it left none."""
        if not (actor := next(map(find_actor, actors_named(self._names.server_actors)), None)):
            return None
        theirs: dict[str, Any] = {}
        with suppress(ProcessDied, TimedOut):
            [theirs] = wait_all([actor.submit(ServerActor.settings)], "reading the servers' settings", 60, poll)
        return [key for key, ours in self._settings.items() if theirs.get(key) != ours]

    def unwanted(self) -> list[str]:
        """Returns the groups of the servers that have been scaled away, or that only an earlier job wanted."""
        wanted = map(self._names.server_group, self.owners or self._plan.layout.started_servers)
        return sorted(set(placement.groups_named(self._names.server_group(""))) - set(wanted))

    def free_unwanted(self) -> None:
        for name in self.unwanted():
            self._free(name)

    def start(self, shared: Reservation | None) -> list[Ref[ServerInfo]]:
        """Starts the servers that are not running yet, without waiting. A colocated run has them on `shared`."""
        plan, starting = self._plan, list[Ref[ServerInfo]]()
        self.colocated_gpus = assign_servers(shared.slots, plan.layout) if shared else []
        for number, (key, size) in enumerate(plan.layout.started_servers.items()):
            group = shared.group if shared else find_group(self._names.server_group(key))
            leader, *others = self._add(key, size, group, self.colocated_gpus[number] if shared else None)
            starting.append(info := leader.submit(ServerActor.start, plan))
            starting += [actor.submit(ServerActor.start, plan, as_argument(info)) for actor in others]
        return starting

    def resize(self, number: int) -> None:
        """Asks for more servers, or takes some from `owners`: first those without GPUs, and then the newest."""
        plan, size = self._plan, self._plan.layout.server_sizes[0]
        unused = (key for key in itertools.count() if key not in self.owners)
        for key in itertools.islice(unused, max(0, number - len(self.of_policy))):
            self._add(key, size, request_group(plan, self._names.server_group(key), plan.layout.parts(size)))
        for key in sorted(self.of_policy, key=lambda key: (not self._is_placed(key), key))[number:]:
            del self.owners[key]

    def _add(
        self, key: ServerKey, size: int, group: PlacementGroup | None, shared: list[GpuAssignment] | None = None
    ) -> list[Actor[ServerActor]]:
        plan, sizes, actors = self._plan, self._plan.layout.parts(size), []
        parts = shared or [GpuAssignment(bundle, (), ()) for bundle in range(len(sizes))]
        for node, part in enumerate(parts):
            options = placement.options(plan, group, part.bundle) | DETACHED
            options |= {"name": self._names.server_actor(key, node)}
            options |= {"num_gpus": sizes[node]} if plan.layout.device == "cuda" and not shared else {}
            actors.append(Actor.start(options, ServerActor, key, size, node, parts, self._settings))
        self.owners[key] = ActorOwner(actors, plan)
        return actors

    def _is_placed(self, key: ServerKey) -> bool:
        return bool((group := find_group(self._names.server_group(key))) and placement.is_placed(group))

    def _free(self, group: str) -> None:
        key = group.removeprefix(self._names.servers).removeprefix("-")  # Colocated servers share one without a key.
        placement.end_actors(self._names.server_actor(key) if key else self._names.server_actors)
        placement.remove_group(group)
