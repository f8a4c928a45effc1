"""`tandem status`, `logs` and `stop`. They need only the run's folder, so they work from any machine that sees it."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from driver import head
from driver.display.status import describe
from tandem.errors import InputError, RunError, naming_bad_paths
from tandem.messages import printable
from tandem.paths import absolute
from tandem.run import pulse
from tandem.run.folder import RunFolder
from tandem.run.status import registered, status_of

POLL_SECONDS = 0.25
FREE_SECONDS = 90


@naming_bad_paths()
def status(run_dir: Path | None, *, as_json: bool) -> None:
    if run_dir:
        found = status_of(RunFolder(absolute(run_dir)))
        print(json.dumps(asdict(found), indent=2) if as_json else printable(describe(found)))
        return
    ours, runs = head.running(), [each for each in map(status_of, registered()) if each.on_cluster]
    if as_json:
        print(json.dumps({"head": ours and ours.address, "runs": list(map(asdict, runs))}, indent=2))
    else:
        print(f"This home's Ray head is at {ours.address}." if ours else "No Ray head of this home is running.")
        print(printable("\n".join(map(describe, runs))) or "None of its runs holds anything.")


@naming_bad_paths()
def logs(run_dir: Path, process: str, *, follow: bool) -> None:
    folder = RunFolder(absolute(run_dir))
    status_of(folder)
    if process not in (known := sorted(path.stem for path in folder.logs.glob("*.log"))):
        raise InputError(f"{folder.logs} has no log of {process!r}. It has: {', '.join(known) or 'none'}.")
    _print_log(folder.logs / f"{process}.log", 0, lambda: follow and bool(pulse.read(folder.pulse("job"))))


@naming_bad_paths()
def stop(run_dir: Path, wait_minutes: float) -> None:
    folder = RunFolder(absolute(run_dir))
    if not (before := status_of(folder)).on_cluster:
        print(f"Nothing of the run is on a cluster. It is {before.state}, at step {before.step}.")
        return
    log, deadline = folder.logs / "job.log", time.monotonic() + wait_minutes * 60
    read_from = log.stat().st_size
    folder.stop_request.touch()
    if before.job_pid:
        print("Asked the job to checkpoint and leave.", flush=True)
        _print_log(log, read_from, lambda: bool(pulse.read(folder.pulse("job"))) and time.monotonic() < deadline)
    deadline = min(deadline, time.monotonic() + FREE_SECONDS)
    while (now := status_of(folder)).on_cluster:
        if time.monotonic() > deadline:
            raise RunError(
                f"The run has not left yet. The request stands, and `tandem down` ends it now.\n{describe(now)}"
            )
        time.sleep(POLL_SECONDS)
    print(f"The run is {now.state}, with a checkpoint at step {now.checkpoint_step}, and holds nothing.")


def _print_log(log: Path, offset: int, more_to_come: Callable[[], bool]) -> None:
    with log.open(encoding="utf-8", errors="replace", newline="\n") as file:
        file.seek(offset)
        while True:
            going = more_to_come()
            for line in iter(file.readline, ""):
                print(printable(line), end="", flush=going)
            if not going:
                return
            time.sleep(POLL_SECONDS)
