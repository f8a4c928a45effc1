"""Reads a run's state and stops it, whether it is on a Ray cluster or in a launcher's job."""

import time
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

from driver.display.tail import POLL_SECONDS, tail_lines
from driver.launchers.base import LaunchRecord, Show
from tandem.run import heartbeat
from tandem.run.folder import RunFolder
from tandem.run.status import Status, status_of
from tandem.system.errors import InputError, RunError

FREE_SECONDS = 90


def has_job(folder: RunFolder) -> bool:
    return bool(heartbeat.read(folder.heartbeat("job")))


def stop_run(folder: RunFolder, show: Show, *, keep: bool, wait_minutes: float) -> Status:
    launch, deadline = LaunchRecord.of(folder.path), time.monotonic() + wait_minutes * 60
    if keep and launch and not launch.job().can_keep_nodes:
        raise InputError(f"{launch.service.title()} can't keep servers for a later job. Leave out --keep.")
    if folder.record() and (here := status_of(folder)).on_cluster:
        read_from = (log := folder.logs / "job.log").stat().st_size
        (folder.pause_request if keep else folder.stop_request).touch()
        if here.job_pid:
            show("Asked the job to checkpoint and exit.")
            tail_lines(log, read_from, lambda: has_job(folder) and time.monotonic() < deadline, show)
        if not keep:
            _wait(lambda: status_of(folder), min(deadline, time.monotonic() + FREE_SECONDS), POLL_SECONDS)
    if keep:
        return full_status(folder)
    if launch and launch.job().status().alive:
        show(f"Asked {launch.service.title()} job {launch.id} to stop.")
        launch.job().stop()
    return _wait(lambda: full_status(folder), deadline, 2)


def full_status(folder: RunFolder) -> Status:
    """Combines what the run's folder says with what the launcher's service says."""
    if not (launch := LaunchRecord.of(folder.path)):
        return status_of(folder, with_lost_fraction=True)
    job, there = launch.job().status(), RunFolder(Path(launch.run_dir or ""))
    about = {"service": launch.service, "id": launch.id, "name": launch.name, "state": job.detail}
    if there.record():
        found = status_of(there, with_lost_fraction=True)
        # Between two jobs, as while it is requeued, the folder only knows how the last one ended.
        state = job.state if job.alive and not found.job_pid and found.state != "finished" else found.state
        state = "stopped" if job.state == "stopped" and state == "failed" and not found.job_pid else state
    else:
        reported = {each.name: job.run[each.name] for each in fields(Status) if each.name in job.run}
        found, state = replace(Status(str(there.path), job.state), **reported), job.state
        state = found.state if state == "finished" and found.state == "stopped" else state  # run.hours ended it early.
        found = replace(found, on_cluster=False)
    error = found.error if state == "failed" else None
    return replace(found, state=state, error=error, on_cluster=found.on_cluster or job.alive, launch=about)


def _wait(poll: Callable[[], Status], deadline: float, seconds: float) -> Status:
    while (now := poll()).on_cluster:
        if time.monotonic() > deadline:
            at_once = "cancel its job" if now.launch else "run `tandem down`"
            raise RunError(f"The run is still stopping. To end it now, {at_once}. `tandem status` shows what is left.")
        time.sleep(seconds)
    return now
