"""`tandem status`, `logs` and `stop`. They need only the run's folder, or the record of its launch."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path

from driver.cluster import head
from driver.display.status import describe
from driver.display.tail import POLL_SECONDS, tail_lines
from driver.launchers.base import LaunchRecord
from tandem.run import heartbeat
from tandem.run.folder import RunFolder
from tandem.run.status import Status, registered, status_of
from tandem.system.errors import InputError, RunError, naming_bad_paths
from tandem.system.messages import printable
from tandem.system.paths import absolute

FREE_SECONDS = 90


@naming_bad_paths()
def status(run_dir: Path | None, *, as_json: bool) -> None:
    if run_dir:
        found = _status(RunFolder(absolute(run_dir)))
        print(json.dumps(asdict(found), indent=2) if as_json else printable(describe(found)))
        return
    ours, runs = head.running(), [each for each in map(status_of, registered()) if each.on_cluster]
    if as_json:
        print(json.dumps({"head": ours and ours.address, "runs": list(map(asdict, runs))}, indent=2))
    else:
        print(f"This home's Ray head is at {ours.address}." if ours else "No Ray head of this home is running.")
        print(printable("\n".join(map(describe, runs))) or "None of its runs holds anything.")


@naming_bad_paths()
def logs(run_dir: Path, process: str | None, *, follow: bool) -> None:
    folder = RunFolder(absolute(run_dir))
    if launch := LaunchRecord.of(folder.path):
        if not process:
            return launch.job().show_log(_print, follow=follow)
        folder = RunFolder(Path(launch.run_dir or ""))
        if not folder.record():
            raise InputError(f"That log is in {folder.logs} on the nodes. Without a name, you get the job's.")
    status_of(folder)
    if (process := process or "job") not in (known := sorted(path.stem for path in folder.logs.glob("*.log"))):
        raise InputError(f"{folder.logs} has no log of {process!r}. It has: {', '.join(known) or 'none'}.")
    return tail_lines(folder.logs / f"{process}.log", 0, lambda: follow and _has_job(folder), _print)


@naming_bad_paths()
def stop(run_dir: Path, wait_minutes: float, *, keep: bool = False) -> None:
    folder, deadline = RunFolder(absolute(run_dir)), time.monotonic() + wait_minutes * 60
    launch, before = LaunchRecord.of(folder.path), _status(folder)
    if not before.on_cluster:
        print(f"Nothing of the run is on a cluster. It is {before.state}, at step {before.step}.")
        return
    if keep and launch and not launch.job().can_keep_nodes:
        raise InputError(f"{launch.service.title()} can't keep servers for a later job. Leave out --keep.")
    if folder.record() and (here := status_of(folder)).on_cluster:
        read_from = (log := folder.logs / "job.log").stat().st_size
        (folder.pause_request if keep else folder.stop_request).touch()
        if here.job_pid:
            print("Asked the job to checkpoint and leave.", flush=True)
            tail_lines(log, read_from, lambda: _has_job(folder) and time.monotonic() < deadline, _print)
        if not keep:
            _wait(lambda: status_of(folder), min(deadline, time.monotonic() + FREE_SECONDS), POLL_SECONDS)
    if keep:
        print(printable(describe(_status(folder))))
        return
    if launch and launch.job().status().alive:
        print(f"Asked {launch.service.title()} job {launch.id} to leave.", flush=True)
        launch.job().stop()
    now = _wait(lambda: _status(folder), deadline, 2)
    saved = f", with a checkpoint at step {now.checkpoint_step}," if folder.record() or now.checkpoint_step else ""
    print(f"The run is {now.state}{saved} and holds nothing.")


def _status(folder: RunFolder) -> Status:
    if not (launch := LaunchRecord.of(folder.path)):
        return status_of(folder)
    job, there = launch.job().status(), RunFolder(Path(launch.run_dir or ""))
    about = {"service": launch.service, "id": launch.id, "name": launch.name, "state": job.detail}
    if there.record():
        found = status_of(there)
        # Between two jobs, as while it is requeued, the folder only knows how the last one ended.
        state = job.state if job.alive and not found.job_pid and found.state != "finished" else found.state
        state = "stopped" if job.state == "stopped" and state == "failed" and not found.job_pid else state
    else:
        told = {each.name: job.run[each.name] for each in fields(Status) if each.name in job.run}
        found, state = replace(Status(str(there.path), job.state), **told), job.state
        state = found.state if state == "finished" and found.state == "stopped" else state  # by its time budget
        found = replace(found, on_cluster=False)
    error = found.error if state == "failed" else None
    return replace(found, state=state, error=error, on_cluster=found.on_cluster or job.alive, launch=about)


def _wait(look: Callable[[], Status], deadline: float, seconds: float) -> Status:
    while (now := look()).on_cluster:
        if time.monotonic() > deadline:
            at_once = "cancelling its job" if now.launch else "`tandem down`"
            raise RunError(f"The run has not left yet. The request stands, and {at_once} ends it now.\n{describe(now)}")
        time.sleep(seconds)
    return now


def _has_job(folder: RunFolder) -> bool:
    return bool(heartbeat.read(folder.heartbeat("job")))


def _print(line: str) -> None:
    print(printable(line), flush=True)
