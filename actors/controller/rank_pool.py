"""Provides each attempt with its ranks' processes: on the GPUs that the trainer has now, from standbys if it can."""

import time
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from actors.cluster import placement
from actors.cluster.gpu_assignment import GpuAssignment, Slot, assign_ranks
from actors.cluster.host_memory import memory_files
from actors.cluster.killing import kill_actors
from actors.cluster.placement import ActorNames, Reservation, nodes_of
from actors.cluster.remote import Actor, Poll, ProcessDied, Ref, TimedOut, are_done, wait_all
from actors.cluster.reservation import natural, slots_of
from actors.trainer.rank_actor import RankActor
from tandem.plan import Plan
from tandem.planner.elastic import with_fewer_replicas
from tandem.planner.layout import Layout
from tandem.system.errors import RunError
from tandem.system.messages import count, say

SPARE_NODE_SECONDS, PING_SECONDS = 2, 1


class RankPool:
    def __init__(self, plan: Plan, reservation: Reservation) -> None:
        self._whole, self._reservation, self._prefix = plan, reservation, ActorNames(plan).ranks
        self._slots = reservation.slots
        self.plan = plan
        """The plan, with the layout for the GPUs that are left."""
        self._standbys: list[tuple[Actor[RankActor], Ref[None]]] = []
        self._last_look = time.monotonic()
        placement.end_actors(self._prefix)  # A job that hung and was replaced may have left its ranks.

    def start_ranks(self, attempt: int) -> list[tuple[Actor[RankActor], Ref[None]]]:
        """Returns each rank, with its call to `enter`."""
        standbys, self._standbys, ranks = self._standbys, [], []
        for rank, gpus in enumerate(self._gpus):
            actor = (_if_ready(*standbys[rank]) if standbys else None) or self._start(rank, gpus)
            ranks.append((actor, actor.submit(RankActor.enter, gpus, attempt)))
        return ranks

    def start_standbys(self) -> None:
        if self._standbys:
            return
        for rank, gpus in enumerate(self._gpus):
            self._standbys.append((actor := self._start(rank, gpus), actor.submit(RankActor.stand_by, gpus)))

    def end_standbys(self) -> None:
        standbys, self._standbys = self._standbys, []
        kill_actors(*(actor for actor, _ in standbys))

    def memory_files(self, poll: Poll) -> list[Path]:
        return memory_files(self.plan, [self._slots[gpus.slots[0]].node for gpus in self._gpus], poll)

    def has_lost_a_node(self) -> bool:
        """Asks Ray at most once a second. A rank that waits for a place on a lost node would never say so itself."""
        if self._whole.one_node or time.monotonic() - self._last_look < 1:
            return False
        self._last_look, nodes = time.monotonic(), nodes_of(self._reservation.group)
        return any(nodes.get(slot.bundle) != slot.node for slot in self._slots[: self.plan.layout.num_ranks])

    def can_grow(self) -> bool:
        return self.plan.layout != self._whole.layout and placement.is_placed(self._reservation.group)

    def follow_nodes(self, poll: Poll) -> str | None:
        """Fits the layout to the nodes that are there, and waits for one if it must. Returns what has changed."""
        if self._whole.one_node:
            return None
        before, minutes, has_waited = self.plan.layout.parallel.dp, self._whole.config.cluster.wait_minutes, False
        deadline = time.monotonic() + minutes * 60
        while not (layout := self._layout_for(slots := self._live_slots(poll))):
            why = "colocated ranks need all of them" if self._whole.layout.colocated else "the model needs more"
            problem = (
                f"The trainer has {len(slots)} of its {count(len(self._reservation.slots), 'GPU')} left, and {why}."
            )
            if time.monotonic() > deadline:
                raise RunError(f"{problem} No node came in {minutes:g} minutes (cluster.wait_minutes).")
            if not has_waited:
                say(f"{problem} Waiting up to {minutes:g} minutes (cluster.wait_minutes) for a node.")
            has_waited = True
            poll()
        if layout.colocated and [slot.gpu for slot in slots] != [slot.gpu for slot in self._slots]:
            raise RunError("A lost node was replaced by one on which the run has other GPUs.")
        if slots != self._slots:
            self.end_standbys()
            self.plan, self._slots = replace(self._whole, layout=layout), slots
        now, most = layout.parallel.dp, self._whole.layout.parallel.dp
        return None if now == before else f"The trainer goes on with {now} of its {most} data-parallel replicas."

    @property
    def _gpus(self) -> list[GpuAssignment]:
        return assign_ranks(self._slots, self.plan.layout)

    def _start(self, rank: int, gpus: GpuAssignment) -> Actor[RankActor]:
        options = placement.options(self.plan, self._reservation.group, gpus.bundle)
        return Actor.start(options | {"name": f"{self._prefix}{rank}-{uuid.uuid4().hex}"}, RankActor, self.plan, rank)

    def _live_slots(self, poll: Poll) -> list[Slot]:
        """Keeps the first order, so that a rank stays on its node."""
        group, bundles = self._reservation.group, [slot.bundle for slot in self._reservation.slots]
        if len(slots := slots_of(self._whole, group, poll)) < len(bundles):
            time.sleep(SPARE_NODE_SECONDS)
            slots = slots_of(self._whole, group, poll)
        return sorted(slots, key=lambda slot: (bundles.index(slot.bundle), natural(slot.gpu or "")))

    def _layout_for(self, slots: list[Slot]) -> Layout | None:
        plan = self._whole
        if len(slots) == len(self._reservation.slots):
            return plan.layout
        if plan.layout.colocated:
            return None
        return with_fewer_replicas(plan.config, plan.architecture, plan.layout, len(slots))


def _if_ready(standby: Actor[RankActor], importing: Ref[None]) -> Actor[RankActor] | None:
    """Returns a standby that has made its imports and still answers, and ends any other."""
    with suppress(ProcessDied, TimedOut):
        if are_done([importing]):
            wait_all([importing, standby.handle.__ray_ready__.remote()], "waking a standby", PING_SECONDS)
            return standby
    kill_actors(standby)
    return None
