"""Lets one Modal call at a time own a run folder. Containers don't see each other's writes, so its fence can't."""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import modal

from tandem.system.errors import InputError

RENEW_SECONDS, EXPIRY_SECONDS = 5.0, 60.0


class Lease:
    """Each owner takes the next number, with the one atomic write that a modal.Dict has. No clocks are compared."""

    def __init__(self, store: modal.Dict, run_dir: str, job: str) -> None:
        """Takes the lease, or raises if another job is still renewing it."""
        self._store, self._key, self._job = store, f"lease:{run_dir}", job
        self._released = threading.Event()
        self._number = store.get(self._key, 0)
        while True:
            self._wait_for_expiry(run_dir)
            self._number += 1
            if store.put(self._entry(), (job, 0), skip_if_exists=True):
                break
        store.put(self._key, self._number)

    def keep(self, when_lost: Callable[[], object]) -> None:
        """Renews the lease in a thread."""

        def renew() -> None:
            for renewals in itertools.count(1):
                if self._released.wait(RENEW_SECONDS):
                    break
                with suppress(modal.exception.Error):
                    self._store.put(self._entry(), (self._job, renewals))
                if self.lost:
                    when_lost()
            with suppress(modal.exception.Error):
                self._store.put(self._entry(), (None, 0))

        self._renewing = threading.Thread(target=renew, daemon=True)
        self._renewing.start()

    @property
    def lost(self) -> bool:
        with suppress(modal.exception.Error):
            return self._store.get(self._entry(later=1)) is not None
        return False

    def release(self) -> None:
        self._released.set()
        self._renewing.join()

    def _entry(self, later: int = 0) -> str:
        return f"{self._key}:{self._number + later}"

    def _wait_for_expiry(self, run_dir: str) -> None:
        first, deadline = self._store.get(self._entry()), time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            job, _ = now = self._store.get(self._entry(), (None, 0))
            if job in (None, self._job):  # Modal retries a call only once its last container is gone.
                return
            if now != first:
                raise InputError(f"The Modal job {job} is training {run_dir}. Stop it, or give another --run.tag.")
            time.sleep(RENEW_SECONDS / 5)
