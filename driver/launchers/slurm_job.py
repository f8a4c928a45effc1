"""A submitted Slurm job, as the login node sees it."""

import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from driver.display.tail import tail_lines
from driver.launchers.mailbox import ControlDir
from driver.launchers.service import JobHandle, Launch, Show, Standing
from tandem.system.errors import STOPPED, InputError, RunError

ASK_SECONDS = 5
"""Between two questions to the controller, which all users share."""
END_SECONDS = 180
ENDED = {"COMPLETED": "finished", "CANCELLED": "stopped"} | dict.fromkeys(
    ("FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE", "GONE"), "failed"
)


def ask_slurm(*command: str, env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise InputError(f"There is no {command[0]} here. Run this on a login node of the Slurm cluster.") from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} gave no answer in two minutes.") from None
    if done.returncode:
        raise InputError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


class SlurmJob(JobHandle):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._mailbox, self.log = ControlDir.of(launch.name), Path(launch.details["log"])

    def standing(self) -> Standing:
        try:
            answer = ask_slurm("squeue", "--noheader", "--states=all", f"--jobs={self.launch.id}", "--format=%T %r")
        except InputError as error:
            if "Invalid job id" not in str(error):
                raise
            answer = ""
        state, _, reason = (answer.strip() or "GONE").partition(" ")
        outcome = self._mailbox.outcome(self.launch.order_id)
        left = self.launch.details["_held"] and self._mailbox.ended.exists()
        alive = state not in ENDED and not left
        why = f", {reason}" if state == "PENDING" and reason != "None" else ""
        words = "left your allocation" if left else state.lower() + why
        if alive and self._mailbox.waiting:
            words = "its nodes wait for the same command"
        if not alive:
            self._mailbox.secrets.unlink(missing_ok=True)
        if outcome is not None:
            return Standing({0: "finished", STOPPED: "stopped"}.get(outcome, "failed"), words, alive)
        return Standing("starting" if alive else ENDED.get(state, "failed"), words, alive)

    def show_log(self, show: Show, *, follow: bool) -> None:
        if not (follow or self.log.exists()):
            show(f"Slurm job {self.launch.id} has no log yet ({self.standing().words}).")
        tail_lines(self.log, 0, self._going(show) if follow else lambda: False, show)

    def follow(self, show: Show) -> int:
        tail_lines(self.log, self.launch.details.get("_read_from", 0), self._going(show), show)
        if (outcome := self._mailbox.outcome(self.launch.order_id)) is not None:
            if not self._mailbox.waiting:
                self.wait_for_end()
            return outcome
        standing = self.standing()
        show(f"Slurm job {self.launch.id} has ended ({standing.words}). The same command submits it again.")
        return STOPPED if standing.state == "stopped" else 1

    def stop(self) -> None:
        self._mailbox.stop_request.touch()
        if self.standing().words.startswith("pending"):  # One that is running leaves by itself, after its checkpoint.
            ask_slurm("scancel", self.launch.id)

    def wait_for_end(self) -> None:
        deadline = time.monotonic() + END_SECONDS
        while self.standing().alive and time.monotonic() < deadline:
            time.sleep(1)

    def _going(self, show: Show) -> Callable[[], bool]:
        asked, last = 0.0, Standing("starting", "running", alive=True)

        def going() -> bool:
            nonlocal asked, last
            if time.monotonic() - asked > ASK_SECONDS:
                try:
                    now = self.standing()
                except (InputError, RunError) as error:  # The controller is away, and the job may well go on.
                    now = Standing("starting", f"unknown, since {error}", alive=True)
                if now.words != last.words and now.words.startswith(("pending", "unknown")):
                    show(f"Slurm job {self.launch.id} is {now.words}.")
                asked, last = time.monotonic(), now
            return last.alive and self._mailbox.outcome(self.launch.order_id) is None

        return going
