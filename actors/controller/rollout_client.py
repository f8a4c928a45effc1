"""The job's handle on the detached Ray actors that outlive it: the session, and those that own the servers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from actors.cluster import placement
from actors.cluster.idle_reaper import free_servers
from actors.cluster.placement import ActorNames, Reservation, end_actor, find_actor
from actors.cluster.remote import Actor, Args, Poll, ProcessDied, R, Ref, TimedOut, are_done, wait_all
from actors.controller.server_pool import ServerPool
from actors.rollout.session import Handover, Session
from actors.rollout.session_actor import SessionActor
from actors.rollout.worker import RolloutWorker
from actors.servers.fleet import Fleet
from tandem.batch.early import Taken
from tandem.batch.shard import TrainingShard
from tandem.plan import Plan
from tandem.planner.layout import Layout
from tandem.run import changes
from tandem.run.checkpoints import Position
from tandem.run.fence import Fence
from tandem.run.heartbeat import HeartbeatMonitor
from tandem.run.journal import Journal
from tandem.run.metrics import Metrics
from tandem.sample import Cursors
from tandem.system.errors import RunError
from tandem.system.messages import Recovery, count, say

MAX_SESSIONS_PER_CALL = 4

Hosted = TypeVar("Hosted", RolloutWorker, Session, Fleet)
"""The classes in the session's process whose methods the job may call."""
Shards = list[Ref[TrainingShard]]
"""One shard for each replica. They go from the session to the ranks without passing through the job."""


@dataclass(frozen=True)
class Batch:
    shards: Shards
    cursors: Cursors
    metrics: Metrics


