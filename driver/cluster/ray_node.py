"""Runs one `ray start`, as a head or a worker node. It calls no outside address, and wants a token."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import psutil

from tandem.system import paths
from tandem.system.environment import JOB_STOP_ENV, LOOPBACK, bypass_proxy, is_forwarded, is_secret
from tandem.system.errors import RunError
from tandem.system.hardware import this_node
from tandem.system.processes import kill, start_time, wait_for_exit
from tandem.system.publish import write_file

RAY = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
USER_HOME = "TANDEM_USER_HOME"
"""Ray runs with a private HOME. This variable holds the user's real one, for its jobs."""
NODE_FOLDER = "TANDEM_NODE_FOLDER"
"""A launched job sets this, to keep its Ray apart from any other that the user has on the same machine."""
SPARE_PORTS = range(20_000, 32_768)
"""Below Linux's ephemeral ports, which an outgoing connection could take before Ray listens on them."""


@dataclass(frozen=True)
class RayNode:
    pid: int
    started: float
    """The process's start time, which tells it from a later process with the same pid."""
    temp_dir: str

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            if (started := start_time(self.pid)) and abs(started - self.started) < 0.5:
                return psutil.Process(self.pid)
        return None

    def members(self) -> set[psutil.Process]:
        """Returns the node's process and its descendants, also those that were orphaned when it was killed."""
        roots = {leader} if (leader := self.process()) else set()
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                # A process that renames itself wipes its environment, but stays in the session and the folder.
                in_session = os.getsid(process.pid) == self.pid and Path(process.cwd()) == folder()
                if in_session or process.environ().get("RAY_TMPDIR") == self.temp_dir:
                    roots.add(process)
        members = set(roots)
        for process in roots:
            with suppress(psutil.Error):
                members.update(process.children(recursive=True))
        return members - {psutil.Process()}

    def end(self) -> bool:
        """Ends all of the node's processes, and returns whether any was running."""
        members = self.members()
        if leader := self.process():
            with suppress(psutil.Error):
                leader.terminate()
            wait_for_exit({leader}, seconds=10)
        if left := kill(members | self.members()):
            raise RunError(f"Ray's processes {sorted(process.pid for process in left)} did not end on SIGKILL.")
        shutil.rmtree(self.temp_dir, ignore_errors=True)
        return bool(members)


def folder() -> Path:
    # A home may be on storage that several machines share, and a head belongs to one.
    return Path(os.environ.get(NODE_FOLDER) or paths.home() / "heads" / socket.gethostname())


def log() -> Path:
    return folder() / "head.log"


def ray_env(host: str) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder() / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With 1, Ray takes 127.0.0.1 to mean the machine's routable address, and probes a public one to find it.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if host == LOOPBACK else "1",
        **bypass_proxy([host], os.environ),
    }


def start(host: str, token: str, flags: Sequence[str], more_env: Mapping[str, str]) -> RayNode:
    """Starts a node with these further flags of `ray start`, and doesn't wait until it is ready."""
    # A bootstrap config, however empty, keeps the dashboard from asking the clouds' metadata addresses where it is.
    write_file(folder() / "ray_bootstrap_config.yaml", "{}\n")
    write_file(folder() / "token", token, mode=0o600)
    # Ray's socket paths must stay under 107 bytes, and it opens its own folders to everyone.
    temp_dir = tempfile.mkdtemp(prefix="tandem-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")

    # Ray outlives this shell. Secrets and NCCL settings come with each job, or they would go stale here.
    env = {
        name: value
        for name, value in os.environ.items()
        if not (is_secret(name, value) or is_forwarded(name) or name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"))
    }
    env |= ray_env(host) | JOB_STOP_ENV | dict(more_env)
    env |= {
        "HOME": str(folder()),
        USER_HOME: str(Path.home()),
        "TANDEM_HOME": str(paths.home()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "RAY_TMPDIR": temp_dir,
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",  # Even "disabled" is reported, so send that nowhere.
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    }
    node = this_node()
    command = [*RAY, "start", "--block", "--disable-usage-stats", *flags, f"--node-ip-address={host}"]
    command += [f"--temp-dir={temp_dir}/ray", "--min-worker-port=0", "--max-worker-port=0"]
    command += [f"--num-gpus={node.gpus}", f"--num-cpus={int(node.cpus)}"]
    command += ['--resources={"TPU": 0}']  # Counting TPUs is another call to a metadata address.
    with log().open("wb") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(command, env=env, cwd=folder(), start_new_session=True, **streams)
    return RayNode(process.pid, start_time(process.pid) or 0, temp_dir)


def join(host: str, head_address: str, token: str) -> RayNode:
    flags = [f"--address={head_address}", f"--dashboard-agent-listen-port={free_ports([0])[0]}"]
    return start(host, token, flags, bypass_proxy([host, head_address.rpartition(":")[0]], os.environ))


def free_ports(preferred: list[int]) -> list[int]:
    """Returns each preferred port if it is free. In place of a busy one, and of 0, it returns a spare port."""
    spare = iter(random.SystemRandom().sample(SPARE_PORTS, 1000))
    with ExitStack() as held:

        def hold(first: int) -> int:
            for port in filter(None, chain([first], spare)):
                with suppress(OSError):
                    held.enter_context(socket.create_server((LOOPBACK, port)))
                    return port
            raise RunError(f"No port from {SPARE_PORTS[0]} to {SPARE_PORTS[-1]} is free on {LOOPBACK}.")

        return [hold(port) for port in preferred]
