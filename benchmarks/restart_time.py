"""Times the way back to training on SmolLM2: after a killed trainer, after a killed job, and from a stopped head."""

import argparse
import os
import signal
import statistics
import sys
import time

from benchmarks.subject import Subject, scratch_home
from driver.cluster import head
from tandem.run import metrics
from tandem.run.status import Status

CASES = ("trainer killed", "job killed", "head stopped")


def time_restart(run: Subject, case: str) -> float:
    """From the kill, or from the next command where one is needed, until the new trainer begins on a batch."""
    # A checkpoint of a new step shows that the servers are up, and that nothing is left over from the last case.
    first = status.journal_step if (status := run.status) else 0
    before = run.until(lambda status: status.checkpoint_step > first and status.journal_step > status.step)
    if not before or not before.job_pid:
        raise run.failure("ended early")

    if case == "trainer killed":
        os.kill(before.trainer_pids[0], signal.SIGKILL)
    else:
        os.kill(before.job_pid, signal.SIGKILL) if case == "job killed" else head.down()
        run.wait()
    started = time.monotonic()
    if not run.running:
        run.start()

    def new_steps(_: Status | None = None) -> list[dict[str, float]]:
        return [line for line in metrics.read(run.folder.metrics) if line["attempt"] > before.attempt]

    if not run.until(new_steps):
        raise run.failure("did not go on")
    [line] = new_steps()
    return time.monotonic() - started - line["train_seconds"] - line["sync_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as rollout.engine=sglang")
    arguments, seconds = parser.parse_args(), {case: list[float]() for case in CASES}
    settings: dict[str, object] = {"model": "smollm2", "run.steps": 1000, "checkpoint.every": 3, "data.eval": "null"}
    settings |= {"trainer.standby_seconds": "null"}  # crash_cost.py times a standby.

    with scratch_home() as scratch:
        run = Subject(scratch / "run", settings | dict(each.split("=", 1) for each in arguments.settings))
        run.start()
        for case in CASES * arguments.rounds:
            seconds[case].append(time_restart(run, case))
            print(f"{case}: {seconds[case][-1]:.1f} s", file=sys.stderr)
    cold = statistics.median(seconds["head stopped"])
    print("| After | Median seconds | Range | Of a cold start |\n|---|---|---|---|")
    for case, times in seconds.items():
        median = statistics.median(times)
        print(f"| {case} | {median:.1f} | {min(times):.1f} to {max(times):.1f} | {median / cold:.2f} |")


if __name__ == "__main__":
    main()
