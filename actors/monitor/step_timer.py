"""Measures where a step's time went: metrics for every step, and a trace for the steps in `run.profile`."""

import json
import time
from collections.abc import Callable

from tandem.plan import Plan
from tandem.run import trace
from tandem.run.fence import Fence
from tandem.run.metrics import Metrics
from tandem.system.messages import say


class StepTimer:
    def __init__(self, plan: Plan, fence: Fence, busy_seconds: Callable[[], float]) -> None:
        """`busy_seconds` returns for how long the average server has had a request so far."""
        self._plan, self._fence = plan, fence
        self._busy_seconds = busy_seconds if plan.config.generates else lambda: 0.0
        if plan.config.run.profile:
            trace.begin()

    def begin_step(self) -> None:
        self._busy_before, self._began = self._busy_seconds(), time.time()

    def server_idle(self) -> Metrics:
        """Returns the fraction of this step in which the average server had no request."""
        if not self._plan.config.generates:
            return {}
        busy = max(0.0, self._busy_seconds() - self._busy_before)  # A new session counts from 0.
        return {"server_idle": max(0.0, 1 - busy / (time.time() - self._began))}

    def write_trace(self, step: int, session_events: Callable[[float], list[trace.Event]]) -> None:
        if step not in self._plan.config.run.profile:
            return
        events = trace.events("job", 1, self._began) + session_events(self._began)
        (path := self._plan.folder.profile(step)).parent.mkdir(exist_ok=True)
        if (of_rank := self._plan.folder.profile(step, of_rank=True)).exists():
            events += trace.from_torch(of_rank)
            of_rank.unlink()
        self._fence.write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        say(f"The trace of step {step} is {path}. Perfetto opens it.")


def rates(values: Metrics) -> Metrics:
    seconds = values["step_seconds"]
    idle = 1 - (values.get("train_seconds", 0) + values.get("overlap_seconds", 0)) / seconds
    return {"tokens_per_second": values["response_tokens"] / seconds, "trainer_idle": idle}
