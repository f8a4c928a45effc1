"""`tandem doctor`: what Tandem finds here, or on a cluster's nodes."""

import os
import platform
import sys
from importlib.metadata import PackageNotFoundError, version

from driver import cluster, head, job
from tandem import paths
from tandem.environment import python_path
from tandem.hardware import this_node
from tandem.messages import printable, say

PACKAGES = ("tandem-rl", "torch", "megatron-core", "ray", "transformers")


def doctor(address: str | None, python: str | None) -> int:
    node, ours = this_node(), head.running()
    print(f"Python        {platform.python_version()} on {platform.machine()}, {sys.executable}")
    print(f"Packages      {', '.join(f'{name} {_version(name)}' for name in PACKAGES)}")
    print(f"TANDEM_HOME   {paths.home()}")
    print(f"Ray head      {f'{ours.address}, dashboard {ours.dashboard}' if ours else 'not running'}")
    print(f"This machine  {node.describe()}")
    if foreign := cluster.foreign_address(address):
        print(f"Cluster       {foreign}", flush=True)
        target = cluster.connect_to_foreign(foreign)
        name = job.submit(target, [python or sys.executable, "-P", "-m", "driver.doctor"], python_path(os.environ))
        return job.follow(target, name, lambda line: print(f"  {printable(line)}")).exit_code
    if not node.gpus:
        print("nvidia-smi shows no GPU, so runs here use the CPU.")
    elif _version("torch").endswith("+cpu"):
        print("This torch is a CPU build. Install a CUDA build to use the GPUs.")
    return 0


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "missing"


if __name__ == "__main__":  # as a job on the cluster
    from driver.entry import reporting_errors
    from driver.nodes import join_cluster, probe_nodes

    with reporting_errors():
        join_cluster()
        for each in probe_nodes():
            say(f"{each.address}: {each.describe()}")
