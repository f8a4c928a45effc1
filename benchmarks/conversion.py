"""The converters' peak memory beside the model's size, and their time at ten times the depth."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from actors.weights.convert import to_hugging_face, to_torch_dist
from actors.weights.random_model import write_random_model
from tandem.models.scripts import find_script
from tandem.system.environment import LOOPBACK, tool_environment, torch_network
from tandem.system.paths import shipped

GIB = 2**30
SMALL = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 128}
NARROW = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 32, "head_dim": 16, "vocab_size": 128}
"""Many small tensors, so that the time is the converter's and not the disk's."""


def make_model(folder: Path, name: str, **changes: int) -> Path:
    script = find_script(name)
    assert script
    (folder / "origin").mkdir(parents=True)
    (folder / "origin/config.json").write_text(json.dumps(script.config() | changes))
    write_random_model(folder / "origin", folder / "model", seed=0)
    return folder / "model"


def peak_gib(*arguments: object) -> float:
    """Of the largest among the command's processes. A small one starts it, since a child inherits our own peak."""
    report = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2)\n"
    report += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    command = [sys.executable, "-c", report, sys.executable, *map(str, arguments)]
    return int(subprocess.check_output(command, env=tool_environment())) * 1024 / GIB


def peaks(model: Path) -> dict[tuple[str, int], float]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--local-addr={LOOPBACK}"]
    there = [shipped("tools/convert_hf_to_torch_dist.py"), "--hf-checkpoint", model, "--save", model.with_name("dist")]
    back = [shipped("tools/convert_torch_dist_to_hf.py"), "--origin-hf-dir", model]
    back += ["--input-dir", model.with_name("dist"), "--output-dir", model.with_name("back")]
    found = {("To torch_dist", ranks): peak_gib(*torchrun, f"--nproc-per-node={ranks}", *there) for ranks in (1, 2)}
    return found | {("To Hugging Face", 1): peak_gib(*back)}


def median_seconds(action: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        action()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def times(model: Path) -> dict[str, float]:
    """In this process, so without Python's start."""
    dist, back = model.with_name("dist"), model.with_name("back")
    return {
        "To torch_dist": median_seconds(partial(to_torch_dist, model, dist, [])),
        "To Hugging Face": median_seconds(partial(to_hugging_face, dist, back, model, replace=True)),
    }


def main() -> None:
    os.environ.update(torch_network(LOOPBACK))
    with tempfile.TemporaryDirectory() as scratch:
        bare = peaks(make_model(Path(scratch, "bare"), "qwen3-1.7B", **SMALL))
        whole = peaks(model := make_model(Path(scratch, "whole"), "qwen3-1.7B"))
        size = sum(path.stat().st_size for path in model.glob("*.safetensors")) / GIB
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (
            times(make_model(Path(scratch, str(depth)), "qwen3-30B-A3B", num_hidden_layers=depth, **NARROW))
            for depth in (8, 80)
        )
    print("| Way | Ranks | A rank's share, GiB | Peak above the bare process | Ratio |", "|---" * 5 + "|", sep="\n")
    for (way, ranks), peak in whole.items():
        extra = peak - bare[way, ranks]
        print(f"| {way} | {ranks} | {size / ranks:.2f} | {extra:.2f} | {extra * ranks / size:.2f} |")
    print("\n| Way | 8 layers, s | 80 layers, s | Ratio |", "|---" * 4 + "|", sep="\n")
    for way in few:
        print(f"| {way} | {few[way]:.2f} | {many[way]:.2f} | {many[way] / few[way]:.1f} |")


if __name__ == "__main__":
    main()
