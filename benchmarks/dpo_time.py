"""Times a DPO step of Tandem beside one of TRL: the same model, pairs, cores and dtype."""

import argparse
from pathlib import Path

from benchmarks import timed
from benchmarks.shapes import LEARNING_RATE, PAIRS_PER_STEP, write_pairs
from benchmarks.subject import scratch_home
from driver.cluster import head
from driver.prepare.hub import ModelSource

STEPS, MICRO_BATCHES = 4, (4, 8)
HEADER = ["Pairs", "Tandem's step, s", "TRL's, s", "Speed-up", "TRL's with our kernel, s", "Speed-up"]


def compare(shape: str, model: Path, scratch: Path) -> list[str]:
    pairs = write_pairs(shape, scratch / f"{shape}.jsonl")

    def trl(kernel: str, size: int) -> float:
        flags = {"model": model, "pairs-file": pairs, "steps": STEPS, "micro-batch": size, "kernel": kernel}
        return timed.trl(scratch / f"{shape}-{kernel}-{size}", flags, "benchmarks.trl_dpo").mean("step_seconds")

    with_kernel, best = min((trl("Tandem's", size), size) for size in MICRO_BATCHES)
    stock = trl("stock", best)
    settings = {"model": model, "algorithm.name": "dpo", "data.train": pairs, "data.chat_template": False}
    settings |= {"rollout.prompts": PAIRS_PER_STEP, "run.steps": STEPS, "optimizer.lr": LEARNING_RATE}
    ours = timed.tandem(scratch / shape, settings | {"cluster.gpus_per_node": 0}).mean("step_seconds")
    head.down()
    return [shape, *(f"{each:.2f}" for each in (ours, stock, stock / ours, with_kernel, with_kernel / ours))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=["short", "long-prompts"], default=["short"])
    shapes, model = parser.parse_args().shapes, ModelSource.of("smollm2").fetch(weights=True)
    with scratch_home() as scratch:
        timed.print_table(HEADER, [compare(shape, model, scratch) for shape in shapes])


if __name__ == "__main__":
    main()
