"""Reads the hardware on the cluster's nodes, and runs tools across them. It works only inside a Ray job."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from driver.cluster import torchrun
from driver.cluster.ray_node import free_ports
from driver.cluster.torchrun import TorchrunNode
from tandem.system.environment import python_path
from tandem.system.errors import InputError, RunError
from tandem.system.hardware import Node, this_node
from tandem.system.messages import count, say
from tandem.system.paths import tail

NAMESPACE = "tandem"
PROBE_SECONDS = 180


def join_cluster() -> None:
    # With no address, Ray would attach to any head that it finds, or start one that calls metadata addresses.
    if not os.environ.get("RAY_ADDRESS"):
        raise InputError(
            "This is the entrypoint of a Ray job. Start it with `tandem run ...` or `ray job submit -- python "
            "train.py ...`, or set RAY_ADDRESS."
        )
    ray.init(os.environ["RAY_ADDRESS"], namespace=NAMESPACE, log_to_driver=False, logging_level="warning")


def probe_nodes() -> list[Node]:
    """Returns the nodes, the head first. The counts are Ray's, and the kind of GPU and NVLink are nvidia-smi's."""
    alive, here = _alive_nodes(), ray.get_runtime_context().get_node_id()
    calls = {
        node["NodeID"]: _call_on(node, _with_all_gpus_visible)
        for node in alive
        if node["NodeID"] != here and node["Resources"].get("GPU")
    }
    nodes = []
    for node in alive:
        address, resources = node["NodeManagerAddress"], node["Resources"]
        try:
            found = ray.get(calls[node["NodeID"]], timeout=PROBE_SECONDS) if node["NodeID"] in calls else this_node()
        except ray.exceptions.RayError as error:
            raise RunError(f"The hardware of the node {address} could not be read: {error}") from None
        nodes.append(replace(found, address=address, cpus=resources.get("CPU", 0), gpus=int(resources.get("GPU", 0))))
    return nodes


def torchrun_across(num_nodes: int, script: Sequence[str], num_ranks: int, log: Path, seconds: float) -> int:
    """Like `torchrun.here`, but spreads the ranks over the nodes, with at least one on each."""
    nodes = sorted(_alive_nodes(), key=lambda node: not node["Resources"].get("GPU"))[:num_nodes]
    addresses = [node["NodeManagerAddress"] for node in nodes]
    cpus = min(node["Resources"].get("CPU", 1) for node in nodes)
    per_node = min(math.ceil(num_ranks / len(nodes)), torchrun.MAX_RANKS, cpus)
    [port] = ray.get(_call_on(nodes[0], free_ports, [0]), timeout=PROBE_SECONDS)
    say(f"It runs on {count(len(nodes), 'node')}: {', '.join(addresses)}.")
    logs = [log, *(log.with_suffix(f".node-{rank}.log") for rank in range(1, len(nodes)))]
    members = [TorchrunNode(rank, len(nodes), address, addresses[0], port) for rank, address in enumerate(addresses)]
    calls = [
        _call_on(node, torchrun.run_tool, script, int(per_node), node_log, seconds, member)
        for node, node_log, member in zip(nodes, logs, members, strict=True)
    ]
    pending = list(calls)
    try:
        while pending:
            [done], pending = ray.wait(pending)  # Each call has its own timeout.
            if code := ray.get(done):
                if rank := calls.index(done):
                    raise RunError(f"It failed on {addresses[rank]}. The end of {logs[rank]}:\n{tail(logs[rank], 50)}")
                return code
    except ray.exceptions.RayError as error:
        raise RunError(f"It failed on {addresses[calls.index(done)]}: {str(error).splitlines()[-1]}") from None
    finally:
        for call in pending:
            ray.cancel(call)
    return 0


def _alive_nodes() -> list[dict[str, Any]]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return sorted(alive, key=lambda node: "node:__internal_head__" not in node["Resources"])


def _call_on(node: dict[str, Any], function: Callable[..., object], *arguments: object) -> ray.ObjectRef:
    strategy, env = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False), {"env_vars": python_path(os.environ)}
    task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy=strategy, runtime_env=env)(function)
    return task.remote(*arguments)


def _with_all_gpus_visible() -> Node:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray may hide them from a task that asks for none.
    return this_node()
