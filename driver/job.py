"""Submits a Ray job and follows it to its real outcome."""

import asyncio
import shlex
import time
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import aiohttp

from driver.cluster import Cluster
from tandem.environment import safe_for_ray
from tandem.errors import RunError
from tandem.messages import PREFIX

STOP_SECONDS = 60
STOPPED = 130


def submit(cluster: Cluster, entrypoint: Sequence[str], env: Mapping[str, str]) -> str:
    name = f"tandem-{time.strftime('%y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    try:
        # Ray hands the entrypoint to a shell. With exec, signals reach the job and not that shell.
        return cluster.client.submit_job(
            entrypoint=f"exec {shlex.join(entrypoint)}", submission_id=name, runtime_env={"env_vars": safe_for_ray(env)}
        )
    except (RuntimeError, OSError) as error:
        raise RunError(f"Ray did not take the job: {error}") from None


def follow(cluster: Cluster, job: str, show: Callable[[str], None]) -> int:
    """Shows the job's messages until it ends, and returns its exit status. `ray job submit` gives 0 for a stop."""
    log = _Log(show)
    try:
        while True:
            with suppress(RuntimeError, aiohttp.ClientError):  # The stream broke. If the job goes on, so do we.
                asyncio.run(log.stream(cluster, job))
            info = cluster.client.get_job_info(job)
            if info.status.is_terminal():
                break
            time.sleep(1)
        log.catch_up(cluster.client.get_job_logs(job))
    except (RuntimeError, OSError) as error:
        raise RunError(f"The Ray cluster was lost while job {job} ran ({type(error).__name__}).") from None

    if info.status == "SUCCEEDED":
        return 0
    if info.status == "STOPPED":
        show("The job was stopped.")
        return STOPPED
    code = info.driver_exit_code
    if not log.has_error:
        reason = (info.message or "").partition("\n")[0]
        how = f"was killed by signal {-code}." if code and code < 0 else f"failed: {reason}"
        show("\n".join([*log.chatter, f"error: The job {how}"]))
    return 2 if code == 2 and log.has_error else 1


def stop(cluster: Cluster, job: str) -> None:
    cluster.client.stop_job(job)
    deadline = time.monotonic() + STOP_SECONDS
    while not cluster.client.get_job_status(job).is_terminal():
        if time.monotonic() > deadline:
            raise RunError(f"The job {job} is still running {STOP_SECONDS} seconds after it was told to stop.")
        time.sleep(0.2)


class _Log:
    """Picks Tandem's messages out of a job's log. Each stream starts from the top, but no line is shown twice."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show = show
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

    def catch_up(self, whole_log: str) -> None:
        for number, line in enumerate(whole_log.removesuffix("\n").split("\n"), start=1):
            self._take(number, line)

    def _take(self, number: int, line: str) -> None:
        if number <= self._num_seen:
            return
        self._num_seen = number
        if line.startswith(PREFIX):
            self.has_error |= line.startswith(f"{PREFIX}error: ")
            self.chatter.clear()
            self._show(line.removeprefix(PREFIX))
        else:
            self.chatter.append(line)
