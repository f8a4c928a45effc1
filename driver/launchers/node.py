"""`python -m driver.launchers.node ORDER`: what every node of a launched job runs, on any service."""

import ctypes
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from driver.cluster import ray_node
from driver.cluster.torchrun import Meeting
from driver.display.terminal import show
from driver.launchers.crew import POLL_SECONDS, NodeRank, RendezvousClient, RendezvousServer
from driver.launchers.lead import HeadNode, start_script
from driver.launchers.mailbox import ControlDir
from driver.launchers.order import JobSpec
from driver.staging import packages
from tandem.system import paths
from tandem.system.errors import STOPPED, RunError, TandemError
from tandem.system.processes import kill

KEY, RANK, HOSTS = "TANDEM_NODE_KEY", "TANDEM_NODE_RANK", "TANDEM_NODE_HOSTS"
PR_SET_CHILD_SUBREAPER = 36
PARTING_SECONDS = 600


def main(given: str) -> int:
    """`given` is the order, or its file."""
    order = JobSpec.read(given if given.startswith("{") else Path(given).read_text())
    if order.service == "lepton" and ControlDir(Path(order.env["TANDEM_HOME"], "launches", order.name)).failed.exists():
        show("error: The run has failed, and Lepton's retry would only fail again.")
        return 1
    signals: list[int] = []
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: signals.append(number))
    with _own_node(order):
        try:
            place = place_of(order)
            if place.rank == 0:
                return _lead(order, place, signals)
            return _follow(order, place, signals)
        except TandemError as error:
            show(f"error: {error}")
            return error.exit_code


def place_of(order: JobSpec) -> NodeRank:
    env = os.environ
    try:
        if order.nodes == 1:
            return NodeRank(0, [socket.gethostname()])
        if order.service == "slurm":
            return NodeRank(int(env["SLURM_PROCID"]), env["SLURM_JOB_HOSTNAMES"].split()[: order.nodes])
        if order.service == "lepton":
            prefix = env.get("LEPTON_JOB_SERVICE_PREFIX") or env["LEPTON_JOB_NAME"]
            hosts = [f"{prefix}-{rank}.{env['LEPTON_SUBDOMAIN']}" for rank in range(order.nodes)]
            return NodeRank(int(env["LEPTON_JOB_WORKER_INDEX"]), hosts)
        return NodeRank(int(env[RANK]), env[HOSTS].split())
    except KeyError as error:
        raise RunError(f"{order.service} did not set {error.args[0]}, so this node can't find the others.") from None


@contextmanager
def _own_node(order: JobSpec) -> Iterator[None]:
    """With a folder on its own disk. However the block ends, no process that it started is left."""
    with suppress(AttributeError):  # Orphans become our children, where we and Slurm can find them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.chdir(folder := tempfile.mkdtemp(prefix="tandem-node-"))
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN", "MASTER_PORT"):
        os.environ.pop(name, None)
    # Nodes that share a compiler's cache trip over each other's files.
    caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    os.environ.update(caches | {"TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"} | order.env)
    os.environ[ray_node.NODE_FOLDER] = folder
    try:
        yield
    finally:
        for _ in range(3):  # One may have forked just then.
            kill(psutil.Process().children(recursive=True))
        shutil.rmtree(folder, ignore_errors=True)


def _lead(order: JobSpec, place: NodeRank, signals: list[int]) -> int:
    mailbox, crew = ControlDir.of(order.name), RendezvousServer(place)
    mailbox.create()
    lead, exit_code = HeadNode(order, place, crew, mailbox, signals), 1
    try:
        exit_code = lead.work(os.environ.get(KEY, "").encode() or mailbox.key.read_bytes())
    finally:
        crew.tell(leave=exit_code)
    return exit_code


def _follow(order: JobSpec, place: NodeRank, signals: list[int]) -> int:
    def check() -> None:
        if signals:
            sys.exit(STOPPED)

    packages.install_apt(order.apt)
    key = os.environ.get(KEY, "").encode() or _shared_key(order, place)
    member = RendezvousClient(place, order.port, key, order.join_seconds, check)
    ray, script, deadline = None, None, float("inf")
    while "leave" not in (message := member.hear()):
        if "ray" in message:
            ray = ray_node.join(member.address, *message["ray"])
        if "script_port" in message:
            meeting = Meeting(place.rank, order.nodes, member.address, member.first_address, message["script_port"])
            script = start_script(order, meeting)
        if script and script.poll() is not None:
            member.report(script.returncode)
            script = None
        if signals:  # The first node got it too, and may need this one for a checkpoint.
            deadline = min(deadline, time.monotonic() + PARTING_SECONDS)
        if time.monotonic() > deadline or (ray and not ray.process()):
            check()
            raise RunError(f"Ray has ended on {place.describe(place.rank)}:\n{paths.tail(ray_node.log())}")
    if ray:
        ray.end()
    return message["leave"]


def _shared_key(order: JobSpec, place: NodeRank) -> bytes:
    file, deadline = ControlDir.of(order.name).key, time.monotonic() + order.join_seconds
    while not file.exists():
        if time.monotonic() > deadline:
            raise RunError(
                f"{place.describe(place.rank)} doesn't see {file}. Either {place.describe(0)} never started, or the "
                "two don't share that storage."
            )
        time.sleep(POLL_SECONDS)
    return file.read_bytes()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
