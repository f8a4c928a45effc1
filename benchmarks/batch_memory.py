"""The trainer's peak memory above its weights, gradients and optimizer, for a batch and for ten times that."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist

from actors.compute import device
from actors.doctor.fixtures import make_batch
from actors.trainer.patches.setup import start_megatron
from actors.trainer.trainer import StepSettings, Trainer
from benchmarks.timed import MALLOC_RELEASING, print_table
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import OptimizerConfig
from tandem.models.config import architecture_of
from tandem.models.scripts import find_script
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import tool_environment

BUDGET, LENGTH, GROUPS = 800, 90, 2
"""The small batch fills its micro-batches too. Otherwise the two would differ by how full those are."""


def kib(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure() -> None:
    script, compute = find_script("smollm2"), device.choose("cpu", "float32")
    assert script
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    model = architecture_of(script.config() | {"num_hidden_layers": 8}, script.source)
    trainer = Trainer(model, compute, Parallelism(), OptimizerConfig(), StepSettings(Algorithm(), 1, BUDGET, False, 3))
    trainer.train(make_batch(num_groups=1, length=9), 1)  # What a first step imports is not counted.
    rows, peaks = [], []
    for groups in (GROUPS, 10 * GROUPS):
        batch = make_batch(groups, LENGTH)
        Path("/proc/self/clear_refs").write_text("5")  # The peak begins anew.
        before, tokens = kib("VmRSS"), trainer.train(batch, 2)["computed_tokens"]
        peaks.append((kib("VmHWM") - before) / 1024)
        rows.append([str(len(batch)), f"{tokens:,}", f"{peaks[-1]:.0f}", f"{peaks[-1] / peaks[0]:.3f}"])
    print_table(["Samples", "Tokens", "Peak MiB above the resting size", "Ratio"], rows)


if __name__ == "__main__":
    if os.environ.get("GLIBC_TUNABLES") == MALLOC_RELEASING:
        measure()
    else:
        env = tool_environment() | {"GLIBC_TUNABLES": MALLOC_RELEASING, "PYTHONWARNINGS": "ignore"}
        subprocess.run([sys.executable, "-m", "benchmarks.batch_memory"], env=env, check=True)
