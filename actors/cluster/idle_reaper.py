"""Frees what a run has left on the cluster, when it has finished or when no trainer comes back for it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

import ray

from actors.cluster import placement
from actors.cluster.placement import ActorNames, end_actor, end_actors, find_group, try_to_own
from actors.cluster.remote import Actor
from tandem.config.schema import RunConfig
from tandem.plan import Plan
from tandem.run.folder import RunFolder
from tandem.run.heartbeat import Heartbeat

POLL_SECONDS = 1


class IdleReaper:
    """A detached actor that frees an abandoned run. It starts before any GPU is reserved, so none can be leaked."""

    def __init__(self, names: ActorNames, run: RunConfig, when_killed: Callable[[], None]) -> None:
        self._last_owned = time.monotonic()
        self._heartbeat: Heartbeat | None = None
        self.follow(run, when_killed)
        threading.Thread(target=self._watch, args=(names,), daemon=True).start()

    def follow(self, run: RunConfig, when_killed: Callable[[], None]) -> None:
        """Takes on the settings of the run's newest job. It calls `when_killed` if that job ends without a word."""
        self._when_killed: Callable[[], None] | None = when_killed
        self._folder = RunFolder(run.dir)
        self._idle_seconds = run.idle_minutes * 60 if run.on_failure == "keep" else 0
        with suppress(OSError):  # The reaper has to work on a full disk too.
            older, self._heartbeat = self._heartbeat, Heartbeat(self._folder.heartbeat("warden"), self._facts)
            if older:
                older.close()

    def _seconds_left(self) -> float:
        return self._idle_seconds - (time.monotonic() - self._last_owned)

    def _facts(self) -> dict[str, int]:
        return {"idle_seconds_left": max(0, round(self._seconds_left() / 10) * 10)}

    def _watch(self, names: ActorNames) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            with suppress(Exception):  # It keeps trying after any error, since nothing else frees the GPUs.
                if find_group(names.owner):
                    self._last_owned = time.monotonic()
                elif when_killed := self._when_killed:
                    self._when_killed = None
                    if self._folder.record().get("state") in ("starting", "running"):
                        when_killed()
                # The reaper owns the run while it frees it, so that a job that starts just now waits.
                elif self._abandoned() and (claim := try_to_own(names)):
                    try:
                        free_run(names)
                    finally:
                        ray.util.remove_placement_group(claim)

    def _abandoned(self) -> bool:
        return self._seconds_left() <= 0 or self._folder.stop_request.exists() or not self._folder.record_file.exists()


def start_reaper(plan: Plan, when_killed: Callable[[], None]) -> None:
    names, run = ActorNames(plan), plan.config.run
    detached = {"name": names.reaper, "lifetime": "detached", "get_if_exists": True, "max_restarts": -1}
    options = detached | placement.options(plan)
    try:
        Actor.start(options, IdleReaper, names, run, when_killed).submit(IdleReaper.follow, run, when_killed)
    except TypeError:  # An older release left this reaper. Ray can't import its class here, and refuses any argument.
        end_actor(names.reaper)
        Actor.start(options, IdleReaper, names, run, when_killed)


def free_servers(names: ActorNames) -> None:
    """Ends the servers' actors, whose server processes exit with them, and releases their GPUs."""
    end_actors(names.server_actors)
    for name in placement.groups_named(names.servers):
        placement.remove_group(name)


def free_run(names: ActorNames) -> None:
    end_actor(names.session)
    free_servers(names)
    end_actors(names.host_memory)
    end_actor(names.reaper)
