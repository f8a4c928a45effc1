"""Where a step's time went: figures for every step, and a trace for those of `run.profile`."""

import json
import time

from actors.controller.rollout_client import RolloutClient
from tandem.plan import Plan
from tandem.run import trace
from tandem.run.fence import Fence
from tandem.run.metrics import Metrics
from tandem.system.messages import say


class StepTimer:
    def __init__(self, plan: Plan, rollout: RolloutClient, fence: Fence) -> None:
        self._plan, self._rollout, self._fence = plan, rollout, fence
        if plan.config.run.profile:
            trace.begin()

    def begin_step(self) -> None:
        self._busy_before, self._began = self._busy_seconds(), time.time()

    def server_idle(self) -> Metrics:
        """The share of the servers' time, since the step began, in which one had no request."""
        if not self._plan.config.generates:
            return {}
        busy = max(0.0, self._busy_seconds() - self._busy_before)  # A new session counts from 0.
        return {"server_idle": max(0.0, 1 - busy / (time.time() - self._began))}

    def write_trace(self, step: int) -> None:
        if step not in self._plan.config.run.profile:
            return
        events = trace.events("job", 1, self._began) + self._rollout.call("trace_events", self._began)
        (path := self._plan.folder.profile(step)).parent.mkdir(exist_ok=True)
        if (of_rank := self._plan.folder.profile(step, of_rank=True)).exists():
            events += trace.from_torch(of_rank)
            of_rank.unlink()
        self._fence.write(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
        say(f"The trace of step {step} is {path}. Perfetto opens it.")

    def _busy_seconds(self) -> float:
        return self._rollout.call("busy_seconds") if self._plan.config.generates else 0.0


def rates(values: Metrics) -> Metrics:
    seconds = values["step_seconds"]
    idle = 1 - values.get("train_seconds", 0) / seconds
    return {"tokens_per_second": values["response_tokens"] / seconds, "trainer_idle": idle}
