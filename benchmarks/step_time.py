"""Times a GRPO step of Tandem beside one of TRL: the same model, prompts, cores, dtype and allocator settings."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.peak import PeakMemory
from benchmarks.shapes import LEARNING_RATE, SAMPLES_PER_PROMPT, SHAPES, write_prompts
from benchmarks.subject import scratch_home
from driver import head
from driver.hub import ModelSource
from tandem.environment import MALLOC_TUNING
from tandem.hardware import num_cores
from tandem.paths import tail
from tandem.run import metrics


@dataclass(frozen=True)
class Result:
    seconds: float
    response_tokens: float
    peak_gib: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.response_tokens:.0f} tokens, {self.peak_gib:.1f} GiB"


def measure(module: str, flags: dict[str, object], folder: Path, env: dict[str, str]) -> Result:
    """Means from the second step on, and the peak memory of the command's processes and the Ray head's."""
    folder.mkdir()
    log, peak = folder.with_suffix(".log"), PeakMemory()
    with log.open("wb") as output:
        command = [sys.executable, "-m", module, *(f"--{flag}={value}" for flag, value in flags.items())]
        process = psutil.Popen(command, env=os.environ | env, stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            peak.look(process)
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{module} failed:\n{tail(log)}")
    steps = [line for line in metrics.read(folder / "metrics.jsonl") if "step_seconds" in line][1:]
    seconds, tokens = (statistics.fmean(line[key] for line in steps) for key in ("step_seconds", "response_tokens"))
    return Result(seconds, tokens, peak.gib)


def compare(name: str, model: Path, scratch: Path, arguments: argparse.Namespace) -> str:
    shape, prompts = SHAPES[name], scratch / f"{name}.jsonl"
    steps = arguments.steps or shape.steps
    write_prompts(name, prompts, arguments.gsm8k)
    tuning = {"GLIBC_TUNABLES": MALLOC_TUNING}

    def peer(kernel: str, size: int) -> Result:
        folder = scratch / f"{name}-trl-{kernel}-{size}"
        flags = {"model": model, "shape": name, "prompts-file": prompts, "folder": folder}
        flags |= {"steps": steps, "micro-batch": size, "kernel": kernel}
        result = measure("benchmarks.trl_grpo", flags, folder, tuning | {"OMP_NUM_THREADS": str(num_cores())})
        print(f"{name}, TRL with {kernel} products and micro-batches of {size}: {result}", file=sys.stderr)
        return result

    # TRL gets our matrix kernel too, and the ratios are against whichever of its runs is the fastest.
    tuned = {size: peer("onednn", size) for size in arguments.trl_micro_batch or shape.trl_micro_batches}
    size = min(tuned, key=lambda each: tuned[each].seconds)
    stock = peer("stock", size)
    best = min(stock.seconds, tuned[size].seconds)

    cells = [name, str(stock), str(tuned[size])]
    for skip in (True, False):
        folder = scratch / f"{name}-tandem-{skip}"
        flags = {"model": model, "run.dir": folder, "run.steps": steps, "checkpoint.every": 0}
        flags |= {"data.train": prompts, "data.chat_template": False, "data.shuffle": False}
        flags |= {"rollout.prompts": shape.prompts, "rollout.samples": SAMPLES_PER_PROMPT}
        flags |= {"rollout.max_tokens": shape.max_tokens, "optimizer.lr": LEARNING_RATE}
        flags |= {"trainer.dtype": "float32", "cluster.gpus_per_node": 0, "trainer.skip_zero_advantage": skip}
        try:
            ours = measure("driver.execute", flags, folder, tuning)
        finally:
            head.down()  # An idle head would take a little of the peer's cores.
        print(f"{name}, Tandem with skip_zero_advantage {skip}: {ours}", file=sys.stderr)
        cells += [str(ours), f"{best / ours.seconds:.2f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--steps", type=int, help="instead of each shape's own number")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl; without it, the Hub's copy is used")
    parser.add_argument("--trl-micro-batch", type=int, nargs="+", help="instead of each shape's own sizes")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be at least 2, since the first step is not counted")

    model = ModelSource.of("smollm2").fetch(weights=True)
    with scratch_home() as scratch:
        rows = [compare(name, model, scratch, arguments) for name in arguments.shapes]
    print("| Shape | TRL | TRL with oneDNN | Tandem | Times faster | Tandem, nothing skipped | Times faster |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
