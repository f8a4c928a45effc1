"""Counts a job's recoveries, notices a stall, and tells `run.webhook` of those and of how the run ends."""

import html
import json
import os
import threading
import time
import urllib.request
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPException
from pathlib import Path

from tandem.config.hidden import revealed
from tandem.plan import Plan
from tandem.system.messages import Recovery, count, duration, say

POLL_SECONDS, POST_SECONDS, TRIES = 1, 10, 3
RECOVERY_SECONDS = 60
"""The least time between two posts about recoveries, since a lost node takes many servers at once."""
STALL_SECONDS, STALL_STEPS, TIMED_STEPS = 1800, 3, 100
MAX_CHARS = 2000


@dataclass(frozen=True)
class Webhook:
    url: str | None = field(repr=False)
    run_dir: Path

    def post(self, event: str, message: str, step: int | None = None) -> None:
        """A failure is only a warning, which leaves out the URL, since that is a secret."""
        if not self.url:
            return
        body = {"event": event, "run_dir": str(self.run_dir), "step": step, "message": message[:MAX_CHARS]}
        # Slack shows `text`, and would take <...> for a mention or a link.
        body["text"] = html.escape(f"{self.run_dir.name}, {event}: {body['message']}", quote=False)
        request = urllib.request.Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        for attempt in range(TRIES):
            time.sleep(attempt)
            try:
                urllib.request.urlopen(request, timeout=POST_SECONDS).close()
                return
            except (OSError, HTTPException, ValueError) as error:
                problem = getattr(error, "reason", type(error).__name__)
        say(f"WARNING: run.webhook did not take the event `{event}`: {problem}")


class Alerts:
    """Recoveries and stalls are posted by a thread, so a slow webhook never delays a step."""

    def __init__(self, plan: Plan) -> None:
        self._webhook = Webhook(revealed(plan.config.run.webhook, os.environ), plan.folder.path)
        self._unsent, self._since_last_step = deque[str](), list[str]()
        self._step: int | None = None
        self._last_step_at, self._intervals = time.monotonic(), deque[float](maxlen=TIMED_STEPS)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    @property
    def when_killed(self) -> Callable[[], None]:
        """A function that another process can call to report this job's death."""
        return partial(self._webhook.post, "failed", "The job was killed. The same command resumes the run.")

    def notify(self, text: str) -> None:
        say(text)
        if isinstance(text, Recovery):
            self._since_last_step.append(summary := text.partition("\n")[0])
            self._unsent.append(summary)

    def on_step(self, step: int) -> list[str]:
        """Returns the recoveries since the step before."""
        self._intervals.append(time.monotonic() - self._last_step_at)
        found, self._since_last_step, self._step, self._last_step_at = self._since_last_step, [], step, time.monotonic()
        return found

    def on_end(self, state: str, message: str) -> None:
        self.close()
        self._webhook.post(state, message, self._step)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _watch(self) -> None:
        posted_at, stalled_since = -float("inf"), None
        while not self._closing.wait(POLL_SECONDS):
            if self._unsent and time.monotonic() - posted_at > RECOVERY_SECONDS:
                posted_at = time.monotonic()
                self._post_recoveries()
            since = self._last_step_at
            limit = max(STALL_SECONDS, STALL_STEPS * max(self._intervals.copy(), default=0))
            if since != stalled_since and (idle := time.monotonic() - since) > limit:
                stalled_since, problem = since, f"No step has finished for {duration(idle)}."
                say(f"WARNING: {problem}")
                self._webhook.post("stalled", problem, self._step)
        self._post_recoveries()

    def _post_recoveries(self) -> None:
        if texts := [self._unsent.popleft() for _ in range(len(self._unsent))]:
            more = f" The log has {count(len(texts) - 1, 'more fault')}." * (len(texts) > 1)
            self._webhook.post("recovery", texts[0] + more, self._step)
