"""The first node's work: the head and the driver, or its part of a script, and then the outcome for all."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from driver.cluster import connection, head, ray_node, torchrun
from driver.cluster.torchrun import Meeting
from driver.display.terminal import show
from driver.launchers.crew import POLL_SECONDS, NodeRank, RendezvousServer
from driver.launchers.mailbox import ControlDir
from driver.launchers.order import GO_ON, JobSpec
from driver.staging import packages
from tandem.run import batch_files, checkpoints, secrets
from tandem.run.folder import RunFolder
from tandem.system.environment import torch_network
from tandem.system.errors import STOPPED, RunError, TandemError
from tandem.system.hardware import this_node
from tandem.system.messages import count

MAX_IDLE_ALLOCATIONS = 3
PARTING_SECONDS = 1800
"""For the step and the checkpoint. Mostly the service's own patience ends first."""


class Leave(Exception):
    def __init__(self, reason: str, exit_code: int) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class HeadNode:
    def __init__(
        self, order: JobSpec, place: NodeRank, crew: RendezvousServer, mailbox: ControlDir, signals: list[int]
    ) -> None:
        self._order, self._place, self._crew, self._mailbox, self._signals = order, place, crew, mailbox, signals
        self._deadline = time.monotonic() + (order.seconds or float("inf"))
        self._scripts: dict[str, int] = {}
        self._head: head.Head | None = None

    def work(self, key: bytes) -> int:
        """Returns the exit status of every node."""
        order = self._order = self._mailbox.close_inbox() or self._order  # Preemption may have come just then.
        self._mailbox.forget(order)
        try:
            packages.install_apt(order.apt)
            self._crew.gather(order.port, key, order.join_seconds, self._check)
            show(f"{order.name} has {count(order.nodes, 'node')}: {', '.join(self._place.hosts)}.")
            exit_code = self._run() if order.run_dir else self._run_script()
        except Leave as leave:
            show(f"Leaving, because {leave}.")
            if (exit_code := leave.exit_code) == GO_ON:
                self._mailbox.unfinished.touch()
        except TandemError as error:
            show(f"error: {error}")
            exit_code = error.exit_code
        if exit_code == GO_ON and self._mailbox.note_progress(self._step()) >= MAX_IDLE_ALLOCATIONS:
            show(f"error: {MAX_IDLE_ALLOCATIONS} allocations have ended at the same step, so no more is asked for.")
            self._mailbox.unfinished.unlink(missing_ok=True)
            exit_code = 1
        # After a signal, only the service knows whether the job was cancelled or will come back.
        if exit_code != GO_ON and not (self._signals and self._order.goes_on and exit_code):
            self._mailbox.report(self._order, exit_code)
        if self._head:
            self._crew.tell(leave=exit_code)
            self._head.end()
        return exit_code

    def _run(self) -> int:
        os.environ["MASTER_ADDR"] = self._crew.addresses[0]
        self._head = head.ensure()
        self._crew.tell(ray=[self._head.address, (ray_node.folder() / "token").read_text()])
        self._wait_for_ray(self._head)
        while True:
            order = self._order
            folder = RunFolder(Path(order.run_dir or ""))
            folder.stop_request.unlink(missing_ok=True)
            packages.install_pip(order.pip)
            driver = [sys.executable, "-P", "-m", "driver.execute", *order.arguments]
            exit_code = self._wait(subprocess.Popen(driver, env=_environment(order)), signal.SIGUSR1)
            if exit_code in (1, 2):
                self._mailbox.failed.touch()
            if exit_code == 0 or not order.idle_seconds or not self._await_order(exit_code, folder):
                return exit_code

    def _run_script(self) -> int:
        packages.install_pip(self._order.pip)
        address, [port] = self._crew.addresses[0], ray_node.free_ports([0])
        self._crew.tell(script_port=port)
        script = start_script(self._order, Meeting(0, self._order.nodes, address, address, port))
        exit_code, deadline = self._wait(script, signal.SIGTERM), time.monotonic() + PARTING_SECONDS
        while exit_code == 0 and len(self._scripts) < self._order.nodes - 1:
            if time.monotonic() > deadline:
                raise RunError(f"The script ended on the first node, and {PARTING_SECONDS} seconds later not on all.")
            self._check()
            time.sleep(POLL_SECONDS)
        return exit_code

    def _wait_for_ray(self, ours: head.Head) -> None:
        deadline, addresses = time.monotonic() + self._order.join_seconds, self._crew.addresses
        while len(addresses) > 1:
            joined = {node.address for node in connection.connect_to_head(ours).nodes()}
            if not (missing := [rank for rank, address in addresses.items() if address not in joined]):
                return
            if time.monotonic() > deadline:
                raise RunError(
                    f"Ray on {', '.join(map(self._place.describe, missing))} did not reach {ours.address} in "
                    f"{self._order.join_seconds:g} seconds (join_minutes)."
                )
            self._check()
            time.sleep(2 * POLL_SECONDS)

    def _wait(self, process: subprocess.Popen[bytes], ask_to_leave: signal.Signals) -> int:
        try:
            while process.poll() is None:
                self._check()
                time.sleep(POLL_SECONDS)
            if process.returncode:  # The cause may lie outside it.
                self._check()
        except Leave as leave:
            if leave.exit_code == GO_ON:  # At once, since this process may not live to see the checkpoint.
                self._mailbox.unfinished.touch()
            process.send_signal(ask_to_leave)
            with suppress(subprocess.TimeoutExpired):
                # A run that finished all the same is done. A script may say 0 when it is only cut short.
                if process.wait(PARTING_SECONDS) == 0 and self._order.run_dir:
                    self._mailbox.unfinished.unlink(missing_ok=True)
                    return 0
            raise leave from None
        return process.returncode if process.returncode >= 0 else 1

    def _await_order(self, exit_code: int, folder: RunFolder) -> bool:
        """The nodes, and any servers on them, wait for the user to mend the run."""
        mailbox, seconds = self._mailbox, self._order.idle_seconds
        if folder.stop_request.exists():
            return False
        mailbox.open_inbox()
        show(
            f"The nodes stay for {count(seconds / 60, 'minute')}. The same command stages your code again and attaches."
        )
        mailbox.report(self._order, exit_code)
        deadline = time.monotonic() + seconds
        with suppress(Leave):  # A run that failed is not worth another allocation.
            while time.monotonic() < deadline and not (mailbox.has_mail() or folder.stop_request.exists()):
                self._check()
                time.sleep(POLL_SECONDS)
        if order := mailbox.close_inbox():
            self._order = order
            self._check()
        return bool(order)

    def _step(self) -> int:
        folder = RunFolder(Path(self._order.run_dir or "none"))
        return max(checkpoints.latest_step(folder.checkpoints), batch_files.last_step(folder.rollouts))

    def _check(self) -> None:
        goes_on = self._order.goes_on
        if self._signals:
            raise Leave(f"the job got {signal.Signals(self._signals[0]).name}", STOPPED)
        if self._mailbox.stop_request.exists():
            raise Leave("`tandem stop` asked for it", STOPPED)
        if time.monotonic() > self._deadline or self._mailbox.time_is_up.exists():
            raise Leave("the job's time is nearly up", GO_ON if goes_on else 0 if self._order.saves else 1)
        for node, exit_code in self._crew.news().items():
            if exit_code is None:
                raise Leave(f"{node} is gone", GO_ON if goes_on else 1)
            if exit_code:
                raise Leave(f"the script failed on {node}", 1)
            self._scripts[node] = exit_code
        if self._head and not self._head.process():
            raise Leave("Ray's head has ended", GO_ON if goes_on else 1)


def start_script(order: JobSpec, meeting: Meeting) -> subprocess.Popen[bytes]:
    command = torchrun.command(order.arguments, order.ranks_per_node or this_node().gpus or 1, meeting)
    return subprocess.Popen(command, env=torch_network(meeting.address) | _environment(order), cwd=order.workdir)


def _environment(order: JobSpec) -> dict[str, str]:
    """With the order's code, which after a mend is not the code of this process."""
    env = os.environ | order.env
    libraries = [order.code, *[str(packages.folder_for(order.pip))] * bool(order.pip), order.env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, libraries))
    if (file := ControlDir.of(order.name).secrets).exists():
        env |= secrets.load(pointer := secrets.job_variables(file, [])) | pointer
    return env
