"""The dry run's estimate of a rank's memory, beside how far its resident memory really grows."""

import gc
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from actors.compute import device
from actors.doctor.fixtures import make_batch
from actors.trainer.patches.setup import start_megatron
from actors.trainer.trainer import StepSettings, Trainer
from benchmarks.timed import MALLOC_RELEASING
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import OptimizerConfig
from tandem.models.architecture import Architecture
from tandem.models.config import architecture_of
from tandem.models.scripts import find_script
from tandem.planner.memory import rank_memory
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import LOOPBACK, tool_environment

GIB = 2**30
DENSE, SPARSE = ("qwen3-0.6B", {"num_hidden_layers": 8}), ("qwen3-30B-A3B", {"num_hidden_layers": 2, "num_experts": 16})
CASES = [
    (DENSE, "float32", Parallelism()),
    (DENSE, "bfloat16", Parallelism()),
    (DENSE, "bfloat16", Parallelism(dp=2, distributed_optimizer=True)),
    (DENSE, "float32", Parallelism(tp=2, sequence_parallel=True)),
    (DENSE, "float32", Parallelism(pp=2)),
    (SPARSE, "bfloat16", Parallelism(dp=2, ep=2, distributed_optimizer=True)),
]


def resident() -> int:
    gc.collect()
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(number: int) -> None:
    """One rank, under torchrun. The weights stay zero, which takes the same room."""
    (name, changes), dtype, parallel = CASES[number]
    script, compute = find_script(name), device.choose("cpu", dtype)
    assert script
    model = architecture_of(script.config() | changes | {"vocab_size": 32000}, name)
    dist.init_process_group("gloo")
    start_megatron(compute, parallel)

    def trained(shape: Architecture) -> Trainer:
        trainer = Trainer(shape, compute, parallel, OptimizerConfig(), StepSettings(Algorithm(), 1, 64, True, 1))
        trainer.train(make_batch(num_groups=1, length=9), 1)
        return trainer

    _warmed_up = trained(replace(model, hidden_size=64, vocab_size=512))  # What a first step imports is not counted.
    before = resident()
    _measured = trained(model)
    grown, estimate = resident() - before, rank_memory(model, parallel, dtype, tokens=0, stage=0)
    counted = estimate.weights + estimate.gradients + estimate.optimizer
    if dist.get_rank() == 0:
        sizes = f"{counted / GIB:.2f} | {grown / GIB:.2f} | {counted / grown:.3f}"
        print(f"| {name} | {dtype} | `{parallel.flags()}` | {sizes} |")
    dist.destroy_process_group()


def main() -> None:
    print("| Model | dtype | Layout | Estimate, GiB | Measured | Ratio |", "|---" * 6 + "|", sep="\n", flush=True)
    env = tool_environment() | {
        "GLIBC_TUNABLES": MALLOC_RELEASING,
        "PYTHONWARNINGS": "ignore",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--local-addr={LOOPBACK}"]
    for number, (_, _, parallel) in enumerate(CASES):
        ranks = [f"--nproc-per-node={parallel.num_ranks}", "-m", "benchmarks.trainer_memory", str(number)]
        subprocess.run([*torchrun, *ranks], env=env, check=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        measure(int(sys.argv[1]))
    else:
        main()
