"""`tandem doctor`: shows the hardware and software here, or on a cluster's nodes."""

import os
import platform
import subprocess
import sys
from typing import Annotated

import typer

from driver.cluster import connection, head, job
from driver.commands.torchrun import run_script
from driver.preflight import software
from tandem.system import paths
from tandem.system.environment import python_path
from tandem.system.errors import InputError
from tandem.system.hardware import this_node
from tandem.system.messages import printable, say

PACKAGES = ("tandem-rl", "torch", "megatron-core", "ray", "transformers", "sglang", "transformer-engine")


def doctor(
    arguments: Annotated[list[str], typer.Argument(hidden=True, default_factory=list)],
    on: Annotated[str | None, typer.Option(metavar="SERVICE", help="Time an all-reduce on --cluster.nodes.")] = None,
    address: Annotated[str | None, typer.Option("--cluster.address", help="Also ask this cluster's nodes.")] = None,
    python: Annotated[str | None, typer.Option("--cluster.python", help="The interpreter there.")] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Also try the trainer, the servers and each sync here.")] = False,
    sglang: Annotated[str | None, typer.Option("--rollout.python", help="The interpreter that has SGLang.")] = None,
) -> None:
    if on:
        return run_script([f"--on={on}", *arguments, str(paths.shipped("tools/check_network.py"))])
    if arguments:
        raise InputError(f"{arguments[0]} is not an option of `tandem doctor`, or it goes with --on.")
    raise typer.Exit(_show_findings(address, python) or (_try_gpu(sglang) if gpu else 0))


def _show_findings(address: str | None, python: str | None) -> int:
    node, ours, versions = this_node(), head.running(), software.packages()
    print(f"Python        {platform.python_version()} on {platform.machine()}, {sys.executable}")
    print(f"Packages      {', '.join(' '.join([name, versions.get(name, 'missing')]) for name in PACKAGES)}")
    print(f"TANDEM_HOME   {paths.home()}")
    print(f"Ray head      {f'{ours.address}, dashboard {ours.dashboard}' if ours else 'not running'}")
    print(f"This machine  {node.describe()}")
    if foreign := connection.foreign_address(address):
        print(f"Cluster       {foreign}", flush=True)
        target = connection.connect_to_foreign(foreign)
        name = job.submit(target, [python or sys.executable, "-P", "-m", __name__], python_path(os.environ))
        return job.follow(target, name, lambda line: print(f"  {printable(line)}")).exit_code
    if not node.gpus:
        print("nvidia-smi shows no GPU, so runs here use the CPU.")
    elif versions.get("torch", "").endswith("+cpu"):
        print("This torch is a CPU build. `make setup-gpu` installs one for the GPUs.")
    return 0


def _try_gpu(python: str | None) -> int:
    if not this_node().gpus:
        raise InputError("--gpu needs a GPU, and nvidia-smi shows none.")
    command = [sys.executable, "-P", str(paths.shipped("tools/check_gpu.py"))]
    if "sglang" in software.packages(python):
        command.append(f"--sglang-python={python or sys.executable}")
    elif python:
        raise InputError(f"--rollout.python: {python} has no SGLang.")
    sys.stdout.flush()
    return subprocess.run(command, env=os.environ | python_path(os.environ)).returncode


if __name__ == "__main__":  # The job that --cluster.address submits.
    from driver.cluster.nodes import join_cluster, probe_nodes
    from driver.entry import reporting_errors

    with reporting_errors():
        join_cluster()
        for each in probe_nodes():
            say(f"{each.address}: {each.describe()}")