class RolloutClient:
    """All attempts of a job share one client. It replaces a session that dies or hangs, and repeats the call."""

    def __init__(self, plan: Plan, owner: Fence, notify: Callable[[str], None] = say) -> None:
        self._plan, self._names, self._owner, self._notify = plan, ActorNames(plan), owner, notify
        self._timeout = plan.config.rollout.timeout_seconds
        self.servers, self._has_session = ServerPool(plan), False
        self._resizing: Ref[None] | None = None

    def free_outdated_servers(self, poll: Poll) -> None:
        """Frees an earlier job's servers if their settings differ from this job's, and those that are too many."""
        self.servers.free_unplaced()
        if (changed := self.servers.changed_settings(poll)) == []:
            say("Attaching to the servers that are still running.")
            if unwanted := self.servers.unwanted():
                say(f"Draining {count(len(unwanted), 'server')} that this job doesn't ask for.")
                self._end_earlier_session(poll)
                self.servers.free_unwanted()
            return
        if changed:
            say(f"Restarting the servers, for a change in their {' and '.join(changed)}.")
            self._end_earlier_session(poll)
        free_servers(self._names)

    def start_servers(self, reservation: Reservation | None) -> None:
        self._starting = self.servers.start(reservation if self._plan.layout.colocated else None)

    def start_session(self, last_valid_batch: int | None, poll: Poll) -> None:
        """Starts this job's session. An earlier job's runs that job's code, so it finishes its batch and is ended."""
        if self._has_session and last_valid_batch is None:
            return
        wait_all(self._starting, "starting the servers", self._timeout, poll)
        if last_valid_batch is None:
            self._drain(poll)
        self._open_session(last_valid_batch)

    def early_part(self, after: Position, layout: Layout, taken: Taken, poll: Poll) -> tuple[Taken | None, Shards]:
        """Waits for more finished groups of the next batch. Once that is whole, it returns None for them."""
        return self._shards(RolloutWorker.early_part, after, layout, taken, poll)

    def batch(self, after: Position, layout: Layout, taken: Taken, poll: Poll) -> Batch:
        """Waits for the next batch, and returns it without the groups that are `taken`."""
        summary, shards = self._shards(RolloutWorker.batch, after, layout, taken, poll)
        return Batch(shards, *summary)

    def call(self, method: Callable[[Hosted, *Args], Awaitable[R]], *arguments: *Args, poll: Poll | None = None) -> R:
        """Calls a method in the session's process, and waits for its result."""
        what = f"waiting for the session's {method.__name__}"
        return self._retrying(
            lambda: self._wait(self._session.submit(SessionActor.call, method, *arguments), what, poll), poll
        )

    def poll(self, handover: Handover | None) -> None:
        """Begins to replace a session that dies while the trainer works, so that the new one has a head start."""
        # On shared GPUs, a new session might start a server before the trainer has made room.
        if are_done([self._opening, self._messages]) and not self._plan.layout.colocated:
            with suppress(RunError):  # A session that never started is left to `_retrying`, which has a limit.
                wait_all([self._opening], "reading the prompts", self._timeout)
                try:
                    wait_all([self._messages], "the trainer was working", self._timeout, who="The session")
                except ProcessDied as error:
                    self._replace_session(error, handover)
            self._print_messages()

    def _shards(
        self, method: Callable[..., Awaitable[Any]], after: Position, layout: Layout, taken: Taken, poll: Poll
    ) -> tuple[Any, Shards]:
        """Meanwhile no weight sync is under way, so servers may come and go."""

        def scale_and_poll() -> None:
            self._scale()
            poll()

        def ask() -> tuple[Any, Shards]:
            self._scale()
            size = 1 + layout.parallel.dp
            summary, *shards = self._session.submit_split(size, SessionActor.call, method, after, layout, taken)
            return self._wait(summary, f"generating batch {after.step + 1}", scale_and_poll), shards

        return self._retrying(ask, poll)

    def _scale(self) -> None:
        """Follows `tandem scale`. A server is ended only once the session has drained it, or is gone."""
        if self._resizing and are_done([self._resizing]):
            self._resizing = None
            self.servers.free_unwanted()
        wanted, now = self._plan.folder.wanted_servers(), len(self.servers.of_policy)
        if wanted and wanted != now and not (self._resizing or self._plan.layout.fixed_servers):
            say(f"Scaling from {now} to {count(wanted, 'server')}.")
            self.servers.resize(wanted)
            self._resizing = self._session.submit(SessionActor.call, Fleet.resize, self.servers.of_policy)

    def _retrying(self, ask: Callable[[], R], poll: Poll | None) -> R:
        sessions_left = MAX_SESSIONS_PER_CALL
        while True:
            try:
                self._wait(self._opening, "reading the prompts", poll)
                return ask()
            except ProcessDied as error:
                if not (sessions_left := sessions_left - 1):
                    raise RunError(f"{error}\nSee {self._plan.folder.logs / 'session.log'}.") from None
                self._replace_session(error)

    def _replace_session(self, error: ProcessDied, handover: Handover | None = None) -> None:
        self._owner.check()
        self._notify(Recovery(f"{error} Replacing the session."))
        self._open_session(handover=handover)

    def _open_session(self, last_valid_batch: int | None = None, handover: Handover | None = None) -> None:
        self._owner.check()
        end_actor(self._names.session)
        plan, fence = self._plan, Fence.take(self._plan.folder.rollouts)
        if last_valid_batch is not None and (steps := Journal(fence).set_aside(last_valid_batch)):
            say(f"Set aside {count(len(steps), 'journalled step')} from {steps[0]} on. Their prompts are drawn again.")
        options = placement.options(plan) | {"name": self._names.session, "lifetime": "detached"}
        self._heartbeat = HeartbeatMonitor([plan.folder.heartbeat("session")], plan.config.run.hang_seconds)
        self._session: Actor[SessionActor] = Actor.start(options, SessionActor)
        owners, rows, is_first = self.servers.owners, self._owner.drafts / "rows", not self._has_session
        self._opening = self._session.submit(SessionActor.start, plan, owners, fence, rows, is_first, handover)
        self._messages, self._has_session = self._session.submit(SessionActor.take_messages), True

    def _wait(self, call: Ref[R], what: str, poll: Poll | None) -> R:
        def check() -> None:
            self._print_messages()
            self._check_alive(self._heartbeat, poll)

        try:
            return wait_all([call], what, self._timeout, check)[0]
        finally:
            self._print_messages()

    def _print_messages(self) -> None:
        if are_done([self._messages]):
            with suppress(ProcessDied):
                for text in wait_all([self._messages], "fetching the session's messages", self._timeout)[0]:
                    self._notify(text)
                self._messages = self._session.submit(SessionActor.take_messages)

    def _check_alive(self, heartbeat: HeartbeatMonitor, poll: Poll | None) -> None:
        if heartbeat.silent():
            raise ProcessDied(f"The session gave no sign of life for {self._plan.config.run.hang_seconds:g} seconds.")
        if poll:
            poll()

    def _end_earlier_session(self, poll: Poll) -> None:
        if not changes.differences(self._plan.folder.record().get("learning", {}), self._plan.learning):
            self._drain(poll)
        end_actor(self._names.session)

    def _drain(self, poll: Poll) -> None:
        """Lets an earlier job's session finish the batch that it is generating."""
        if not (earlier := find_actor(self._names.session)):
            return
        closing, plan = earlier.submit(SessionActor.close), self._plan
        heartbeat = HeartbeatMonitor([plan.folder.heartbeat("session")], plan.config.run.hang_seconds, started=True)
        if not are_done([closing], seconds=2):
            say("Waiting for the batch that the servers are still generating.")
        with suppress(ProcessDied, TimedOut):  # Its finished groups are on disk, and the rest is generated again.
            wait_all([closing], "finishing the last batch", self._timeout, lambda: self._check_alive(heartbeat, poll))
