"""The lookup task: the time from the command to 75% held-out accuracy beside TRL's, or how well staleness learns."""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any

from benchmarks import timed
from benchmarks.shapes import EVAL_EVERY, GOAL, SHAPES, write_prompts
from benchmarks.subject import scratch_home
from benchmarks.timed import Lines, Timed, print_table
from driver import head
from driver.hub import ModelSource
from driver.prepare import converted
from driver.stages import quietly

MOST_STEPS = 40
STALE_STEPS = (12, 24)


def at_goal(lines: Lines) -> dict[str, Any] | None:
    return next((line for line in lines if line.get("eval/accuracy", 0) >= GOAL), None)


def to_goal(run: Timed) -> tuple[int, float]:
    """Steps and seconds. The clock stands still during evaluations."""
    if not (last := at_goal(run.lines)):
        sys.exit(f"{run.folder.name} has not reached {GOAL:.0%} in {MOST_STEPS} steps.")
    evaluating = sum(line.get("eval/seconds", 0) for line in run.lines[: run.lines.index(last) + 1])
    return last["step"], last["time"] - run.started - evaluating


class Task:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._model = scratch, ModelSource.of("smollm2").fetch(weights=True)
        self._prompts = write_prompts("short", scratch / "train.jsonl")
        self._held_out = write_prompts("short", scratch / "eval.jsonl", held_out=True)
        self._settings = SHAPES["short"].settings(self._prompts) | {"model": self._model, "data.eval": self._held_out}
        self._settings |= {"cluster.gpus_per_node": 0}
        converted(self._model, quietly)

    def race(self, seeds: list[int], micro_batch: int, kernel: str) -> None:
        found = []
        for seed in seeds:
            flags = {"model": self._model, "shape": "short", "prompts-file": self._prompts, "held-out": self._held_out}
            flags |= {"steps": MOST_STEPS, "micro-batch": micro_batch, "kernel": kernel, "seed": seed}
            theirs = timed.trl(self._scratch / f"trl-{seed}", flags)
            ours = self._tandem(f"tandem-{seed}", seed, MOST_STEPS, {"eval.every": EVAL_EVERY})
            found.append([*to_goal(theirs), *to_goal(ours)])
            print(f"seed {seed}: {found[-1]}", file=sys.stderr)
        means = [statistics.fmean(column) for column in zip(*found, strict=True)]
        rows = [
            [str(name), *(f"{each:.3g}" for each in (*row, row[1] / row[3]))]
            for name, row in zip([*seeds, "Mean"], [*found, means], strict=True)
        ]
        print_table(["Seed", "TRL, steps", "s", "Tandem, steps", "s", "Times faster"], rows)

    def staleness(self, seeds: list[int], staleness: int) -> None:
        rows = []
        for ahead in (0, staleness):
            settings: dict[str, object] = {"rollout.max_staleness": ahead, "eval.every": STALE_STEPS[0]}
            runs = [self._tandem(f"ahead-{ahead}-{n}", n, STALE_STEPS[-1], settings, stop=False) for n in seeds]
            rows.append([str(ahead), f"{statistics.fmean(run.mean('step_seconds') for run in runs):.2f}"])
            for step in STALE_STEPS:
                lines = [line for run in runs for line in run.lines if line["step"] == step and "eval/seconds" in line]
                values = [line["eval/accuracy"] for line in lines]
                rows[-1].append(f"{statistics.fmean(values):.0%} ({', '.join(f'{each:.0%}' for each in values)})")
            print(*rows[-1], sep=", ", file=sys.stderr)
        print_table(["Staleness", "Step, s", *(f"Accuracy at step {step}" for step in STALE_STEPS)], rows)

    def _tandem(self, name: str, seed: int, steps: int, more: dict[str, object], *, stop: bool = True) -> Timed:
        def enough(lines: Lines) -> bool:
            return any("eval/seconds" in e and e["step"] == steps for e in lines) or bool(stop and at_goal(lines))

        try:
            settings = self._settings | {"run.seed": seed, "run.steps": steps + 1} | more
            return timed.tandem(self._scratch / name, settings, enough)
        finally:
            head.down()  # So each run starts its own.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--staleness", type=int, help="compare this with 0, instead of Tandem with TRL")
    parser.add_argument("--trl-micro-batch", type=int, default=32, help="take step_time's fastest")
    parser.add_argument("--trl-kernel", choices=["stock", "Tandem's"], default="Tandem's", help="likewise")
    arguments = parser.parse_args()
    with scratch_home() as scratch:
        if arguments.staleness:
            Task(scratch).staleness(arguments.seeds, arguments.staleness)
        else:
            Task(scratch).race(arguments.seeds, arguments.trl_micro_batch, arguments.trl_kernel)


if __name__ == "__main__":
    main()
