"""The trainer's memory, a checkpoint and a weight sync of SmolLM2, with LoRA of rank 16 and with full training."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from actors.compute import device
from actors.doctor.fixtures import load_model, make_batch
from actors.trainer.patches.setup import start_megatron
from actors.trainer.trainer import StepSettings, Trainer
from actors.weights.adapter import serialize
from benchmarks.timed import MALLOC_RELEASING, print_table
from driver.prepare.hub import ModelSource
from tandem.algorithms.presets import Algorithm
from tandem.config.schema import OptimizerConfig
from tandem.models.adapters.lora import Lora
from tandem.models.config import read_architecture
from tandem.planner.parallelism import Parallelism
from tandem.system.environment import tool_environment

TOKEN_BUDGETS = (256, 1024)


def status_bytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(rank: int) -> dict[str, int]:
    """Memory is counted from before the model is built, so Python and its libraries are left out."""
    folder, compute, found = ModelSource.of("smollm2").fetch(weights=True), device.choose("cpu", "float32"), {}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    start_megatron(compute, Parallelism())
    found["Python and its libraries, not counted below"] = before = status_bytes("VmRSS")
    settings = StepSettings(Algorithm(), 1, max(TOKEN_BUDGETS), True, 9, lora=Lora(rank, 32) if rank else None)
    trainer = Trainer(read_architecture(folder), compute, Parallelism(), OptimizerConfig(), settings)
    load_model(trainer, folder)
    found["Weights, gradients and optimizer"] = status_bytes("VmRSS") - before
    for budget in TOKEN_BUDGETS:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        tokens = trainer.train(make_batch(num_groups=1, length=budget // 9 + 3), 1)["computed_tokens"]
        found[f"Peak in a step of {tokens:,} tokens in one micro-batch"] = status_bytes("VmHWM") - before
    with tempfile.TemporaryDirectory() as scratch:
        trainer.begin_save(Path(scratch), copy=False).finish()
        found["A checkpoint"] = sum(path.stat().st_size for path in Path(scratch).iterdir())
    sent = len(serialize(trainer.adapter_tensors())) if rank else sum(each.nbytes for _, each in trainer.tensors())
    return found | {"A weight sync": sent}


def main() -> None:
    env, command = (
        tool_environment() | {"GLIBC_TUNABLES": MALLOC_RELEASING},
        [sys.executable, "-Wignore", "-m", __spec__.name],
    )
    full, lora = (
        json.loads(subprocess.check_output([*command, rank], env=env).splitlines()[-1]) for rank in ("0", "16")
    )
    rows = [
        [name, f"{size / 2**20:,.0f}", f"{lora[name] / 2**20:,.0f}", f"{lora[name] / size:.1%}"]
        for name, size in full.items()
    ]
    print_table(["", "Full, MiB", "LoRA, MiB", "Fraction"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        main()
