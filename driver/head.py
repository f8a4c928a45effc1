"""This home's own Ray head: quiet, on loopback, behind a token, and ended by its process id alone."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock
import psutil

from tandem import paths
from tandem.environment import FORWARDED, LOOPBACK, PATIENT_STOP, bypass_proxy, is_secret
from tandem.errors import InputError, RunError
from tandem.hardware import this_node
from tandem.processes import wait_for_exit
from tandem.publish import write_file

RAY = [sys.executable, "-P", "-m", "ray.scripts.scripts"]
USUAL_PORTS = (6379, 8265)
START_SECONDS = 120
USER_HOME = "TANDEM_USER_HOME"
"""The head has a HOME of its own. This is how its jobs get the real one back."""


@dataclass(frozen=True)
class Head:
    pid: int
    started: float
    """With the pid, it names one process for good."""
    host: str
    port: int
    dashboard_port: int
    temp_dir: str
    gpus: str = "none"
    """Those that it was started with, and so gives to every job."""

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"

    @property
    def dashboard(self) -> str:
        return f"http://{LOOPBACK}:{self.dashboard_port}"

    def client_env(self) -> dict[str, str]:
        """What a `ray` command, or Ray's SDK, needs to reach this head."""
        addresses = {"RAY_ADDRESS": self.address, "RAY_API_SERVER_ADDRESS": self.dashboard}
        return addresses | _ray_env(self.host)

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if abs(_age_at_boot(process) - self.started) < 0.5 and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None

    def listens(self) -> bool:
        return bool(self.process()) and port_open(self.host, self.port) and port_open(LOOPBACK, self.dashboard_port)


def recorded() -> Head | None:
    """The head that this home last started on this machine. It may be long gone."""
    with suppress(OSError, ValueError, TypeError):
        return Head(**json.loads((_folder() / "head.json").read_text()))
    return None


def running() -> Head | None:
    return head if (head := recorded()) and head.listens() else None


def ensure() -> Head:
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
        # Another home's head may take a usual port between our look and Ray's bind.
        for preferred in (USUAL_PORTS, (0, 0)):
            if head := _start(preferred):
                return head
        log = _folder() / "head.log"
        raise RunError(f"Ray's head did not start. The end of {log}:\n{paths.tail(log)}")


def clear_remains() -> None:
    """Ends what a head that died has left behind."""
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
    """None if `ray status` succeeds."""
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


def _folder() -> Path:
    # A home may be on storage that several machines share, and a head belongs to one.
    return paths.home() / "heads" / socket.gethostname()


@contextmanager
def _lock() -> Iterator[None]:
    try:
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"TANDEM_HOME can't be {paths.home()}: {error.strerror}.") from None
    try:
        with filelock.FileLock(_folder() / "lock", timeout=3 * START_SECONDS):
            yield
    except filelock.Timeout:
        raise RunError(f"Another Tandem has been starting or ending the head of {paths.home()} for minutes.") from None


def _gpus() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all") if this_node().gpus else "none"


def _ray_env(host: str) -> dict[str, str]:
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(_folder() / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        # With 1, Ray takes 127.0.0.1 to mean the machine's routable address, and probes a public one to find it.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if host == LOOPBACK else "1",
        **bypass_proxy([host], os.environ),
    }


