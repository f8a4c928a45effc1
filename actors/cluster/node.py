"""Prepares an actor's process: its environment, GPUs, threads and log. This runs before torch is imported."""

import json
import math
import os
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import ray

from actors.cluster.gpu_assignment import GpuAssignment
from tandem.plan import Plan
from tandem.run import checkpoints
from tandem.system.environment import LOOPBACK, torch_network
from tandem.system.errors import InputError
from tandem.system.hardware import num_cores


def enter_node(plan: Plan, name: str, gpus: GpuAssignment | None = None) -> tuple[str, Path]:
    """Sets the run's variables and the visible GPUs, and redirects output. Returns the address to bind, and the log."""
    node = ray.util.get_node_ip_address()
    needs_start = name.startswith("trainer") and not checkpoints.latest_step(plan.folder.checkpoints)
    for path in (plan.folder.record_file, plan.model_folder, plan.initial_checkpoint if needs_start else None):
        if path and not path.exists():
            raise InputError(
                f"The node {node} doesn't see {path}. All nodes must share run.dir, the model's folder (HF_HOME for "
                "a download) and TANDEM_HOME."
            )
    address = LOOPBACK if plan.one_node else node
    if plan.one_node and plan.config.rollout.urls and plan.layout.sync == "broadcast":
        address = max(map(_address_towards, plan.config.rollout.urls), key=lambda each: each != LOOPBACK)
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus.devices)} if gpus and gpus.devices else {}
    os.environ.update((torch_network(address) if gpus else {}) | plan.env | plan.secrets | visible)

    log = plan.folder.logs / f"{name}.log"
    with log.open("ab") as file:
        for descriptor in (1, 2, sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(file.fileno(), descriptor)
    variables = {name: os.environ[name] for name in plan.env | visible if name not in plan.secrets}
    print(f"Process {os.getpid()} on {node}, with the variables {json.dumps(variables)}", flush=True)
    return address, log


def _address_towards(url: str) -> str:
    """Returns the address at which an external server can reach this machine. No packet is sent to find it."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((urlsplit(url).hostname, 9))
        return probe.getsockname()[0]


def share_cores(plan: Plan, num_peers: int) -> None:
    """Sets a CPU run's thread count. Trainer and servers take turns on all cores, or with staleness get half each."""
    if plan.layout.device == "cpu" and "OMP_NUM_THREADS" not in plan.env:
        sides = 2 if plan.config.rollout.max_staleness else 1
        peers_here = sides * math.ceil(num_peers / plan.config.cluster.nodes)
        os.environ["OMP_NUM_THREADS"] = str(max(1, num_cores() // peers_here))
