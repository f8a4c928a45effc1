"""`tandem status`, `logs`, `scale` and `stop`. They need only the run's folder, or the record of its launch."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from driver.api.run import Run
from driver.api.state import full_status, has_job, stop_run
from driver.cluster import head
from driver.commands.options import AsJson
from driver.display.tail import POLL_SECONDS, tail_lines
from driver.launchers.base import LaunchRecord
from tandem.run import heartbeat
from tandem.run.folder import RunFolder
from tandem.run.status import Status, registered, status_of
from tandem.system.errors import InputError, RunError
from tandem.system.messages import count, printable
from tandem.system.paths import absolute
from tandem.system.publish import write_file

MAX_SERVERS = 1024


def status(
    run_dir: Annotated[Path | None, typer.Argument(help="Without it, all runs that hold anything.")] = None,
    as_json: AsJson = False,
) -> None:
    if run_dir:
        found = Run(run_dir).status()
        print(json.dumps(asdict(found), indent=2) if as_json else printable(_describe(found)))
        return
    ours, alive = head.running(), [folder for folder in registered() if status_of(folder).on_cluster]
    runs = [status_of(folder, with_lost_fraction=True) for folder in alive]
    if as_json:
        print(json.dumps({"head": ours and ours.address, "runs": list(map(asdict, runs))}, indent=2))
    else:
        print(f"This home's Ray head is at {ours.address}." if ours else "No Ray head of this home is running.")
        print(printable("\n".join(map(_describe, runs))) or "None of its runs holds anything.")


def logs(
    run_dir: Path,
    process: Annotated[str | None, typer.Argument(help="job, session, trainer-N or server-N.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep showing it until the job ends.")] = False,
) -> None:
    folder = RunFolder(absolute(run_dir))
    if launch := LaunchRecord.of(folder.path):
        if not process:
            return launch.job().show_log(_print, follow=follow)
        folder = RunFolder(Path(launch.run_dir or ""))
        if not folder.record():
            raise InputError(f"That log is in {folder.logs} on the nodes. Without a name, you get the job's.")
    status_of(folder)  # Fails if the folder holds no run.
    if (process := process or "job") not in (known := sorted(path.stem for path in folder.logs.glob("*.log"))):
        raise InputError(f"{folder.logs} has no log of {process!r}. It has: {', '.join(known) or 'none'}.")
    tail_lines(folder.logs / f"{process}.log", 0, lambda: follow and has_job(folder), _print)
    return None


def scale(
    run_dir: Path,
    servers: Annotated[int, typer.Option(min=1, max=MAX_SERVERS, help="How many servers the run should have.")],
    wait_minutes: Annotated[float, typer.Option(min=0, help="How long to wait for them. 0 returns at once.")] = 30,
) -> None:
    """The number holds until the job ends. The next job starts rollout.servers."""
    folder, deadline = RunFolder(absolute(run_dir)), time.monotonic() + wait_minutes * 60
    if launch := LaunchRecord.of(folder.path):
        folder = RunFolder(Path(launch.run_dir or ""))
        if not folder.record():
            raise InputError(f"This machine doesn't see {folder.path}. Run `tandem scale` on one that does.")
    state = status_of(folder).state
    if not (job := heartbeat.read(folder.heartbeat("job"))):
        raise InputError(f"The run is {state}, and has no job. Repeat its command with --rollout.servers {servers}.")
    if reason := job.get("fixed_servers", "an older Tandem runs the job"):
        raise InputError(f"The run's servers can't be scaled, because {reason}.")
    write_file(folder.scale_request, str(servers))
    print(f"Asked the job for {count(servers, 'server')}.", flush=True)
    while wait_minutes:
        versions = [each["weight_version"] for each in status_of(folder).servers]
        of_policy = [each for each in versions if not (each or "").startswith("of the")]
        if (serving := sum(map(bool, of_policy))) == len(of_policy) == servers:
            return print(f"The run has {count(servers, 'server')}.")
        if not has_job(folder):
            raise RunError(f"The run is {status_of(folder).state}.")
        if time.monotonic() > deadline:
            raise RunError(f"The run has {serving} serving. The request stands, and a server starts once it gets GPUs.")
        time.sleep(POLL_SECONDS)
    return None


def stop(
    run_dir: Path,
    wait_minutes: Annotated[float, typer.Option(min=0, help="How long to wait for the step and the checkpoint.")] = 30,
    keep: Annotated[bool, typer.Option("--keep", help="Leave servers and nodes for the next command.")] = False,
) -> None:
    folder = RunFolder(absolute(run_dir))
    if not (before := full_status(folder)).on_cluster:
        return print(f"Nothing of the run is on a cluster. It is {before.state}, at step {before.step}.")
    now = stop_run(folder, _print, keep=keep, wait_minutes=wait_minutes)
    has_saved = folder.record() or now.checkpoint_step
    saved = f", with a checkpoint at step {now.checkpoint_step}," if has_saved else ""
    return print(printable(_describe(now)) if keep else f"The run is {now.state}{saved} and holds nothing.")


def _describe(status: Status) -> str:
    lines = [f"{status.run_dir}: {status.state}, at step {status.step}{f' of {status.steps}' if status.steps else ''}"]
    if status.attempt:
        lines[0] += f", attempt {status.attempt}"
        lines += [f"  saved    checkpoint at step {status.checkpoint_step}, journal up to step {status.journal_step}"]
    if launch := status.launch:
        lines.append(f"  {launch['service']:9}job {launch['id']}, {launch['name']}: {launch['state']}")
    if status.error:
        lines.append(f"  error    {status.error}")
    if status.lost_fraction:
        lines.append(f"  faults   cost {status.lost_fraction:.1%} of the run's time")
    if status.on_cluster and status.user:
        waiting = "" if status.idle_seconds_left is None else f", for {status.idle_seconds_left / 60:.0f} min more"
        lines.append(f"  holds    {count(status.gpus, 'GPU')}, started by {status.user}{waiting}")
    if status.job_pid:
        lines.append(f"  job      process {status.job_pid} on {status.job_host}")
    if status.trainer_pids:
        lines.append(f"  trainer  {_processes(status.trainer_pids)}")
    if status.standby_pids:
        lines.append(f"  standby  {_processes(status.standby_pids)}")
    if status.session_pid:
        lines.append(f"  session  {_processes([status.session_pid])}")
    for server in status.servers:
        weights = f"serving weights {server['weight_version']}" if server["weight_version"] else "not serving"
        whose = _processes([server["pid"]]) if server["pid"] else "someone else's"
        lines.append(f"  server   {whose} at {server['url']}, {weights}")
    return "\n".join(lines)


def _processes(pids: list[int]) -> str:
    return f"{'process' if len(pids) == 1 else 'processes'} {', '.join(map(str, pids))}"


def _print(line: str) -> None:
    print(printable(line), flush=True)
