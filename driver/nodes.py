"""Reads the hardware on the nodes that will run. Only a process on the cluster can call this."""

import os
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tandem.environment import python_path
from tandem.errors import InputError, RunError
from tandem.hardware import Node, this_node

NAMESPACE = "tandem"
PROBE_SECONDS = 180


def join_cluster() -> None:
    # With no address, Ray would attach to any head that it finds, or start a loud one of its own.
    if not os.environ.get("RAY_ADDRESS"):
        raise InputError(
            "This is the entrypoint of a Ray job. Start it with `tandem run ...` or `ray job submit -- python "
            "train.py ...`, or set RAY_ADDRESS."
        )
    ray.init(os.environ["RAY_ADDRESS"], namespace=NAMESPACE, log_to_driver=False, logging_level="warning")


def probe_nodes() -> list[Node]:
    """The head comes first. Counts are Ray's, since Ray hands them out; kind and NVLink are from nvidia-smi."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    alive.sort(key=lambda node: "node:__internal_head__" not in node["Resources"])
    here = ray.get_runtime_context().get_node_id()
    probe = ray.remote(num_cpus=0, runtime_env={"env_vars": python_path(os.environ)})(_with_all_gpus_visible)
    calls = {
        node["NodeID"]: probe.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], False)
        ).remote()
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


def _with_all_gpus_visible() -> Node:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray may hide them from a task that asks for none.
    return this_node()
