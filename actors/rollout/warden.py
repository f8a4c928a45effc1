"""Frees what a run has left on the cluster, when it has finished or when no trainer comes back for it."""

import threading
import time

import ray

from actors.placement import Names, end_actor, find_group
from tandem.config.schema import RunConfig

POLL_SECONDS = 2


class Warden:
    """A detached actor that starts before anything else is reserved, so that no kill can leave GPUs unwatched."""

    def __init__(self, names: Names, run: RunConfig) -> None:
        self.set_patience(run)
        threading.Thread(target=self._watch, args=(names,), daemon=True).start()

    def set_patience(self, run: RunConfig) -> None:
        self._patience = run.idle_minutes * 60 if run.on_failure == "keep" else 0

    def _watch(self, names: Names) -> None:
        last_owned = time.monotonic()
        while True:
            time.sleep(POLL_SECONDS)
            if find_group(names.owner):
                last_owned = time.monotonic()
            elif time.monotonic() - last_owned > self._patience:
                free_run(names)


def free_servers(names: Names) -> None:
    """Each server goes with its keeper."""
    if group := find_group(names.servers):
        for index in range(group.bundle_count):
            end_actor(names.keeper(index))
        ray.util.remove_placement_group(group)


def free_run(names: Names) -> None:
    free_servers(names)
    end_actor(names.session)
    end_actor(names.warden)
