"""The faults of a simulated run: in turn its trainer, a server and its real session die, halfway through a step."""

import itertools
import threading
import time
from urllib.request import ProxyHandler, build_opener

from tandem.plan import Plan
from tandem.run import heartbeat

RESTART_STEPS = 0.25
"""How long a standby takes to load, as a fraction of the trainer's time for a step."""


class Faults:
    def __init__(self, plan: Plan, every: int) -> None:
        """With `every` 0, there are none."""
        self._plan, self.every, self.trainer_is_dead = plan, every, threading.Event()
        self._next = itertools.cycle([self.trainer_is_dead.set, self._kill_server, self._kill_session])
        self._ends: dict[int, float] = {}

    def on_step(self, step: int) -> None:
        if step not in self._ends:
            self._ends[step] = time.monotonic()
            if self.every and step % self.every == self.every // 2:
                threading.Timer((self._ends[step] - self._ends[step - 2]) / 4, next(self._next)).start()

    def _kill_server(self) -> None:
        build_opener(ProxyHandler({})).open(f"{self._plan.config.rollout.urls[0]}/die").close()

    def _kill_session(self) -> None:
        found = heartbeat.local_process(self._plan.folder.heartbeat("session"))
        assert found
        found[0].kill()
