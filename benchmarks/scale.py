"""The control plane at a cluster's scale: running ahead, overlap, faults, and a very large batch."""

import argparse
import os
import statistics
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from benchmarks.simulation.run import shrunk_model, simulate
from benchmarks.simulation.servers import Workload
from benchmarks.subject import scratch_home
from benchmarks.timed import Lines, print_table
from driver.cluster import head
from tandem.run.journal import read_batch

LONGEST, NUM_SERVERS, STALENESS, FAULT_EVERY = 16_000, 64, 2, 10
MANY_SERVERS = 512


def ideal_ends(longest: list[float], trainer_seconds: float, staleness: int) -> list[float]:
    """When each step would end if no response waited for a slot, and all but generation and training took no time."""
    ends = [0.0] * (staleness + 1)
    for seconds in longest:
        ends.append(max(ends[-1], ends[-1 - staleness] + seconds) + trainer_seconds)
    return ends[staleness + 1 :]


class Scale:
    def __init__(self, scratch: Path, workload: Workload, staleness: list[int]) -> None:
        self._scratch, self._workload, self._staleness = scratch, workload, staleness
        self._model = shrunk_model()
        self._env = os.environ | head.ensure().client_env()

    def ahead(self) -> None:
        workload, rows, rates = self._workload, [], []
        trainer_seconds = LONGEST * workload.token_seconds / 2
        for staleness, first, last in ((0, 1, 3), (STALENESS, 3, 9)):  # Steps after the first count, in whole rounds.
            # Further steps follow, so that the counted ones have the full load beside them.
            settings = {"rollout.prompts": 128, "rollout.max_tokens": LONGEST, "run.steps": last + staleness}
            name, settings["trainer.overlap"] = f"ahead-{staleness}", False
            lines = self._run(name, workload, trainer_seconds, settings | {"rollout.max_staleness": staleness})
            batches = (read_batch(self._scratch / name / "rollouts", line["step"]) for line in lines)
            longest = [max(each.num_trained for each in batch) * workload.token_seconds for batch in batches]
            ideal, counted = ideal_ends(longest, trainer_seconds, staleness), lines[first:last]
            tokens = sum(line["packed_tokens"] for line in counted)
            rates.append(tokens / (lines[last - 1]["time"] - lines[first - 1]["time"]))
            allowed = tokens / (ideal[last - 1] - ideal[first - 1])
            idle = statistics.fmean(line["trainer_idle"] for line in counted)
            rows.append([str(staleness), f"{rates[-1]:,.0f}", f"{rates[-1] / rates[0]:.2f}"])
            rows[-1] += [
                f"{rates[-1] / allowed:.1%}",
                f"{idle:.0%}",
                str(max(e.get("max_staleness", 0) for e in lines)),
            ]
        print_table(["Staleness", "Trained tokens/s", "Ratio", "Of the model's", "Trainer idle", "Oldest token"], rows)

    def overlap(self) -> None:
        """The runs go side by side, as in the next case. Generation alone is a run whose trainer takes no time."""
        trainer_seconds, steps = LONGEST * self._workload.token_seconds / 2, 5
        settings = {"rollout.prompts": 128, "rollout.max_tokens": LONGEST, "run.steps": steps}
        settings["trainer.token_budget"] = 32768
        cases = {
            "Generation alone": (0, False),
            "In turn": (trainer_seconds, False),
            "Overlap": (trainer_seconds, True),
        }

        def step_seconds(name: str) -> float:
            seconds, overlaps = cases[name]
            lines = self._run(name.replace(" ", "-"), self._workload, seconds, settings | {"trainer.overlap": overlaps})
            return statistics.fmean(line["step_seconds" if seconds else "generate_seconds"] for line in lines[1:])

        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(step_seconds, cases))
        rows = [[name, f"{each:.1f}", f"{each / found[0]:.2f}"] for name, each in zip(cases, found, strict=True)]
        print_table(["On-policy", "A step, s", "Ratio"], rows)

    def dynamic(self) -> None:
        def tokens_per_second(staleness: int, overlaps: bool) -> float:
            settings: dict[str, object] = {"rollout.prompts": 128, "rollout.max_tokens": LONGEST}
            first, last = (3, 12) if staleness else (1, 5)
            settings |= {"run.steps": last + staleness, "rollout.max_staleness": staleness, "trainer.overlap": overlaps}
            settings |= {"algorithm.dynamic_sampling": True, "reward.name": "benchmarks.simulation.reward:half_differ"}
            name, seconds = f"dynamic-{staleness}-{overlaps}", LONGEST * self._workload.token_seconds / 2
            lines = self._run(name, self._workload, seconds, settings | {"trainer.token_budget": 32768})
            tokens = sum(line["packed_tokens"] for line in lines[first:last])
            return tokens / (lines[last - 1]["time"] - lines[first - 1]["time"])

        cases = {"0, in turn": (0, False), "0, with overlap": (0, True), str(STALENESS): (STALENESS, False)}
        with ThreadPoolExecutor(3) as pool:
            rates = list(pool.map(lambda case: tokens_per_second(*case), cases.values()))
        rows = [[name, f"{rate:,.0f}", f"{rates[-1] / rate:.2f}"] for name, rate in zip(cases, rates, strict=True)]
        print_table(["Staleness", "Trained tokens/s", f"Staleness {STALENESS} is faster by"], rows)

    def faults(self) -> None:
        """The runs go side by side. They mostly wait."""

        def tokens_per_second(staleness: int, every: int) -> float:
            first, trainer_seconds = 1 + staleness, LONGEST * self._workload.token_seconds / 2
            last = first + 3 * FAULT_EVERY
            settings = {"rollout.prompts": 128, "rollout.max_tokens": LONGEST, "rollout.max_staleness": staleness}
            folder, settings["run.steps"] = self._scratch / f"faults-{staleness}-{every}", last + staleness
            lines = simulate(
                folder, self._model, NUM_SERVERS, self._workload, trainer_seconds, settings, self._env, every
            )
            print(folder.name, *(f"{b['time'] - a['time']:.0f}" for a, b in pairwise(lines)), file=sys.stderr)
            tokens = sum(line["packed_tokens"] for line in lines[first:last])
            return tokens / (lines[last - 1]["time"] - lines[first - 1]["time"])

        with ThreadPoolExecutor(4) as pool:
            runs = {
                n: [pool.submit(tokens_per_second, n, every) for every in (0, FAULT_EVERY)] for n in self._staleness
            }
        rates = {staleness: [each.result() for each in pair] for staleness, pair in runs.items()}
        rows = [[str(n), f"{clean:,.0f}", f"{hit:,.0f}", f"{hit / clean:.1%}"] for n, (clean, hit) in rates.items()]
        print_table(["Staleness", "Trained tokens/s without faults", "With faults", "Ratio"], rows)

    def many(self) -> None:
        """There are always more samples than slots, so a slot is idle only if the control plane leaves it so."""
        workload, rows = replace(self._workload, token_seconds=0.01), []
        for prompts, staleness, first, last in ((2 * MANY_SERVERS, 3, 3, 7), (8 * MANY_SERVERS, 1, 1, 4)):
            settings = {"rollout.prompts": prompts, "rollout.max_tokens": 2048, "rollout.concurrency": 8}
            settings |= {"run.steps": last + staleness, "rollout.max_staleness": staleness}
            folder, settings["trainer.token_budget"] = self._scratch / f"many-{prompts}", 32768
            lines = simulate(folder, self._model, MANY_SERVERS, workload, 5, settings, self._env)
            counted, seconds = lines[first:last], lines[last - 1]["time"] - lines[first - 1]["time"]
            rate = sum(line["packed_tokens"] for line in counted) / seconds
            most = MANY_SERVERS * workload.slots / workload.token_seconds
            busy = 1 - statistics.fmean(line["server_idle"] for line in counted)
            step = f"{seconds / len(counted):.0f}"
            rows.append([f"{8 * prompts:,}", step, f"{rate:,.0f}", f"{rate / most:.1%}", f"{busy:.1%}"])
        print_table(["Samples", "A step, s", "Trained tokens/s", "Of all slots' rate", "Time with a request"], rows)

    def batch(self) -> None:
        workload, rows = replace(self._workload, token_seconds=0, median=4096, sigma=0), []
        for groups in (51, 512):
            settings = {"rollout.prompts": groups, "rollout.max_tokens": 4096, "run.steps": 1, "trainer.overlap": False}
            [line] = self._run(f"batch-{groups}", workload, 0, settings | {"trainer.token_budget": 16384})
            tokens, seconds, peak = line["packed_tokens"], line["cpu_seconds"], line["peak_bytes"]
            rows.append([f"{groups * 8:,}", f"{seconds:.2f}", f"{tokens / seconds:,.0f}", f"{peak / tokens:.1f}"])
        print_table(["Samples of 4,096 tokens", "CPU seconds", "Tokens a CPU second", "Peak bytes a token"], rows)

    def _run(self, name: str, workload: Workload, seconds: float, settings: Mapping[str, object]) -> Lines:
        return simulate(self._scratch / name, self._model, NUM_SERVERS, workload, seconds, settings, self._env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=(cases := ["ahead", "overlap", "dynamic", "faults", "many", "batch"]),
        default=cases,
    )
    parser.add_argument("--token-ms", type=float, default=2, help="a real server takes 10 or more, which is easier")
    parser.add_argument("--staleness", type=int, nargs="+", default=[0, STALENESS], help="for the case of faults")
    arguments = parser.parse_args()
    with scratch_home() as scratch:
        scale = Scale(scratch, Workload(token_seconds=arguments.token_ms / 1000), arguments.staleness)
        for case in arguments.cases:
            getattr(scale, case)()


if __name__ == "__main__":
    main()
