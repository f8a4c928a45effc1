"""torchrun's command line, for one node alone or for one of several."""

import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tandem.system.environment import LOOPBACK, tool_environment
from tandem.system.hardware import num_cores

MAX_RANKS = 16
"""Of a converter, on one node."""

RunRanks = Callable[[Sequence[str], int, Path, float], int]
"""Runs one of our tools with about so many ranks, a log and a limit in seconds. Returns its exit status."""


@dataclass(frozen=True)
class TorchrunNode:
    """This node's place among the others. The default is one node alone."""

    rank: int = 0
    size: int = 1
    address: str = LOOPBACK
    master_address: str = LOOPBACK
    port: int = 0


def command(script: Sequence[str], per_node: int, meeting: TorchrunNode) -> list[str]:
    flags = [f"--local-addr={meeting.address}", f"--nproc-per-node={per_node}"]
    if meeting.size == 1:
        flags += ["--standalone"]
    else:
        flags += [f"--nnodes={meeting.size}", f"--node-rank={meeting.rank}"]
        flags += [f"--master-addr={meeting.master_address}", f"--master-port={meeting.port}"]
    words = [word.replace("$", "$$") for word in script]  # torchrun reads each as a string.Template.
    return [sys.executable, "-P", "-m", "torch.distributed.run", *flags, "--", *words]


def here(script: Sequence[str], num_ranks: int, log: Path, seconds: float) -> int:
    return run_tool(script, min(num_ranks, num_cores(), MAX_RANKS), log, seconds, TorchrunNode())


def run_tool(script: Sequence[str], per_node: int, log: Path, seconds: float, meeting: TorchrunNode) -> int:
    env = tool_environment(meeting.address)
    with (
        log.open("wb") as output,
        subprocess.Popen(command(script, per_node, meeting), env=env, stdout=output, stderr=output) as process,
    ):
        try:
            return process.wait(seconds)
        finally:
            process.terminate()  # Unlike a kill, this reaches its ranks.
