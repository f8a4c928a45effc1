"""Times how much a killed trainer delays the next new step on SmolLM2, and what the copies that allow it cost."""

import argparse
import os
import signal
import statistics
import time
from pathlib import Path

from benchmarks.shapes import SHAPES, write_prompts
from benchmarks.subject import Subject, scratch_home
from benchmarks.timed import print_table
from tandem.run import metrics

STEPS_BACK, STEPS_BETWEEN_KILLS = 15, 4
MOMENTS = (0.2, 0.5, 0.8)
"""How far into a step each kill comes."""
FROM_DISK = {"checkpoint.in_memory": False, "trainer.standby_seconds": "null"}


def measure(folder: Path, shape: str, more: dict[str, object], moments: tuple[float, ...]) -> list[str]:
    """The only checkpoint on disk is the initial one, so it is at least STEPS_BACK steps back."""
    settings = SHAPES[shape].settings(write_prompts(shape, folder.with_suffix(".jsonl")))
    settings |= {"model": "smollm2", "data.eval": "null", "run.steps": 1000, "run.max_restarts": len(moments)}
    # Otherwise the steps get shorter as the model learns.
    settings |= {"trainer.standby_seconds": 0, "trainer.skip_zero_advantage": False, "optimizer.lr": 1e-7}
    (run := Subject(folder, settings | more)).start()
    delays, usual = [], 0.0
    for number, moment in enumerate(moments):
        step = STEPS_BACK + number * STEPS_BETWEEN_KILLS
        if not (status := run.until(lambda status: status.step >= step)):  # noqa: B023 (called at once)
            raise run.failure("ended early")
        before = metrics.read(run.folder.metrics)
        usual = usual or statistics.median(line["step_seconds"] for line in before[5:])
        time.sleep(moment * usual)
        os.kill(status.trainer_pids[0], signal.SIGKILL)
        if not run.until(lambda now: now.step > step and now.attempt > status.attempt):  # noqa: B023
            raise run.failure("did not go on")
        delays.append((lines := metrics.read(run.folder.metrics))[-1]["time"] - before[-1]["time"] - usual)
    run.folder.stop_request.touch()
    run.wait()
    copies = statistics.fmean(line.get("copy_seconds", 0) for line in lines[5:STEPS_BACK])
    row = [f"{usual:.1f}", ", ".join(f"{each:.1f}" for each in delays), f"{statistics.fmean(delays) / usual:.2f}"]
    return [*row, str(len(lines) - len({line["step"] for line in lines})), f"{copies / usual:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=(shapes := ["short", "long-prompts"]), default=shapes)
    parser.add_argument("--from-disk", nargs="*", choices=shapes, default=["short"], help="the shapes to compare so")
    arguments = parser.parse_args()
    with scratch_home() as scratch:
        rows = [[each, "memory", *measure(scratch / each, each, {}, MOMENTS)] for each in arguments.shapes]
        for shape in arguments.from_disk:
            rows.append([shape, "disk", *measure(scratch / f"{shape}-disk", shape, FROM_DISK, (0.5,))])
    print_table(["Shape", "From", "A step, s", "Delays, s", "Mean delay in steps", "Retrained", "Copies"], rows)


if __name__ == "__main__":
    main()