def _start(preferred_ports: tuple[int, int]) -> Head | None:
    folder, host = _folder(), own_address()
    # A bootstrap config, however empty, keeps the dashboard from asking the clouds' metadata addresses where it is.
    write_file(folder / "ray_bootstrap_config.yaml", "{}\n")
    write_file(folder / "token", secrets.token_hex(32), mode=0o600)
    # Ray's socket paths must stay under 107 bytes, and it opens its own folders to everyone.
    temp_dir = tempfile.mkdtemp(prefix="tandem-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    port, dashboard_port, *others = _free_ports([*preferred_ports, 0, 0, 0, 0])
    node = this_node()

    # The head outlives this shell. Secrets and NCCL settings come with each job, or they would go stale here.
    env = {
        name: value
        for name, value in os.environ.items()
        if not is_secret(name, value) and not name.startswith((*FORWARDED, "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"))
    }
    env |= _ray_env(host) | PATIENT_STOP
    env |= {
        "HOME": str(folder),
        USER_HOME: str(Path.home()),
        "TANDEM_HOME": str(paths.home()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),
        "RAY_TMPDIR": temp_dir,
        "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",  # Even "disabled" is reported, so send that nowhere.
        "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
        "AUTOSCALER_METRIC_PORT": str(others[0]),
        "DASHBOARD_METRIC_PORT": str(others[1]),
    }
    flags = {
        "node-ip-address": host,
        "port": port,
        "dashboard-host": LOOPBACK,
        "dashboard-port": dashboard_port,
        "dashboard-agent-listen-port": others[2],
        "ray-client-server-port": others[3],
        "min-worker-port": 0,
        "max-worker-port": 0,
        "num-gpus": node.gpus,
        "num-cpus": int(node.cpus),
        "resources": '{"TPU": 0}',  # Counting TPUs is another call to a metadata address.
    }
    command = [*RAY, "start", "--head", "--block", "--disable-usage-stats"]
    with (folder / "head.log").open("wb") as log:
        process = subprocess.Popen(
            command + [f"--{flag}={value}" for flag, value in flags.items()],
            env=env,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    head = Head(process.pid, _age_at_boot(psutil.Process(process.pid)), host, port, dashboard_port, temp_dir, _gpus())
    write_file(folder / "head.json", json.dumps(asdict(head)))

    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if port_open(LOOPBACK, others[2]) or port_open(host, others[2]):  # The agent, which starts jobs, comes last.
            if _owns(head, port) and _owns(head, dashboard_port):
                return head
            break
        time.sleep(0.1)
    _stop()
    return None


def own_address() -> str:
    """Loopback, unless the user's MASTER_ADDR names another address of this machine."""
    name = os.environ.get("MASTER_ADDR") or LOOPBACK
    try:
        with socket.create_server((name, 0)) as probe:
            return probe.getsockname()[0]
    except OSError:
        raise InputError(
            f"MASTER_ADDR is {name}, which is not an address of this machine, so no head can start there. "
            "Unset it, or give that cluster as --cluster.address."
        ) from None


def _free_ports(preferred: list[int]) -> list[int]:
    """Each preferred port if it is free, and otherwise any."""
    ports = []
    with ExitStack() as held:
        for port in preferred:
            try:
                listener = socket.create_server((LOOPBACK, port))
            except OSError:
                listener = socket.create_server((LOOPBACK, 0))
            ports.append(held.enter_context(listener).getsockname()[1])
    return ports


def _owns(head: Head, port: int) -> bool:
    for process in _members(head):
        with suppress(psutil.Error):
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in process.net_connections()):
                return True
    return False


def _members(head: Head) -> set[psutil.Process]:
    """The head's descendants, and the orphans of a head that was killed."""
    roots = {leader} if (leader := head.process()) else set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            # A process that renames itself wipes its environment, but stays in the head's session and folder.
            in_session = os.getsid(process.pid) == head.pid and Path(process.cwd()) == _folder()
            if in_session or process.environ().get("RAY_TMPDIR") == head.temp_dir:
                roots.add(process)
    members = set(roots)
    for process in roots:
        with suppress(psutil.Error):
            members.update(process.children(recursive=True))
    return members - {psutil.Process()}


def _stop() -> bool:
    head = recorded()
    if head is None:
        return False
    members = _members(head)
    found = bool(members)
    if leader := head.process():
        with suppress(psutil.Error):
            leader.terminate()
        wait_for_exit({leader}, seconds=10)
    members |= _members(head)
    for process in members:
        with suppress(psutil.Error):
            process.kill()
    if left := wait_for_exit(members, seconds=60):
        raise RunError(f"The head's processes {sorted(process.pid for process in left)} did not end on SIGKILL.")
    shutil.rmtree(head.temp_dir, ignore_errors=True)
    (_folder() / "head.json").unlink()
    return found


def _age_at_boot(process: psutil.Process) -> float:
    """When it started, on a clock that setting the time doesn't move."""
    return process.create_time() - psutil.boot_time()
