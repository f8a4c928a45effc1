"""Kills Ray actors, frozen ones too.

`ray.kill` in Ray 2.61 gives up on a process that the raylet can't connect to, which then keeps its memory and GPUs.
"""

import os
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.cluster.remote import Actor, are_done
from tandem.system.environment import python_path
from tandem.system.errors import RunError

RECORD_SECONDS, NODE_SECONDS = 60, 5


def kill_actors(*actors: Actor[Any]) -> None:
    """Returns once Ray counts them as dead, so that their names are free."""
    living = [(actor, record) for actor in actors if (record := _record(actor)).get("State") != "DEAD"]
    for actor, _ in living:
        ray.kill(actor.handle)
    deadline = time.monotonic() + RECORD_SECONDS
    while any(_record(actor).get("State", "DEAD") != "DEAD" for actor, _ in living):
        if time.monotonic() > deadline:
            raise RunError(f"Ray still has an actor {RECORD_SECONDS} seconds after it was killed.")
        time.sleep(0.01)

    by_node = defaultdict[str, dict[int, str]](dict)
    for _, record in living:
        if record.get("Pid"):
            by_node[record["Address"]["NodeID"]][record["Pid"]] = record["ActorClassName"]
    _kill_processes(by_node.pop(ray.get_runtime_context().get_node_id(), {}))
    task = ray.remote(num_cpus=0, max_retries=0, runtime_env={"env_vars": python_path(os.environ)})(_kill_processes)
    nodes = {node: NodeAffinitySchedulingStrategy(node, soft=False) for node in by_node}
    are_done([task.options(scheduling_strategy=nodes[node]).remote(by_node[node]) for node in nodes], NODE_SECONDS)


def _record(actor: Actor[Any]) -> dict[str, Any]:
    """Ray's public state API goes through the dashboard, which a cluster need not have."""
    return ray._private.state.actors(actor.handle._actor_id.hex())


def _kill_processes(classes: dict[int, str]) -> None:
    for pid, name in classes.items():
        with suppress(psutil.Error):
            if "".join((process := psutil.Process(pid)).cmdline()).startswith(f"ray::{name}"):
                process.kill()
