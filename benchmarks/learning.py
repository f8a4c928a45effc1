"""The lookup task: the time from the command to 75% held-out accuracy beside TRL's, or how well staleness learns."""

import argparse
import math
import shutil
import sys
from pathlib import Path
from statistics import fmean, median, variance
from typing import Any, NamedTuple

from benchmarks import timed
from benchmarks.shapes import EVAL_EVERY, GOAL, SHAPES, write_prompts
from benchmarks.subject import scratch_home
from benchmarks.timed import Lines, Timed, print_table
from driver.cluster import head
from driver.display.terminal import stage
from driver.prepare.conversion import converted
from driver.prepare.hub import ModelSource
from driver.settings.load import read_yaml
from tandem.system.paths import shipped

MOST_STEPS = 40
STALE_STEPS = (16, 32)


def at_goal(lines: Lines) -> dict[str, Any] | None:
    return next((line for line in lines if line.get("eval/accuracy", 0) >= GOAL), None)


class Lap(NamedTuple):
    reached: bool
    steps: int
    seconds: float
    start_up: float

    @classmethod
    def of(cls, run: Timed) -> "Lap":
        """To the goal, or to the end of a run that missed it. The clock stands still during evaluations."""
        last = at_goal(run.lines) or run.lines[-1]
        lines = run.lines[: run.lines.index(last) + 1]
        seconds = last["time"] - run.started - sum(line.get("eval/seconds", 0) for line in lines)
        start_up = run.start_up - run.lines[0].get("eval/seconds", 0)
        return cls(bool(at_goal(lines)), last["step"], seconds, start_up)

    def cells(self) -> list[str]:
        over = "" if self.reached else "over "
        return [f"{over}{self.steps}", f"{over}{self.seconds:.0f}", f"{self.start_up:.0f}"]


def print_race(laps: dict[int, tuple[Lap, Lap]]) -> None:
    rows = [[str(seed), *theirs.cells(), *ours.cells()] for seed, (theirs, ours) in laps.items()]
    print_table(["Seed", "TRL: steps", "s", "start, s", "Tandem: steps", "s", "start, s"], rows)
    for name, middle in (("sums", sum), ("medians", median)):
        theirs, ours = (middle([lap.seconds for lap in side]) for side in zip(*laps.values(), strict=True))
        print(f"\nBy the {name} of those seconds, Tandem is {theirs / ours:.2f} times faster.")


class LookupTask:
    def __init__(self, scratch: Path) -> None:
        self._scratch, self._model = scratch, ModelSource.of("smollm2").fetch(weights=True)
        self._prompts = write_prompts("short", scratch / "train.jsonl")
        self._held_out = write_prompts("short", scratch / "eval.jsonl", held_out=True)
        self._settings = SHAPES["short"].settings(self._prompts) | {"model": self._model, "data.eval": self._held_out}
        self._settings |= {"cluster.gpus_per_node": 0}
        converted(self._model, stage)

    def race(self, seeds: list[int], micro_batch: int, kernel: str) -> None:
        laps = {}
        for seed in seeds:
            flags = {"model": self._model, "shape": "short", "prompts-file": self._prompts, "held-out": self._held_out}
            flags |= {"steps": MOST_STEPS, "micro-batch": micro_batch, "kernel": kernel, "seed": seed}
            theirs = timed.trl(self._scratch / f"trl-{seed}", flags)
            laps[seed] = Lap.of(theirs), Lap.of(self._to_goal(seed))
            print(f"seed {seed}: {laps[seed]}", file=sys.stderr)
        print_race(laps)

    def staleness(self, seeds: list[int], staleness: int) -> None:
        found = {ahead: [self._accuracies(ahead, seed) for seed in seeds] for ahead in (0, staleness)}
        rows = []
        for at, step in enumerate(STALE_STEPS):
            on_policy, stale = sides = [[100 * run[at] for run in runs] for runs in found.values()]
            cells = [f"{fmean(side):.1f} ({', '.join(f'{each:.0f}' for each in side)})" for side in sides]
            error = math.sqrt((variance(on_policy) + variance(stale)) / len(seeds))
            rows.append([str(step), *cells, f"{fmean(stale) - fmean(on_policy):+.1f}", f"{error:.1f}"])
        print_table(["Step", "Staleness 0, %", f"Staleness {staleness}, %", "Difference", "Its standard error"], rows)

    def _accuracies(self, staleness: int, seed: int) -> list[float]:
        settings = read_yaml(shipped("experiments/steady.yaml")) | {"cluster.gpus_per_node": 0, "run.seed": seed}
        settings |= {"rollout.max_staleness": staleness, "eval.every": STALE_STEPS[0], "checkpoint.every": 0}
        lines = timed.tandem(folder := self._scratch / f"ahead-{staleness}-{seed}", settings).lines
        found = [line["eval/accuracy"] for line in lines if "eval/accuracy" in line and line["step"] in STALE_STEPS]
        shutil.rmtree(folder)
        print(f"staleness {staleness}, seed {seed}: {found}", file=sys.stderr)
        return found

    def _to_goal(self, seed: int) -> Timed:
        settings = self._settings | {"run.seed": seed, "run.steps": MOST_STEPS + 1, "eval.every": EVAL_EVERY}

        def enough(lines: Lines) -> bool:
            return any("eval/seconds" in e and e["step"] == MOST_STEPS for e in lines) or bool(at_goal(lines))

        try:
            return timed.tandem(self._scratch / f"tandem-{seed}", settings, enough)
        finally:
            head.down()  # So each run starts its own.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--staleness", type=int, help="compare this with 0, instead of Tandem with TRL")
    parser.add_argument("--trl-micro-batch", type=int, default=32, help="take step_time's fastest")
    parser.add_argument("--trl-kernel", choices=["stock", "Tandem's"], default="Tandem's", help="likewise")
    arguments = parser.parse_args()
    if arguments.staleness and len(arguments.seeds) < 2:
        parser.error("a standard error needs at least two --seeds")
    with scratch_home() as scratch:
        if arguments.staleness:
            LookupTask(scratch).staleness(arguments.seeds, arguments.staleness)
        else:
            LookupTask(scratch).race(arguments.seeds, arguments.trl_micro_batch, arguments.trl_kernel)


if __name__ == "__main__":
    main()
