"""`python -m driver.launchers.node SPEC`, where SPEC is a JobSpec's text or the path of a file that holds it."""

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
from driver.cluster.torchrun import TorchrunNode
from driver.display.terminal import show
from driver.launchers.control_dir import ControlDir
from driver.launchers.job_spec import HOSTS_VARIABLE, KEY_VARIABLE, RANK_VARIABLE, JobSpec
from driver.launchers.node.head_node import HeadNode, start_script
from driver.launchers.node.rendezvous import POLL_SECONDS, NodeRank, RendezvousClient
from driver.staging import packages
from tandem.system import paths
from tandem.system.errors import STOPPED, RunError, TandemError
from tandem.system.processes import kill

PR_SET_CHILD_SUBREAPER = 36
EXIT_SECONDS = 600


def main(given: str) -> int:
    spec = JobSpec.read(given if given.startswith("{") else Path(given).read_text())
    if spec.service == "lepton" and ControlDir(Path(spec.env["TANDEM_HOME"], "launches", spec.name)).failed.exists():
        show("error: The run has failed, and Lepton's retry would only fail again.")
        return 1
    signals: list[int] = []
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: signals.append(number))
    with _node_environment(spec):
        try:
            node = _node_rank(spec)
            return HeadNode(spec, node, signals).run() if node.rank == 0 else _run_worker(spec, node, signals)
        except TandemError as error:
            show(f"error: {error}")
            return error.exit_code


def _node_rank(spec: JobSpec) -> NodeRank:
    """Slurm and Lepton give a node its rank in variables of their own. Any other launcher sets ours."""
    env = os.environ
    try:
        if spec.nodes == 1:
            return NodeRank(0, [socket.gethostname()])
        if spec.service == "slurm":
            return NodeRank(int(env["SLURM_PROCID"]), env["SLURM_JOB_HOSTNAMES"].split()[: spec.nodes])
        if spec.service == "lepton":
            prefix = env.get("LEPTON_JOB_SERVICE_PREFIX") or env["LEPTON_JOB_NAME"]
            hosts = [f"{prefix}-{rank}.{env['LEPTON_SUBDOMAIN']}" for rank in range(spec.nodes)]
            return NodeRank(int(env["LEPTON_JOB_WORKER_INDEX"]), hosts)
        return NodeRank(int(env[RANK_VARIABLE]), env[HOSTS_VARIABLE].split())
    except KeyError as error:
        raise RunError(f"{spec.service} did not set {error.args[0]}, so this node can't find the others.") from None


@contextmanager
def _node_environment(spec: JobSpec) -> Iterator[None]:
    """Sets the job's variables and a scratch folder on the node's own disk. At the end, it kills all descendants."""
    with suppress(AttributeError):  # Orphans become our children, where we and Slurm can find them.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.chdir(folder := tempfile.mkdtemp(prefix="tandem-node-"))
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN", "MASTER_PORT"):
        os.environ.pop(name, None)
    # Nodes that share a compiler's cache corrupt each other's files.
    caches = {"TRITON_CACHE_DIR": f"{folder}/triton", "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
    os.environ.update(caches | {"TOKENIZERS_PARALLELISM": "false", "PYTHONUNBUFFERED": "1"} | spec.env)
    os.environ[ray_node.NODE_FOLDER] = folder
    try:
        yield
    finally:
        for _ in range(3):  # A process may fork while it is being killed.
            kill(psutil.Process().children(recursive=True))
        shutil.rmtree(folder, ignore_errors=True)


def _run_worker(spec: JobSpec, node: NodeRank, signals: list[int]) -> int:
    def check() -> None:
        if signals:
            sys.exit(STOPPED)

    packages.install_apt(spec.apt)
    key = os.environ.get(KEY_VARIABLE, "").encode() or _shared_key(spec, node)
    client = RendezvousClient(node, spec.port, key, spec.join_seconds, check)
    ray, script, deadline = None, None, float("inf")
    while "exit_code" not in (message := client.receive()):
        if "ray" in message:
            ray = ray_node.join(client.address, *message["ray"])
        if "script_port" in message:
            ranks = TorchrunNode(node.rank, spec.nodes, client.address, client.head_address, message["script_port"])
            script = start_script(spec, ranks)
        if script and script.poll() is not None:
            client.report(script.returncode)
            script = None
        if signals:  # The first node got the signal too, and may need this one for a checkpoint.
            deadline = min(deadline, time.monotonic() + EXIT_SECONDS)
        if time.monotonic() > deadline or (ray and not ray.process()):
            check()
            raise RunError(f"Ray has ended on {node.describe(node.rank)}:\n{paths.tail(ray_node.log())}")
    if ray:
        ray.end()
    return message["exit_code"]


def _shared_key(spec: JobSpec, node: NodeRank) -> bytes:
    file, deadline = ControlDir.of(spec.name).key, time.monotonic() + spec.join_seconds
    while not file.exists():
        if time.monotonic() > deadline:
            raise RunError(
                f"{node.describe(node.rank)} doesn't see {file}. Either {node.describe(0)} never started, or the "
                "two don't share that storage."
            )
        time.sleep(POLL_SECONDS)
    return file.read_bytes()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
