"""torchrun's command line, for one node alone or for one of several."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem.system.environment import LOOPBACK, tool_environment
from tandem.system.hardware import num_cores

MAX_RANKS = 16
"""The most ranks that a converter gets on one node."""

RunRanks = Callable[[Sequence[str], int, Path, float], int]
"""Runs one of our tools, given the wanted number of ranks, a log and a timeout. Returns the tool's exit status."""


@dataclass(frozen=True)
class TorchrunNode:
    """One node's part in torchrun's rendezvous. The defaults describe a single node."""

    rank: int = 0
    num_nodes: int = 1
    address: str = LOOPBACK
    master_address: str = LOOPBACK
    port: int = 0


def command(script: Sequence[str], per_node: int, node: TorchrunNode) -> list[str]:
    flags = [f"--local-addr={node.address}", f"--nproc-per-node={per_node}"]
    if node.num_nodes == 1:
        flags += ["--standalone"]
    else:
        flags += [f"--nnodes={node.num_nodes}", f"--node-rank={node.rank}"]
        flags += [f"--master-addr={node.master_address}", f"--master-port={node.port}"]
    words = [word.replace("$", "$$") for word in script]  # torchrun reads each as a string.Template.
    return [sys.executable, "-P", "-m", "torch.distributed.run", *flags, "--", *words]


def here(script: Sequence[str], num_ranks: int, log: Path, seconds: float) -> int:
    return run_tool(script, min(num_ranks, num_cores(), MAX_RANKS), log, seconds, TorchrunNode())


def run_tool(script: Sequence[str], per_node: int, log: Path, seconds: float, node: TorchrunNode) -> int:
    env = tool_environment(node.address)
    with (
        log.open("wb") as output,
        subprocess.Popen(command(script, per_node, node), env=env, stdout=output, stderr=output) as process,
    ):
        try:
            return process.wait(seconds)
        finally:
            process.terminate()  # torchrun passes SIGTERM on to its ranks, which it could not do with SIGKILL.
