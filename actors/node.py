"""What an actor does first, before it imports torch."""

import json
import math
import os
import sys
from pathlib import Path

import ray

from tandem.environment import LOOPBACK, torch_network
from tandem.errors import InputError
from tandem.hardware import num_cores
from tandem.plan import Plan
from tandem.run import checkpoints


def enter_node(plan: Plan, name: str, *, uses_torch: bool = True) -> tuple[str, Path]:
    """Takes on the run's environment and a log file. Returns the address to listen on, and the log."""
    node = ray.util.get_node_ip_address()
    needs_start = name.startswith("trainer") and not checkpoints.latest_step(plan.folder.checkpoints)
    for path in (plan.folder.record_file, plan.model_folder, plan.initial_checkpoint if needs_start else None):
        if path and not path.exists():
            raise InputError(
                f"The node {node} doesn't see {path}. All nodes must share run.dir, the model's folder (HF_HOME for "
                "a download) and TANDEM_HOME."
            )
    address = LOOPBACK if plan.one_node else node
    os.environ.update((torch_network(address) if uses_torch else {}) | plan.env | plan.secrets)

    log = plan.folder.logs / f"{name}.log"
    with log.open("ab") as file:
        for descriptor in (1, 2, sys.stdout.fileno(), sys.stderr.fileno()):
            os.dup2(file.fileno(), descriptor)
    variables = {name: os.environ[name] for name in plan.env if name not in plan.secrets}
    print(f"Process {os.getpid()} on {node}, with the variables {json.dumps(variables)}", flush=True)
    return address, log


def share_cores(plan: Plan, num_peers: int) -> None:
    """On a CPU, trainer and servers take turns, so each side divides all cores among itself. Ray would give one."""
    if plan.layout.device == "cpu" and "OMP_NUM_THREADS" not in plan.env:
        peers_here = math.ceil(num_peers / plan.config.cluster.nodes)
        os.environ["OMP_NUM_THREADS"] = str(max(1, num_cores() // peers_here))
