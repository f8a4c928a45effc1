"""Submits a Ray job and follows it to its real outcome."""

import asyncio
import shlex
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from driver.cluster.connection import Cluster
from tandem.system.environment import JOB_STOP_ENV, safe_for_ray
from tandem.system.errors import STOPPED, RunError
from tandem.system.messages import OWNED, PREFIX


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    explained: bool = True
    """The job lived to say what became of the run."""


def submit(cluster: Cluster, entrypoint: Sequence[str], env: Mapping[str, str], working_dir: Path | None = None) -> str:
    name = f"tandem-{time.strftime('%y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    upload: dict[str, Any] = {"working_dir": str(working_dir)} if working_dir else {}
    try:
        # Ray hands the entrypoint to a shell. With exec, signals reach the job and not that shell.
        return cluster.client.submit_job(
            entrypoint=f"exec {shlex.join(entrypoint)}",
            submission_id=name,
            runtime_env={"env_vars": safe_for_ray({**JOB_STOP_ENV, **env})} | upload,
        )
    except (RuntimeError, OSError) as error:
        raise RunError(f"Ray did not take the job: {error}") from None


def follow(cluster: Cluster, job: str, show: Callable[[str], None], *, to_the_end: bool = True) -> Outcome:
    """Shows the job's messages until it ends, or only until it owns its run. `ray job submit` gives 0 for a stop."""
    log = _Log(show, to_the_end)
    try:
        while True:
            with suppress(RuntimeError, aiohttp.ClientError):  # The stream broke. If the job goes on, so do we.
                asyncio.run(log.stream(cluster, job))
            if log.has_enough:
                return Outcome(0)
            info = cluster.client.get_job_info(job)
            if info.status.is_terminal():
                break
            time.sleep(1)
        log.catch_up(cluster.client.get_job_logs(job))
    except (RuntimeError, OSError) as error:
        raise RunError(
            f"The Ray cluster was lost while job {job} ran ({type(error).__name__}). The same command goes on from "
            "the run's folder."
        ) from None

    code = info.driver_exit_code
    if info.status == "SUCCEEDED":
        return Outcome(0)
    if info.status == "STOPPED" or code == STOPPED:
        show("The job was stopped.")
        return Outcome(STOPPED)
    if not log.has_error:
        reason = (info.message or "").partition("\n")[0]
        how = f"was killed by signal {-code}." if code and code < 0 else f"failed: {reason}"
        show("\n".join([*log.chatter, f"error: The job {how}"]))
    return Outcome(2 if code == 2 and log.has_error else 1, explained=log.has_error)


class _Log:
    """Picks Tandem's messages out of a job's log. Each stream starts from the top, but no line is shown twice."""

    def __init__(self, show: Callable[[str], None], to_the_end: bool) -> None:
        self._show, self._to_the_end = show, to_the_end
        self.has_enough = False
        self._num_seen = 0
        self.has_error = False
        self.chatter: deque[str] = deque(maxlen=20)

    async def stream(self, cluster: Cluster, job: str) -> None:
        number, partial = 0, ""
        async for text in cluster.client.tail_job_logs(job):
            *lines, partial = (partial + text).split("\n")
            for line in lines:
                number += 1
                self._take(number, line)
            if self.has_enough:
                return

    def catch_up(self, whole_log: str) -> None:
        for number, line in enumerate(whole_log.removesuffix("\n").split("\n"), start=1):
            self._take(number, line)

    def _take(self, number: int, line: str) -> None:
        if number <= self._num_seen:
            return
        self._num_seen = number
        if line.startswith(PREFIX):
            self.has_error |= line.startswith(f"{PREFIX}error: ")
            self.has_enough |= not self._to_the_end and line.startswith(PREFIX + OWNED)
            self.chatter.clear()
            self._show(line.removeprefix(PREFIX))
        else:
            self.chatter.append(line)
