"""Submits a Ray job, and follows it to its exit status. Ray's own `ray job submit` reports 0 for a stopped job."""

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
from tandem.system.messages import PREFIX


@dataclass(frozen=True)
class JobOutcome:
    exit_code: int
    explained: bool = True
    """Whether the job printed its own error, as opposed to being killed."""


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


def follow(
    cluster: Cluster, job: str, show: Callable[[str], None], until: Callable[[], bool] = lambda: False
) -> JobOutcome:
    """Shows the job's messages until the job ends, or `until` returns true after a message."""
    log = _LogReader(show)
    try:
        while True:
            with suppress(RuntimeError, aiohttp.ClientError):  # A broken stream is opened again.
                asyncio.run(log.stream(cluster, job, until))
            if until():
                return JobOutcome(0)
            info = cluster.client.get_job_info(job)
            if info.status.is_terminal():
                break
            time.sleep(1)
        log.read(cluster.client.get_job_logs(job).removesuffix("\n").split("\n"))
    except (RuntimeError, OSError):
        raise RunError(f"The Ray cluster was lost while job {job} ran. The same command resumes it.") from None

    code = info.driver_exit_code
    if info.status == "SUCCEEDED":
        return JobOutcome(0)
    if info.status == "STOPPED" or code == STOPPED:
        show("The job was stopped.")
        return JobOutcome(STOPPED)
    if not log.has_error:
        reason = (info.message or "").partition("\n")[0]
        how = f"was killed by signal {-code}." if code and code < 0 else f"failed: {reason}"
        show("\n".join([*log.other_lines, f"error: The job {how}"]))
    return JobOutcome(2 if code == 2 and log.has_error else 1, explained=log.has_error)


class _LogReader:
    """Picks Tandem's messages out of a job's log. Each stream starts from the top, but no line is shown twice."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._num_seen, self.has_error = show, 0, False
        self.other_lines: deque[str] = deque(maxlen=20)
        """What Ray and libraries wrote after our last message. It is shown if the job dies without an error."""

    async def stream(self, cluster: Cluster, job: str, until: Callable[[], bool]) -> None:
        num_read, partial = 0, ""
        async for text in cluster.client.tail_job_logs(job):
            *lines, partial = (partial + text).split("\n")
            self.read(lines, num_read)
            num_read += len(lines)
            if until():
                return

    def read(self, lines: Sequence[str], first_index: int = 0) -> None:
        for line in lines[self._num_seen - first_index :]:
            self._num_seen += 1
            if line.startswith(PREFIX):
                self.has_error |= line.startswith(f"{PREFIX}error: ")
                self.other_lines.clear()
                self._show(line.removeprefix(PREFIX))
            else:
                self.other_lines.append(line)
