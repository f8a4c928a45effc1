"""The first node runs Ray's head and the driver, or its ranks of a script, and decides every node's exit status."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from driver.cluster import connection, head, ray_node, torchrun
from driver.cluster.torchrun import TorchrunNode
from driver.display.terminal import show
from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import KEY_VARIABLE, UNFINISHED, JobSpec
from driver.launchers.node.rendezvous import POLL_SECONDS, NodeRank, RendezvousServer
from driver.staging import packages
from tandem.run import batch_files, checkpoints, secrets
from tandem.run.folder import RunFolder
from tandem.system.environment import torch_network
from tandem.system.errors import STOPPED, RunError, TandemError
from tandem.system.hardware import this_node
from tandem.system.messages import count

MAX_ENDS_AT_A_STEP = 3
EXIT_SECONDS = 1800
"""How long the last step and checkpoint may take. The service's own grace period usually ends first."""


class Shutdown(Exception):
    def __init__(self, reason: str, exit_code: int) -> None:
        super().__init__(reason)
        self.exit_code = exit_code


class HeadNode:
    def __init__(self, spec: JobSpec, node: NodeRank, signals: list[int]) -> None:
        self._spec, self._node, self._signals = spec, node, signals
        self._rendezvous, self._control = RendezvousServer(node), ControlDir.of(spec.name)
        self._deadline = time.monotonic() + (spec.seconds or float("inf"))
        self._scripts_ended = 0
        self._head: head.Head | None = None

    def run(self) -> int:
        """Returns the exit status, and sends it to the other nodes."""
        self._control.create()
        key = os.environ.get(KEY_VARIABLE, "").encode() or self._control.key.read_bytes()
        spec = self._spec = self._control.close_inbox() or self._spec  # A preempted job may have an unread spec.
        self._control.clear_exit(spec)
        try:
            packages.install_apt(spec.apt)
            self._rendezvous.gather(spec.port, key, spec.join_seconds, self._check_for_shutdown)
            show(f"{spec.name} has {count(spec.nodes, 'node')}: {', '.join(self._node.hosts)}.")
            exit_code = self._run_driver() if spec.run_dir else self._run_script()
        except Shutdown as shutdown:
            show(f"Exiting, because {shutdown}.")
            if (exit_code := shutdown.exit_code) == UNFINISHED:
                self._control.unfinished.touch()
        except TandemError as error:
            show(f"error: {error}")
            exit_code = error.exit_code
        if exit_code == UNFINISHED and self._control.count_ends_at(self._step()) >= MAX_ENDS_AT_A_STEP:
            show(f"error: {MAX_ENDS_AT_A_STEP} allocations have ended at the same step, so the job gives up.")
            self._control.unfinished.unlink(missing_ok=True)
            exit_code = 1
        # After a signal, only the service knows whether the job was cancelled or will come back.
        if exit_code != UNFINISHED and not (self._signals and self._spec.goes_on and exit_code):
            self._control.record_exit(self._spec, exit_code)
        self._rendezvous.broadcast(exit_code=exit_code)
        if self._head:
            self._head.end()
        return exit_code

    def _run_driver(self) -> int:
        os.environ["MASTER_ADDR"] = self._rendezvous.addresses[0]
        self._head = head.ensure()
        self._rendezvous.broadcast(ray=[self._head.address, (ray_node.folder() / "token").read_text()])
        self._wait_for_ray(self._head)
        while True:
            spec = self._spec
            folder = RunFolder(Path(spec.run_dir or ""))
            folder.stop_request.unlink(missing_ok=True)
            packages.install_pip(spec.pip)
            driver = [sys.executable, "-P", "-m", "driver.execute", *spec.arguments]
            exit_code = self._wait(subprocess.Popen(driver, env=_environment(spec)), signal.SIGUSR1)
            if exit_code in (1, 2):
                self._control.failed.touch()
            if exit_code == 0 or not spec.idle_seconds or not self._wait_for_new_spec(exit_code, folder):
                return exit_code

    def _run_script(self) -> int:
        packages.install_pip(self._spec.pip)
        address, [port] = self._rendezvous.addresses[0], ray_node.free_ports([0])
        self._rendezvous.broadcast(script_port=port)
        script = start_script(self._spec, TorchrunNode(0, self._spec.nodes, address, address, port))
        exit_code, deadline = self._wait(script, signal.SIGTERM), time.monotonic() + EXIT_SECONDS
        while exit_code == 0 and self._scripts_ended < self._spec.nodes - 1:
            if time.monotonic() > deadline:
                raise RunError(f"Some nodes still run the script {EXIT_SECONDS} seconds after the first one ended.")
            self._check_for_shutdown()
            time.sleep(POLL_SECONDS)
        return exit_code

    def _wait_for_ray(self, ours: head.Head) -> None:
        deadline, addresses = time.monotonic() + self._spec.join_seconds, self._rendezvous.addresses
        while len(addresses) > 1:
            joined = {node.address for node in connection.connect_to_head(ours).nodes()}
            if not (missing := [rank for rank, address in addresses.items() if address not in joined]):
                return
            if time.monotonic() > deadline:
                raise RunError(
                    f"Ray on {', '.join(map(self._node.describe, missing))} did not reach {ours.address} in "
                    f"{self._spec.join_seconds:g} seconds (join_minutes)."
                )
            self._check_for_shutdown()
            time.sleep(2 * POLL_SECONDS)

    def _wait(self, process: subprocess.Popen[bytes], stop_signal: signal.Signals) -> int:
        try:
            while process.poll() is None:
                self._check_for_shutdown()
                time.sleep(POLL_SECONDS)
            if process.returncode:  # A lost node or a signal may be the real cause.
                self._check_for_shutdown()
        except Shutdown as shutdown:
            if shutdown.exit_code == UNFINISHED:  # At once, since this process may not live to see the checkpoint.
                self._control.unfinished.touch()
            process.send_signal(stop_signal)
            with suppress(subprocess.TimeoutExpired):
                # A run that finished all the same is done. A script may exit with 0 though it was cut short.
                if process.wait(EXIT_SECONDS) == 0 and self._spec.run_dir:
                    self._control.unfinished.unlink(missing_ok=True)
                    return 0
            raise shutdown from None
        return process.returncode if process.returncode >= 0 else 1

    def _wait_for_new_spec(self, exit_code: int, folder: RunFolder) -> bool:
        """Keeps the nodes and servers up while the user fixes a failed run. Returns whether a new spec came."""
        control, seconds = self._control, self._spec.idle_seconds
        if folder.stop_request.exists():
            return False
        control.open_inbox()
        show(f"The nodes stay for {count(seconds / 60, 'minute')}. The same command resumes on them, with your edits.")
        control.record_exit(self._spec, exit_code)
        deadline = time.monotonic() + seconds
        with suppress(Shutdown):  # A run that failed is not worth another allocation.
            while time.monotonic() < deadline and not (control.has_new_spec() or folder.stop_request.exists()):
                self._check_for_shutdown()
                time.sleep(POLL_SECONDS)
        if spec := control.close_inbox():
            self._spec = spec
            self._check_for_shutdown()
        return bool(spec)

    def _step(self) -> int:
        folder = RunFolder(Path(self._spec.run_dir or "none"))
        return max(checkpoints.latest_step(folder.checkpoints), batch_files.last_step(folder.rollouts))

    def _check_for_shutdown(self) -> None:
        goes_on = self._spec.goes_on
        if self._signals:
            raise Shutdown(f"the job got {signal.Signals(self._signals[0]).name}", STOPPED)
        if self._control.stop_request.exists():
            raise Shutdown("`tandem stop` asked for it", STOPPED)
        if time.monotonic() > self._deadline or self._control.time_is_up.exists():
            raise Shutdown("the job's time is nearly up", UNFINISHED if goes_on else 0 if self._spec.saves else 1)
        for node, exit_code in self._rendezvous.exit_codes().items():
            if exit_code is None:
                raise Shutdown(f"{node} is gone", UNFINISHED if goes_on else 1)
            if exit_code:
                raise Shutdown(f"the script failed on {node}", 1)
            self._scripts_ended += 1
        if self._head and not self._head.process():
            raise Shutdown("Ray's head has ended", UNFINISHED if goes_on else 1)


def start_script(spec: JobSpec, ranks: TorchrunNode) -> subprocess.Popen[bytes]:
    command = torchrun.command(spec.arguments, spec.ranks_per_node or this_node().gpus or 1, ranks)
    return subprocess.Popen(command, env=torch_network(ranks.address) | _environment(spec), cwd=spec.workdir)


def _environment(spec: JobSpec) -> dict[str, str]:
    """Puts the spec's code on PYTHONPATH. After a new spec has come, that is not the code of this process."""
    env = os.environ | spec.env
    libraries = [spec.code, *[str(packages.folder_for(spec.pip))] * bool(spec.pip), spec.env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, libraries))
    if (file := ControlDir.of(spec.name).secrets).exists():
        env |= secrets.load(variables := secrets.job_variables(file, [])) | variables
    return env
