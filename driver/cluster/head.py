"""Starts, finds and ends the Ray head of this TANDEM_HOME. It listens on loopback, unless MASTER_ADDR is set."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass

import filelock
import psutil

from driver.cluster import ray_node
from driver.cluster.ray_node import RAY, RayNode
from tandem.system import paths
from tandem.system.environment import LOOPBACK
from tandem.system.errors import InputError, RunError
from tandem.system.hardware import this_node
from tandem.system.publish import write_file

USUAL_PORTS = (6379, 8265)
START_SECONDS = 120


@dataclass(frozen=True)
class Head(RayNode):
    host: str
    port: int
    dashboard_port: int
    gpus: str
    """The GPUs that the head was started with, and so gives to every job."""

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def dashboard(self) -> str:
        return f"http://{LOOPBACK}:{self.dashboard_port}"

    def client_env(self) -> dict[str, str]:
        """Returns the variables that a `ray` command, or Ray's SDK, needs to reach this head."""
        addresses = {"RAY_ADDRESS": self.address, "RAY_API_SERVER_ADDRESS": self.dashboard}
        return addresses | ray_node.ray_env(self.host)

    def listens(self) -> bool:
        return bool(self.process()) and port_open(self.host, self.port) and port_open(LOOPBACK, self.dashboard_port)


def recorded() -> Head | None:
    """Returns the head that this home last started on this machine, whether or not it is still running."""
    with suppress(OSError, ValueError, TypeError):
        return Head(**json.loads((ray_node.folder() / "head.json").read_text()))
    return None


def running() -> Head | None:
    return head if (head := recorded()) and head.listens() else None


def ensure() -> Head:
    """Returns the running head, after starting one if there is none."""
    with _lock():
        # The ports are tried first: against a dead address, `ray status` takes a minute to give up.
        if head := running():
            if head.gpus != (wanted := _gpus()):
                raise InputError(
                    f"The running Ray head has the GPUs {head.gpus}, but this shell has {wanted} "
                    "(CUDA_VISIBLE_DEVICES). End it with `tandem down`, or start a second one with another TANDEM_HOME."
                )
            if problem := status_problem(head.address, head.client_env()):
                raise RunError(f"The Ray head at {head.address} runs, but {problem}\n`tandem down` ends it.")
            return head
        _stop()
        # Another home's head may take a usual port between our check and Ray's bind.
        for preferred in (USUAL_PORTS, (0, 0)):
            if head := _start(preferred):
                return head
        raise RunError(f"Ray's head did not start. The end of {ray_node.log()}:\n{paths.tail(ray_node.log())}")


def clean_up_if_dead() -> None:
    """Kills the processes that a dead head has left behind."""
    if recorded():
        with _lock():
            if not running():
                _stop()


def down() -> bool:
    """Ends the head and everything on it. Returns whether anything was running."""
    with _lock():
        shutil.rmtree(paths.home() / "secrets", ignore_errors=True)
        return _stop()


def status_problem(address: str, env: Mapping[str, str]) -> str | None:
    """Returns how `ray status` fails at this address, or None if it succeeds."""
    try:
        command = [*RAY, "status", f"--address={address}"]
        result = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=45)
    except subprocess.TimeoutExpired:
        return "`ray status` gives no answer in 45 seconds."
    said = (result.stderr or result.stdout).strip().splitlines()[-3:]
    return f"`ray status` fails: {' '.join(said)}" if result.returncode else None


def port_open(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), timeout=2):
        return True
    return False


@contextmanager
def _lock() -> Iterator[None]:
    try:
        ray_node.folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"TANDEM_HOME can't be {paths.home()}: {error.strerror}.") from None
    try:
        with filelock.FileLock(ray_node.folder() / "lock", timeout=3 * START_SECONDS):
            yield
    except filelock.Timeout:
        raise RunError(f"Another Tandem has been starting or ending the head of {paths.home()} for minutes.") from None


def _gpus() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all") if this_node().gpus else "none"


def _start(preferred_ports: tuple[int, int]) -> Head | None:
    host = own_address()
    port, dashboard_port, agent_port, client_port, *metric_ports = ray_node.free_ports([*preferred_ports, 0, 0, 0, 0])
    flags = ["--head", f"--port={port}", f"--dashboard-host={LOOPBACK}", f"--dashboard-port={dashboard_port}"]
    flags += [f"--dashboard-agent-listen-port={agent_port}", f"--ray-client-server-port={client_port}"]
    env = {"AUTOSCALER_METRIC_PORT": str(metric_ports[0]), "DASHBOARD_METRIC_PORT": str(metric_ports[1])}
    node = ray_node.start(host, secrets.token_hex(32), flags, env)
    head = Head(node.pid, node.started, node.temp_dir, host, port, dashboard_port, _gpus())
    write_file(ray_node.folder() / "head.json", json.dumps(asdict(head)))

    deadline = time.monotonic() + START_SECONDS
    while head.process() and time.monotonic() < deadline:
        if port_open(LOOPBACK, agent_port) or port_open(host, agent_port):  # The job agent starts last.
            if _listens_on(head, port) and _listens_on(head, dashboard_port):
                return head
            break
        time.sleep(0.1)
    _stop()
    return None


def own_address() -> str:
    """Returns loopback, unless the user's MASTER_ADDR names another address of this machine."""
    name = os.environ.get("MASTER_ADDR") or LOOPBACK
    try:
        with socket.create_server((name, 0)) as probe:
            return probe.getsockname()[0]
    except OSError:
        raise InputError(
            f"MASTER_ADDR is {name}, which is not an address of this machine, so no head can start there. "
            "Unset it, or give that cluster as --cluster.address."
        ) from None


def _listens_on(head: Head, port: int) -> bool:
    for process in head.members():
        with suppress(psutil.Error):
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in process.net_connections()):
                return True
    return False


def _stop() -> bool:
    if not (head := recorded()):
        return False
    found = head.end()
    (ray_node.folder() / "head.json").unlink()
    return found
