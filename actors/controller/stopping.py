"""Decides when a job should save a checkpoint and exit: on `tandem stop`, on a signal, or before its time is up."""

import os
import signal
import time

import psutil

from tandem.plan import Plan
from tandem.run.fence import Fence
from tandem.system.environment import STARTED_AT
from tandem.system.errors import STOPPED
from tandem.system.messages import count


class Stop(BaseException):
    def __init__(self, reason: str, *, frees_servers: bool, exit_code: int = STOPPED) -> None:
        super().__init__(reason)
        self.frees_servers, self.exit_code = frees_servers, exit_code


class Stopper:
    """Interrupts nothing: the job calls `check` wherever it can stop without losing work."""

    def __init__(self, plan: Plan, fence: Fence) -> None:
        self._folder, self._hours, self._fence = plan.folder, plan.config.run.hours, fence
        self._started = float(os.environ.get(STARTED_AT) or psutil.Process().create_time())
        self._signal: signal.Signals | None = None
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(each, lambda number, _: setattr(self, "_signal", signal.Signals(number)))

    def check(self, seconds_needed: float = 0) -> None:
        """Raises Stop if the job should end. `seconds_needed` is how long it may take to reach the next checkpoint."""
        self._fence.check()
        if (frees := self._folder.stop_request.exists()) or self._folder.pause_request.exists():
            raise Stop("`tandem stop` asked for it", frees_servers=frees)
        if self._signal:
            raise Stop(f"the job got {self._signal.name}", frees_servers=False)
        if self._hours:
            budget = self._hours * 3600
            margin = min(300, budget / 20) + 3  # for a first step or save, whose time nobody knows, and for leaving
            if time.time() + seconds_needed + margin > self._started + budget:
                reason = f"its {count(self._hours, 'hour')} (run.hours) are nearly up"
                raise Stop(reason, frees_servers=True, exit_code=0)
