"""The job's handle on what outlives it: the servers' keepers and the session, as detached Ray actors."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray

from actors.cluster import placement
from actors.cluster.gpu_assignment import seat_servers
from actors.cluster.idle_reaper import free_servers
from actors.cluster.placement import ActorNames, Reservation, actors_named, end_actor, find_actor
from actors.cluster.waiting import Died, Late, Meanwhile, are_done, results
from actors.rollout.session_actor import SessionActor
from actors.servers.server_actor import ServerActor, serving_settings
from tandem.plan import Plan
from tandem.run import changes
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import HeartbeatMonitor
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics
from tandem.system.errors import RunError
from tandem.system.messages import count, say

MAX_SESSIONS_A_CALL = 4


@dataclass(frozen=True)
class Batch:
    shares: list[ray.ObjectRef]
    """One for each replica. They go from the session to the ranks without passing through the job."""
    next_group: int
    metrics: Metrics


class RolloutClient:
    """It serves all attempts of a job. A session that dies or freezes is replaced, and the call is made again."""

    def __init__(self, plan: Plan, owner: Fence) -> None:
        self._plan, self._names, self._owner = plan, ActorNames.of(plan), owner
        self._timeout = plan.config.rollout.timeout_seconds
        self._session: Any = None

    def drop_unfit_servers(self, meanwhile: Meanwhile) -> None:
        """Frees an earlier job's servers if their settings aren't this one's."""
        if keeper := next(map(find_actor, actors_named(self._names.keepers)), None):
            theirs: dict[str, Any] = {}
            with suppress(Died, Late):
                [theirs] = results([keeper.settings.remote()], "asking a keeper", 60, meanwhile)
            if not (changed := [key for key, ours in serving_settings(self._plan).items() if theirs.get(key) != ours]):
                say("Attaching to the servers that are still running.")
                return
            say(f"Restarting the servers, for a change in their {' and '.join(changed)}.")
            if not changes.differences(self._plan.folder.record().get("learning", {}), self._plan.learning):
                self._drain(meanwhile)
            end_actor(self._names.session)
        free_servers(self._names)

    def start_servers(self, room: Reservation | None) -> None:
        plan, settings = self._plan, serving_settings(self._plan)
        lasting = {"lifetime": "detached", "get_if_exists": True, "max_restarts": -1, "max_task_retries": -1}
        self.seats = seat_servers(room.slots, plan.layout) if room else []
        self._keepers: list[list[Any]] = []
        self._starting: list[ray.ObjectRef] = []
        for index, seats in enumerate(self.seats):
            nodes = [room.slots[seat.slots[0]].node for seat in seats] if room else []
            keepers = [
                ray.remote(ServerActor)
                .options(name=f"{self._names.keepers}{index}-{node}", **lasting, **placement.options(plan, room, seat))
                .remote(index, node, seat, nodes, settings)
                for node, seat in enumerate(seats)
            ]
            leader = keepers[0].start.remote(plan)
            self._keepers.append(keepers)
            self._starting += [leader, *(keeper.start.remote(plan, leader) for keeper in keepers[1:])]

    def start_session(self, last_valid_batch: int | None, meanwhile: Meanwhile) -> None:
        """An earlier job's session has that job's code and settings, so it finishes its batch and is replaced."""
        if self._session and last_valid_batch is None:
            return
        results(self._starting, "starting the servers", self._timeout, meanwhile)
        if last_valid_batch is None:
            self._drain(meanwhile)
        self._open_session(last_valid_batch)

    def batch(self, after: Position, meanwhile: Meanwhile) -> Batch:
        def ask() -> Batch:
            summary, *shares = self._session.batch.options(num_returns=1 + self._plan.layout.parallel.dp).remote(after)
            return Batch(shares, *self._wait(summary, f"generating batch {after.step + 1}", meanwhile))

        return self._insisting(ask, meanwhile)

    def call(self, method: str, *arguments: object, meanwhile: Meanwhile | None = None) -> Any:
        def ask() -> Any:
            call = getattr(self._session, method).remote(*arguments)
            return self._wait(call, f"waiting for the session's {method}", meanwhile)

        return self._insisting(ask, meanwhile)

    def _insisting(self, ask: Callable[[], Any], meanwhile: Meanwhile | None) -> Any:
        sessions_left = MAX_SESSIONS_A_CALL
        while True:
            try:
                self._wait(self._opening, "reading the prompts", meanwhile)
                return ask()
            except Died as error:
                if not (sessions_left := sessions_left - 1):
                    raise RunError(f"{error}\nSee {self._plan.folder.logs / 'session.log'}.") from None
                self._owner.check()
                say(f"{error} Replacing the session.")
                self._open_session()

    def _open_session(self, last_valid_batch: int | None = None) -> None:
        self._owner.check()
        end_actor(self._names.session)
        plan, fence = self._plan, Fence.take(self._plan.folder.rollouts)
        if last_valid_batch is not None and (steps := Journal(fence).set_aside(last_valid_batch)):
            say(f"Set aside {count(len(steps), 'journalled step')} from {steps[0]} on. Their prompts are drawn again.")
        options = placement.options(plan) | {"name": self._names.session, "lifetime": "detached"}
        self._watch = HeartbeatMonitor([plan.folder.heartbeat("session")], plan.config.run.hang_seconds)
        self._session = ray.remote(SessionActor).options(**options).remote()
        self._opening = self._session.start.remote(plan, self._keepers, fence)
        self._news = self._session.news.remote()

    def _wait(self, call: ray.ObjectRef, what: str, meanwhile: Meanwhile | None) -> Any:
        def look() -> None:
            self._pass_on_news()
            self._check_pulse(self._watch)
            if meanwhile:
                meanwhile()

        try:
            return results([call], what, self._timeout, look)[0]
        finally:
            self._pass_on_news()

    def _pass_on_news(self) -> None:
        if are_done([self._news]):
            with suppress(Died):
                for text in results([self._news], "asking for news", self._timeout)[0]:
                    say(text)
                self._news = self._session.news.remote()

    def _check_pulse(self, watch: HeartbeatMonitor) -> None:
        if watch.silent():
            raise Died(f"The session gave no sign of life for {self._plan.config.run.hang_seconds:g} seconds.")

    def _drain(self, meanwhile: Meanwhile) -> None:
        if not (earlier := find_actor(self._names.session)):
            return
        closing, plan = earlier.close.remote(), self._plan
        watch = HeartbeatMonitor([plan.folder.heartbeat("session")], plan.config.run.hang_seconds, started=True)
        if not are_done([closing], seconds=2):
            say("Waiting for the batch that the servers are still generating.")

        def look() -> None:
            self._check_pulse(watch)
            meanwhile()

        with suppress(Died, Late):  # What it had finished is on disk, and the rest is generated again.
            results([closing], "finishing the last job's batch", self._timeout, look)
