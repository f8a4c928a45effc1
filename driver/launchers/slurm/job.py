"""A submitted Slurm job, as the login node sees it."""

import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from driver.display.tail import tail_lines
from driver.launchers.base import JobHandle, JobStatus, LaunchRecord, Show, state_after
from driver.launchers.control_dir import ControlDir
from tandem.system.errors import STOPPED, InputError
from tandem.system.processes import output_of

POLL_SECONDS = 5
"""The time between two queries of Slurm's controller, which all users share."""
END_SECONDS = 180
FAILURES = ("FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "GONE")
ENDED = {"COMPLETED": "finished", "CANCELLED": "stopped"} | dict.fromkeys(FAILURES, "failed")


def ask_slurm(*command: str, env: Mapping[str, str] | None = None) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"There is no {command[0]} here. Run this on a login node of the Slurm cluster.")
    return output_of(command, f"{command[0]} failed", 120, env)


class SlurmJob(JobHandle):
    can_keep_nodes = True

    def __init__(self, launch: LaunchRecord) -> None:
        super().__init__(launch)
        self._control, self.log = ControlDir.of(launch.name), Path(launch.details["log"])

    def status(self) -> JobStatus:
        state, reason = self._queue_state()
        exit_code = self._control.exit_code(self.launch.order_id)
        left = self.launch.details["_held"] and self._control.ended.exists()
        alive = state not in ENDED and not left
        why = f", {reason}" if state == "PENDING" and reason != "None" else ""
        detail = "left your allocation" if left else state.lower() + why
        if alive and self._control.waiting:
            detail = "its nodes wait for the same command"
        if not alive:
            self._control.secrets.unlink(missing_ok=True)
        if exit_code is not None:
            return JobStatus(state_after(exit_code), detail, alive)
        return JobStatus("starting" if alive else ENDED.get(state, "failed"), detail, alive)

    def show_log(self, show: Show, *, follow: bool) -> None:
        if not (follow or self.log.exists()):
            show(f"Slurm job {self.launch.id} has no log yet ({self.status().detail}).")
        tail_lines(self.log, 0, self._while_running(show) if follow else lambda: False, show)

    def follow(self, show: Show) -> int:
        tail_lines(self.log, self.launch.details.get("_read_from", 0), self._while_running(show), show)
        if (exit_code := self._control.exit_code(self.launch.order_id)) is not None:
            if not self._control.waiting:
                self.wait_for_end()
            return exit_code
        status = self.status()
        show(f"Slurm job {self.launch.id} has ended ({status.detail}). The same command submits it again.")
        return STOPPED if status.state == "stopped" else 1

    def stop(self) -> None:
        self._control.stop_request.touch()
        if self._queue_state()[0] == "PENDING":  # A running job exits by itself, after its checkpoint.
            ask_slurm("scancel", self.launch.id)

    def wait_for_end(self) -> None:
        deadline = time.monotonic() + END_SECONDS
        while self.status().alive and time.monotonic() < deadline:
            time.sleep(1)

    def _queue_state(self) -> tuple[str, str]:
        """Returns the job's state and Slurm's reason for it."""
        squeue = "squeue", "--noheader", "--all", "--states=all", "--format=%A|%T|%r"
        try:
            listing = ask_slurm(*squeue, f"--jobs={self.launch.id}")
        except InputError:  # Slurm has purged the job. If its controller is down instead, this call fails too.
            listing = ask_slurm(*squeue, "--me")
        rows = (line.split("|", 2) for line in listing.splitlines())
        return next(((state, reason) for job, state, reason in rows if job == self.launch.id), ("GONE", "None"))

    def _while_running(self, show: Show) -> Callable[[], bool]:
        asked, last = 0.0, JobStatus("starting", "running", alive=True)

        def is_running() -> bool:
            nonlocal asked, last
            if time.monotonic() - asked > POLL_SECONDS:
                try:
                    now = self.status()
                except InputError as error:  # The controller is down, but the job may be fine.
                    now = JobStatus("starting", f"unknown, since {error}", alive=True)
                if now.detail != last.detail and now.detail.startswith(("pending", "unknown")):
                    show(f"Slurm job {self.launch.id} is {now.detail}.")
                asked, last = time.monotonic(), now
            return last.alive and self._control.exit_code(self.launch.order_id) is None

        return is_running
