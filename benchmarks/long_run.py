"""Checks that nothing grows over thousands of steps: memory, open files, a step's time, and the time to resume."""

import argparse
import re
import statistics
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from benchmarks import tiny_task
from benchmarks.subject import Subject, scratch_home
from benchmarks.timed import print_table
from driver.cluster import head
from tandem.run import metrics

YOUNG, COMPARED = 100, 300
Usage = dict[tuple[str, int], tuple[float, float]]
"""Each process's resident MiB and open files, by its name and id."""


def usage_after(run: Subject, step: int) -> Usage:
    """Takes medians over a second, since a checkpoint's files come and go."""
    while run.folder.record().get("step", 0) < step:
        if not run.running:
            raise run.failure("ended early")
        time.sleep(0.5)
    leader = (ours := head.running()) and ours.process()
    assert leader
    looks = defaultdict(list)
    for process in [psutil.Process(run.pid), leader, *leader.children(recursive=True)] * 5:
        with suppress(psutil.Error, IndexError):
            looks[_name(process), process.pid].append((process.memory_info().rss / 2**20, process.num_fds()))
        time.sleep(0.005)
    return {
        key: (statistics.median(m for m, _ in each), statistics.median(f for _, f in each))
        for key, each in looks.items()
    }


def _name(process: psutil.Process) -> str:
    names = re.findall(r"^ray::\w+|^ray-[\w-]+|(?<=-m )[\w.]+|(?<=from )[\w.]+|\w+\.py", " ".join(process.cmdline()))
    return process.name() if process.name() in ("raylet", "gcs_server") or not names else names[0]


def seconds_to_resume(run: Subject) -> float:
    """From the command to the end of one more step."""
    run.settings["run.steps"], started = run.folder.record()["step"] + 1, time.time()
    run.finish()
    return metrics.read(run.folder.metrics)[-1]["time"] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    steps = parser.parse_args().steps

    with scratch_home() as scratch:
        settings = tiny_task.prepare(scratch) | {"trainer.standby_seconds": 0, "rollout.prompts": 1}
        old = Subject(scratch / "old", settings | {"run.steps": steps + 3 * COMPARED})
        old.start()
        first, last = usage_after(old, YOUNG), usage_after(old, steps)
        rows = [
            [key[0], *(f"{a:.0f} to {b:.0f} ({b / a - 1:+.1%})" for a, b in zip(first[key], last[key], strict=True))]
            for key in first
            if key in last
        ]
        print_table(["Process", "Resident MiB", "Open files"], rows)

        young = Subject(scratch / "young", settings | {"run.steps": YOUNG + COMPARED})
        young.finish()
        old.wait()
        young_steps = metrics.read(young.folder.metrics)[YOUNG:]
        beside = [
            each
            for each in metrics.read(old.folder.metrics)
            if young_steps[0]["time"] < each["time"] < young_steps[-1]["time"]
        ]
        step_seconds = [(lines[-1]["time"] - lines[0]["time"]) / (len(lines) - 1) for lines in (young_steps, beside)]

        (short := Subject(scratch / "short", settings | {"run.steps": YOUNG})).finish()
        rounds = [[seconds_to_resume(run) for run in (short, old)] for _ in range(3)]
        resume_seconds = [statistics.median(each) for each in zip(*rounds, strict=True)]
    figures = {"A step": step_seconds, "Resuming": resume_seconds}
    rows = [[name, f"{early:.3f}", f"{late:.3f}", f"{late / early:.2f}"] for name, (early, late) in figures.items()]
    print_table(["Seconds", f"After step {YOUNG}", f"After step {steps:,}", "Ratio"], rows)


if __name__ == "__main__":
    main()
