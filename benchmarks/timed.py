"""Runs Tandem or TRL as a command, with the same cores and allocator settings, and reads what it recorded."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peak import PeakMemory
from tandem.run import metrics
from tandem.system.environment import MALLOC_TUNING
from tandem.system.hardware import num_cores
from tandem.system.paths import tail

MALLOC_RELEASING = f"glibc.malloc.mmap_threshold={128 << 10}"
"""For measuring memory. With it, what is freed goes back to the system."""

Lines = list[dict[str, Any]]


@dataclass(frozen=True)
class Timed:
    folder: Path
    started: float
    lines: Lines
    peak_gib: float

    @property
    def steps(self) -> Lines:
        return [line for line in self.lines if "step_seconds" in line]

    def mean(self, key: str) -> float:
        """From the second step on."""
        return statistics.fmean(line[key] for line in self.steps[1:])

    @property
    def start_up(self) -> float:
        """From the command to the request for its first batch."""
        return self.steps[0]["time"] - self.steps[0]["step_seconds"] - self.started


def tandem(folder: Path, settings: Mapping[str, object], enough: Callable[[Lines], object] | None = None) -> Timed:
    return run("driver.execute", {**settings, "run.dir": folder}, folder, enough=enough)


def trl(folder: Path, flags: Mapping[str, object], module: str = "benchmarks.trl_grpo") -> Timed:
    return run(module, {**flags, "folder": folder}, folder, {"OMP_NUM_THREADS": str(num_cores())})


def run(
    module: str,
    flags: Mapping[str, object],
    folder: Path,
    env: Mapping[str, str] | None = None,
    enough: Callable[[Lines], object] | None = None,
) -> Timed:
    """With `enough`, the command is killed once its metrics satisfy that."""
    folder.mkdir()
    log, peak, file, started = folder.with_suffix(".log"), PeakMemory(), folder / "metrics.jsonl", time.time()
    command = [sys.executable, "-m", module, *(f"--{flag}={value}" for flag, value in flags.items())]
    with log.open("wb") as output:
        variables = {**os.environ, "GLIBC_TUNABLES": MALLOC_TUNING, **(env or {})}
        process = psutil.Popen(command, env=variables, stdout=output, stderr=subprocess.STDOUT)
    lines, offset = list[dict[str, Any]](), 0
    while process.poll() is None and not (enough and enough(lines)):
        time.sleep(0.25)
        more, offset = metrics.read_from(file, offset)
        lines += more
        if more and not enough:  # Looking takes the cores too. With these allocator settings, memory never falls.
            peak.look(process)
    if process.returncode:
        sys.exit(f"{module} failed:\n{tail(log)}")
    if process.returncode is None:
        process.kill()
        process.wait()
    return Timed(folder, started, metrics.read(file), peak.gib)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print("", *(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), sep="\n", flush=True)
